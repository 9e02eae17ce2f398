"""Plain data is compared between the ranks, unless it is local."""

import functools
import os
import random
import time
from dataclasses import dataclass
from decimal import Decimal
from types import SimpleNamespace

import numpy as np
import pytest
from mpi.programs import add, fill, filled, my_rank, read, runtime, still_works, total
from mpi.ranks import on_ranks

import starloom as sl
from starloom.mpi import DivergenceError

SCALE = 1.0


@dataclass(slots=True)
class Settings:
    step: float
    table: object = None

    def scaled(self):
        return SCALE


@dataclass
class Cached:
    size: int

    @functools.cached_property
    def double(self):
        return 2 * self.size


@sl.task
def use(x: sl.InOut, given):
    pass


@sl.task
def scale(x: sl.InOut):
    x *= SCALE


@sl.task
def sign(x: sl.Out, pause=0.0):
    time.sleep(pause)
    x[...] = my_rank()


def one_changed(odd, size):
    array = np.zeros((size, size))
    array[-1, -2] = odd
    return array


DIFFERENT = {
    "float": lambda odd: 0.5 + odd,
    "large integer": lambda odd: odd << 80,
    "text": lambda odd: "ab"[odd],
    "long text": lambda odd: "a" * 100_000 + "ab"[odd],
    "none": lambda odd: [None, 0][odd],
    "numpy scalar": np.float32,
    "decimal": Decimal,
    "slice": lambda odd: slice(odd, 5),
    "function": lambda odd: [np.sin, np.cos][odd],
    "attribute": lambda odd: [Settings(0.5 + odd)],
    "key": lambda odd: {"ab"[odd]: 1},
    "swapped values": lambda odd: {"a": np.full(2, odd), "b": np.full(2, 1 - odd)},
    "set": lambda odd: {"a", "bc"[odd]},
    "partial": lambda odd: functools.partial(max, odd),
    "small array": lambda odd: one_changed(odd, 3),
    "large array": lambda odd: Settings(1.0, one_changed(odd, 300)[::-1, ::2]),
    "mask": lambda odd: np.ma.array([1, 2], mask=[odd, 0]),
    "objects": lambda odd: np.array([None, "ab"[odd]]),
    "records": lambda odd: np.array([(1, odd)], np.dtype("i1, f8", align=True)),
    "long double": lambda odd: np.array([1 + odd * np.finfo(np.longdouble).eps], np.longdouble),
    "buffer": lambda odd: bytearray([odd]),
    "generator": np.random.default_rng,
    "python generator": random.Random,
}


@on_ranks(3)
def test_data_that_differs_is_named_unless_it_is_local(comm):
    for number, (kind, make) in enumerate(DIFFERENT.items()):
        odd = int(comm.rank == number % 3)
        with runtime(comm):
            use(filled(0, 1), make(0))
            use(filled(0, 1), sl.mpi.local(make(odd)))
        raised = None
        try:
            with runtime(comm):
                use(filled(0, 1), make(odd))
        except DivergenceError as error:
            raised = str(error)
        assert "use() argument 'given' differs" in str(raised), kind


@on_ranks(2)
def test_equal_data_passes_whatever_its_order_layout_padding_or_caches(comm):
    import scipy.sparse

    words = ["one", "two", "three", "four"][:: 1 - 2 * comm.rank]
    matrix = np.arange(10_000.0).reshape(100, 100)
    padded = np.frombuffer(bytearray(os.urandom(32)), np.dtype("i1, f8", align=True))
    padded["f0"], padded["f1"] = 1, 2
    ring, cached, sparse = [1.5], Cached(3), scipy.sparse.csr_array(matrix)
    ring.append(ring)
    assert comm.rank or cached.double
    same = [
        *(set(words), frozenset(words), {word: np.full(2, len(word)) for word in words}),
        *(matrix.astype(kind, "CF"[comm.rank]) for kind in ("i2", "f4", "f8", "c16")),
        [matrix[:, ::2], matrix[:, ::2].copy()][comm.rank],
        *(padded, ring, cached, sparse, object(), np.longdouble(3), sl.opaque(comm.rank)),
    ]
    with runtime(comm) as rt:
        for _ in range(2):
            for value in same:
                use(filled(0, 0), value)
            rt.wait()
    assert rt.stats().tasks_by_device["cpu"] == [4 * len(same), 0][comm.rank]


@on_ranks(2)
@pytest.mark.parametrize("place", ["closure", "global", "method", "default", "generator"])
def test_what_a_body_reaches_by_itself_is_compared(comm, place):
    def program():
        own = comm.rank
        with runtime(comm):
            scale(data := filled(1, 0))
            patch.setitem(globals(), "SCALE", 1.0 + own)
            if place == "closure":
                sl.task(lambda x: own)(data)
            elif place == "global":
                scale(data)
            elif place == "method":
                sl.task(lambda x, settings: settings.scaled())(data, Settings(1.0))
            elif place == "default":
                sl.task(lambda x, given=own: None)(data)
            else:
                random.seed(own)
                sl.task(lambda x: random.random())(data)

    name = {"closure": "`own`", "default": "a default", "generator": "global random generator"}
    with pytest.MonkeyPatch.context() as patch, pytest.raises(DivergenceError) as caught:
        program()
    assert name.get(place, "`SCALE`") in str(caught.value)


