"""Arguments, results, failures and waits mean on ranks what they mean in one process."""

import collections
import threading
import time
from dataclasses import dataclass

import numpy as np
import pytest
from mpi.programs import add, boom, fill, filled, messages, my_rank, nap, read, runtime, total
from mpi.ranks import on_ranks

import starloom as sl


@dataclass
class Fields:
    u: object
    v: object = None


@dataclass(frozen=True)
class Block:
    u: object
    step: float


@dataclass(slots=True)
class Record:
    name: str
    values: object


class Tagged(np.ndarray):
    pass


@sl.task
def apply(x: sl.In, function):
    return function(x)


@sl.task
def update(value: sl.InOut, function):
    function(value)


@sl.task
def change(first: sl.InOut, second: sl.InOut, function):
    function(second)


def sign(holder):
    holder.u[...] = my_rank() + 1


def swap(holder):
    holder.u, holder.v = holder.v, holder.u


@on_ranks(2)
def test_an_object_of_owned_data_is_updated_on_the_owner_and_read_anywhere(comm):
    with runtime(comm) as rt:
        fields, block = Fields(filled(0, 1), total(filled(2, 0))), Block(filled(0, 1), 0.5)
        update(fields, sign)
        update(block, sign)
        assert read(rt, block).u[0] == 2
        with rt.acquire(fields) as held:
            assert (held.u[0], held.v) == (2, 8)
            held.u[...] += 1
        rt.wait(fields)
        found = rt.gather(Fields(fields), root=0)
        assert comm.rank or (found.u.u[0], found.u.v) == (3, 8)


@on_ranks(2)
def test_a_holder_with_plain_values_changes_on_all_ranks(comm):
    def advance(state):
        time.sleep(0.01 * my_rank())
        state["old"], state["new"] = state["new"], state["old"]
        state["steps"] += 1

    with runtime(comm) as rt:
        state, sums = {"old": filled(1, 0), "new": filled(2, 1), "steps": 0}, filled(0, 1)
        for _ in range(3):
            update(state, advance)
            add(apply(state, lambda state: state["old"] * state["steps"]), sums)
        assert read(rt, sums)[0] == 2 + 2 + 6
    assert (state["steps"], state["old"].owner) == (3, 1)


@on_ranks(2)
def test_a_change_to_a_holder_that_only_one_rank_would_see_is_refused(comm):
    with pytest.raises(sl.AccessError, match=r"'value'.*other ranks would miss"), runtime(comm):
        update(fields := Fields(filled(1, 0), filled(2, 1)), swap)
    assert fields.u.owner == 0


@on_ranks(2)
def test_a_body_may_ask_a_future_of_another_rank_for_its_result(comm):
    with runtime(comm) as rt:
        future = total(filled(2, 1))
        assert read(rt, apply(filled(1, 0), lambda x: x[0] + future.result())) == 9


@on_ranks(3)
def test_a_call_on_every_rank_gives_one_value(comm):
    def late(_):
        time.sleep(0.02 * (my_rank() == 0))
        return {"rank": my_rank(), "noise": np.random.default_rng().random(3)}

    with runtime(comm):
        for body in (late, lambda _: my_rank() or None, lambda _: time.time()):
            assert len(set(comm.allgather(repr(apply(0, body).result())))) == 1
        assert apply(0, late).result()["rank"] == 0
        assert apply(0, lambda _: np.ones(1 << 18)).result().all()
        assert apply(0, lambda _: threading.Lock()).result().acquire()


@on_ranks(2)
@pytest.mark.parametrize("kind", ["large", "unpicklable"])
def test_results_that_differ_and_cannot_be_replaced_raise(comm, kind):
    def body(_):
        return np.full(1 << 18, my_rank()) if kind == "large" else [threading.Lock(), my_rank()]

    with pytest.raises(sl.mpi.DivergenceError, match=r"apply\(\).*its result"), runtime(comm):
        apply(0, body)