@on_ranks(3)
@pytest.mark.parametrize("how", ["wait", "gather", "acquire", "plain acquire", "result"])
def test_no_rank_reads_a_result_of_data_that_a_task_made_differ(comm, how):
    seen = []

    def program():
        with runtime(comm) as rt:
            sign(plain := np.zeros(4), 0.03)
            add(plain, data := filled(0, 0))
            add(data, everywhere := np.zeros(4))
            future = total(data)
            if how == "wait":
                seen.append(rt.wait(data))
            elif how == "gather":
                seen.append(rt.gather(data))
            elif how == "acquire":
                seen.append(read(rt, data))
            elif comm.rank == 0:
                seen.append(future.result() if how == "result" else read(rt, everywhere))

    with pytest.raises(DivergenceError, match=r"add\(\) argument 'source' differs"):
        program()
    assert not seen


@on_ranks(2)
def test_data_is_hashed_as_it_is_in_its_turn_however_far_each_rank_has_got(comm):
    @sl.task
    def step(state: sl.InOut, pause):
        time.sleep(pause)
        state.table += 1
        state.log.append(Settings(len(state.log), np.ones(2)))

    state = SimpleNamespace(table=np.zeros(1000), log=[])
    with runtime(comm) as rt:
        sums = filled(0, 1, 500)
        for _ in range(5):
            step(state, sl.mpi.local(0.01 * comm.rank))
            add(state.table[::2], sums)
            use(sums, state)
        assert read(rt, sums)[0] == 15


@on_ranks(2)
def test_a_table_is_hashed_once_until_it_is_written_or_handed_back(comm):
    from starloom.mpi.transfers import Transfers

    hashed, hash_later = [], Transfers.hash_later

    def counting(transfers, value, digest):
        hashed.append(value.shape)
        hash_later(transfers, value, digest)

    def program():
        with runtime(comm) as rt:
            table, sums = np.zeros(1000), filled(0, 1, 1000)
            for round_number in (1, 2):
                fill(table, round_number)
                for _ in range(10):
                    add(table[:], sums)
                    read(rt, sums)
                assert len(hashed) == round_number
            rt.wait(table)
            table[5] = comm.rank
            add(table, sums)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Transfers, "hash_later", counting)
        with pytest.raises(DivergenceError, match="'source' differs"):
            program()


@on_ranks(2)
def test_commuting_updates_of_a_plain_array_round_alike_on_all_ranks(comm):
    @sl.task
    def gain(source: sl.In, target: sl.Commute):
        target += source

    with runtime(comm, cpus=2):
        sums = np.zeros(4)
        for owner, value in enumerate([1e16, 1.0, -1e16, 1.0]):
            gain(filled(value, owner % 2), sums)
    assert comm.allgather(sums[0]) == [1, 1]


@on_ranks(2)
def test_writing_local_data_does_not_make_a_call_run_everywhere(comm):
    @sl.task
    def note(x: sl.InOut, log: sl.InOut, source):
        log.append(source.integers(10))
        x += 1

    captured = sl.mpi.local([])

    @sl.task
    def note_in_closure(x: sl.InOut):
        captured.append(my_rank())

    log = []
    with runtime(comm) as rt:
        note(data := filled(0, 1), sl.mpi.local(log), sl.mpi.local(np.random.default_rng()))
        note_in_closure(data)
        assert read(rt, data)[0] == 1
    assert (len(log), captured.value) == (comm.rank, [1] * comm.rank)


@on_ranks(2)
def test_scatter_compares_the_whole_matrix_unless_it_is_local(comm):
    matrix = one_changed(comm.rank, 40)
    with runtime(comm) as rt:
        found = rt.gather(sl.mpi.scatter(sl.mpi.local(matrix), 20))
        assert comm.rank or found[-1, -2] == 1
    returned = []
    with pytest.raises(DivergenceError, match=r"scatter\(\) argument"), runtime(comm):
        returned.append(sl.mpi.scatter(matrix, 20))
    assert not returned
    still_works(comm)


@on_ranks(4)
def test_a_difference_is_found_through_a_tree_of_ranks(comm):
    from starloom.mpi import progress

    def program(odd):
        with runtime(comm) as rt:
            use(data := filled(0, 0), one_changed(odd, 3))
            return comm.rank == 3 and read(rt, np.ones(1)), read(rt, data)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(progress, "_FAN_OUT", 2)
        program(0)
        with pytest.raises(DivergenceError, match="between rank 1 and rank 3"):
            program(comm.rank == 3)


def test_local_data_is_its_value_in_one_process():
    log = []
    with sl.Runtime(1, 0, 0):
        sl.task(list.append, modes={0: sl.InOut})(sl.mpi.local(log), sl.mpi.local(2))
        assert total(sl.mpi.local(np.ones(3))).result() == 3
    assert log == [2]