@on_ranks(2)
def test_local_results_and_failures_stay_each_ranks_own_and_none_costs_nothing(comm):
    def fail_on(rank):
        if my_rank() == rank:
            raise KeyError(rank)
        return 5

    with runtime(comm) as rt:
        fill(np.ones(2), 1)
        own = apply(sl.mpi.local(comm.rank), abs)
        assert own.result() == comm.rank
        rt.wait()
        assert messages(comm, rt) == 0
        for rank in range(2):
            future = apply(rank, fail_on)
            assert repr(future.exception()) == (f"KeyError({rank})" if rank == rt.rank else "None")
    with pytest.raises(sl.mpi.DivergenceError, match="'value' differs"), runtime(comm):
        fill(sl.empty(1, owner=0), apply(sl.mpi.local([comm.rank]), list))


def tangle(_):
    matrix, shared = np.arange(12.0).reshape(3, 4), [1]
    tagged = matrix[1:].view(Tagged)
    tagged.unit = "m"
    return {
        "matrix": matrix,
        "column": matrix[::-1, 1],
        "tagged": tagged,
        "masked": np.ma.array([1.0, 2.0], hard_mask=True),
        "pairs": [(3, "c"), (1, shared)],
        "shared": shared,
        "record": Record("a", np.zeros(2)),
        "queue": collections.deque([1], maxlen=2),
        "words": {"one", "two"},
        "objects": np.array([None, 1]),
        "bytes": bytearray(b"ab"),
        "source": np.random.default_rng(1),
    }


def rework(value):
    value["column"] += 100
    value["tagged"][0, 0] = -1
    value["tagged"].unit += "m"
    value["masked"][0] = np.ma.masked
    value["pairs"].sort(key=lambda pair: pair[0])
    value["pairs"][0][1].append(2)
    value["again"] = (value["shared"], value["matrix"][2], value["record"].values)
    value["record"].values += 1
    value["record"].values = value["record"].values * 5
    del value["record"].name
    value["queue"].extend([2, 3])
    value["words"].add("three")
    value["objects"][0] = value["shared"]
    value["bytes"][0] = 0
    value["source"].random()


def facts_of(value):
    matrix, again = value["matrix"], value["again"]
    return [
        *(matrix.tolist(), value["tagged"].unit, type(value["tagged"])),
        *(value["masked"].tolist(), value["masked"].hardmask, value["pairs"]),
        [np.shares_memory(matrix, view) for view in (value["column"], value["tagged"], again[1])],
        [value["shared"] is each for each in (again[0], value["pairs"][0][1], value["objects"][0])],
        *(again[1].tolist(), again[2].tolist(), value["record"].values.tolist()),
        *(hasattr(value["record"], "name"), value["queue"], value["words"], value["bytes"]),
        value["source"].bit_generator.state,
    ]


@on_ranks(3)
def test_changes_come_back_exactly_and_values_keep_their_meaning(comm):
    rework(expected := tangle(None))
    with runtime(comm) as rt:
        future = apply(filled(0, 1), tangle)
        held = future.result()["matrix"] if comm.rank == 1 else None
        change(filled(0, 0), future, rework)
        assert facts_of(read(rt, future)) == facts_of(expected)
    assert comm.rank != 1 or held.tolist() == expected["matrix"].tolist()


@on_ranks(2)
def test_a_change_that_cannot_come_back_is_refused_by_name(comm):
    with pytest.raises(TypeError, match="changed the list_iterator"), runtime(comm):
        change(filled(0, 0), apply(filled(0, 1), lambda _: iter([1, 2])), next)
    with pytest.raises(TypeError, match="changed the ndarray"), runtime(comm):
        change(filled(0, 0), apply(filled(0, 1), np.copy), lambda array: array.resize(2, 2))


@on_ranks(2)
@pytest.mark.parametrize("owner", [None, 1])
def test_a_generator_in_a_result_gives_the_sequential_numbers_or_is_refused(comm, owner):
    def draw(target: sl.Out, source):
        target[...] = source.random()

    with runtime(comm) as rt:
        source = apply(filled(0, owner), lambda _: np.random.default_rng(1))
        drawn = [sl.empty((), owner=rank) for rank in (0, 1, 0)]
        for target in drawn:
            sl.task(draw, modes={"source": sl.InOut})(target, source)
        assert read(rt, drawn) == list(np.random.default_rng(1).random(3))
        sl.task(draw)(drawn[0], source)
        with pytest.raises(sl.AccessError, match="'source' is a generator"):
            rt.wait()


@sl.task
def set_first(here: sl.InOut, target: sl.Out):
    target[0] = 9


@on_ranks(2)
@pytest.mark.parametrize("size", [4, 5000])
def test_an_out_keeps_what_its_body_leaves_and_repairs_a_failure(comm, size):
    @sl.task
    def gain(x: sl.In, sums: sl.Reduce):
        sums += 1

    @sl.task
    def overwrite(here: sl.InOut, target: sl.Out):
        target[...] = 7

    with runtime(comm) as rt:
        for here in (filled(0, 0), np.zeros(1)):
            gain(filled(0, 0), data := filled(3, 1, size))
            set_first(here, data)
            assert list(read(rt, data)[:3]) == [9, 4, 4]
            failed = boom(data)
            overwrite(here, data)
            assert (read(rt, data) == 7).all()
            assert comm.rank == 0 or failed.exception()


@on_ranks(2)
def test_a_call_on_every_rank_uses_one_implementation(comm):
    @sl.task(cost=1.0)
    def mark(x: sl.InOut):
        x += 1

    @mark.on("cpu", cost=[1e-6, 9.0][comm.rank])
    def other(x):
        x += 2

    with runtime(comm):
        mark(plain := np.zeros(1))
    assert plain[0] == 1


@on_ranks(2)
def test_a_call_on_every_rank_cannot_be_cancelled(comm):
    plain, release = np.zeros(1), threading.Event()
    with runtime(comm):
        update(plain, lambda _: release.wait(60))
        assert not fill(plain, 1).cancel()
        release.set()
    assert plain[0] == 1


@on_ranks(3)
@pytest.mark.parametrize("how", ["acquire", "gather", "a dependant", "one copy"])
def test_a_failure_that_was_handled_on_any_rank_is_not_raised_again(comm, how):
    with runtime(comm) as rt:
        future = boom(bad := np.ones(4) if how == "one copy" else filled(1, 1))
        add(bad, middle := filled(0, 2))
        dependant = add(middle, last := filled(0, 0))
        if how in ("acquire", "gather"):
            with pytest.raises(sl.DependencyError):
                read(rt, last) if how == "acquire" else rt.gather(last)
        elif comm.rank == 0:
            assert (future if how == "one copy" else dependant).exception()
        nap(filled(0, 0), 0)
        boom(filled(1, 2))
        with pytest.raises(ValueError, match="bad tile") as caught:
            rt.wait()
        assert comm.rank == 2 or "rank 2" in str(caught.value)


@on_ranks(3)
@pytest.mark.parametrize("size", [4, 5000])
def test_a_wait_that_an_acquire_holds_up_through_other_ranks_raises(comm, size):
    with runtime(comm) as rt:
        held, middle, last = (filled(1, owner, size) for owner in range(3))
        other = filled(5, 1, size)
        with rt.acquire(held, sl.InOut) as array:
            add(held, middle)
            future = add(middle, last)
            everywhere = add(last, plain := np.zeros(size))
            waits = [rt.wait, rt.drain, everywhere.result, lambda: rt.wait(last)]
            waits += [lambda: rt.gather(last), lambda: read(rt, last), lambda: read(rt, plain)]
            for wait in waits + [future.result] * (comm.rank == 2):
                with pytest.raises(sl.DeadlockError, match="could never end"):
                    wait()
            assert read(rt, total(other)) == 5 * size
            array += 1
        assert read(rt, plain)[0] == 4


def test_a_simulated_cluster_places_calls_by_the_same_rule():
    from simulated_toys import LINK, machine, simulate, step

    def makespan(holder):
        def program(rt):
            for owner in range(2):
                step(1, sl.Out)(data := sl.empty(1, owner=owner))
                step(10, sl.InOut)(holder(data))

        return simulate(program, machine(1, nodes=2, network=LINK)).makespan_s

    assert makespan(Fields) == makespan(lambda data: Block(data, 0.5)) == 11
    assert makespan(lambda data: Fields(data, 0.5)) >= 21  # on both nodes
