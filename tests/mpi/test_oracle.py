"""Programs give the result of their sequential run on any number of ranks."""

import functools
import random
import time
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import pytest
from mpi.programs import runtime
from mpi.ranks import on_ranks

import starloom as sl

SHAPES = [(), (0,), (3,), (4, 5), (1500,), (1500,), (40, 100)]  # both small and large messages


def digest(*arrays):
    weighted = (x.ravel() * np.arange(1, 2 * x.size, 2, dtype=np.uint64) for x in arrays)
    return np.uint64(hash(tuple(int(x.sum()) for x in weighted)) % 2**64)


def mix(source: sl.In, target: sl.InOut, step):
    seen = digest(source)
    time.sleep(0)  # lets other workers in, so that a missed order shows
    target *= np.uint64(3)
    target += seen ^ np.uint64(step)


def overwrite(source: sl.In, target: sl.Out, step):
    target[...] = digest(source) ^ np.arange(target.size, dtype=np.uint64).reshape(target.shape)


def mix_both(first: sl.InOut, second: sl.InOut, step):
    mix(first, second, step)
    mix(second, first, step)


def mix_and_overwrite(first: sl.InOut, second: sl.Out, step):
    mix(first, first, step)
    overwrite(first, second, step)


def mix_all(source: sl.In, targets: sl.InOut, step):
    for target in targets:
        mix(source, target, step)


def accumulate(source, target, step):
    target += digest(source)


def flip(source, target: Annotated[np.ndarray, sl.reduction(np.bitwise_xor, 0)], step):
    target ^= digest(source)


def mix_and_accumulate(first, second, step):
    seen = digest(first)
    mix(first, first, step)
    second += seen


def produce(sources):
    return np.array([digest(source) for source in sources] * 2)


def start(target: sl.Out, value):
    target[...] = value


@dataclass
class Box:
    item: object


@dataclass(frozen=True)
class Labelled:
    item: object
    step: int = 0


class Slotted:
    __slots__ = ("item",)

    def __init__(self, item):
        self.item = item


@dataclass
class Counted:
    """Its plain part changes, so its tasks run on every rank."""

    item: object
    spare: object
    count: int = 0

    def absorb(self: sl.InOut, source, step):
        mix(source, self.item, step + self.count)
        self.item, self.spare, self.count = self.spare, self.item, self.count + 1

    def emit(self, target: sl.InOut, step):
        mix(self.item, target, step + self.count)


HIDDEN = None


def mix_held(source, target: sl.InOut, step):
    mix(source.item, target.item, step)


def mix_given(give, target: sl.InOut, step):
    mix(give(), target, step)


def mix_global(target: sl.InOut, step):
    mix(HIDDEN["item"], target, step)


def mix_and_log(source, target: sl.InOut, step, log: sl.InOut):
    log.append(Labelled(digest(source), len(log)))
    mix(np.array([each.item for each in log[-2:]]), target, step)


def run(function, step):
    function(step)


def hidden_call(rng, source, target, step, counted, log):
    """A function with its task, and arguments that hide the operands."""
    global HIDDEN
    way = rng.randrange(8)
    if way < 2:
        holders = [rng.choice([Box, Labelled, Slotted])(each) for each in (source, target)]
        return MIX_HELD, *holders, step
    if way == 2:
        return MIX_GIVEN, lambda: source, target, step
    if way == 3:
        HIDDEN = {"item": source}
        return MIX_GLOBAL, target, step
    if way == 4:
        return RUN, functools.partial(mix, source, target), step
    if way == 5:
        return RUN, functools.partial(counted.absorb, source), step
    if way == 6:
        return pair(counted.emit), target, step
    return MIX_AND_LOG, source, target, step, log


def pair(function, **modes):
    return function, sl.task(function, modes=modes)


UPDATES = [
    pair(mix),
    pair(overwrite),
    pair(mix_both),
    pair(mix_and_overwrite),
    pair(accumulate, target=sl.Commute),
    pair(accumulate, target=sl.Reduce),
    pair(flip),
    pair(mix_and_accumulate, first=sl.InOut, second=sl.Commute),
    pair(mix_and_accumulate, first=sl.InOut, second=sl.Reduce),
]
MIX_ALL, PRODUCE, START = pair(mix_all), pair(produce), pair(start)
MIX_HELD, MIX_GIVEN, MIX_GLOBAL = pair(mix_held), pair(mix_given), pair(mix_global)
MIX_AND_LOG, RUN = pair(mix_and_log), pair(run)


def run_program(seed, rt, ranks, steps):
    """The same choices are made with and without a runtime. Returns all that was observed."""
    rng = random.Random(seed)
    plain = np.arange(24, dtype=np.uint64).reshape(4, 6)
    results, observed = [], []

    def call(choice, *arguments):
        priority, after = rng.randint(-2, 2), results[-1:] if rng.random() < 0.05 else []
        run = choice[1].options(priority=priority, after=after) if rt else choice[0]
        return run(*arguments)

    def new_data():
        shape, owner = rng.choice(SHAPES), rng.choice([*range(ranks)] * 4 + [None])
        data = sl.empty(shape, np.uint64, owner) if rt else np.empty(shape, np.uint64)
        call(START, data, rng.randrange(100))
        return data

    def operands(count):
        """Distinct ones, since the plain functions and the reductions treat aliases differently."""
        views = [plain[rng.randrange(4) :, rng.randrange(6) :]]
        return rng.sample(pool + results[-2:] + views, count)

    def observe(operand, mode):
        boxed = rng.random() < 0.5
        if rt:
            with rt.acquire(Box(operand) if boxed else operand, mode) as held:
                return look(held.item if boxed else held, mode)
        return look(operand, mode)

    def look(array, mode):
        observed.append(array.tobytes())
        if mode is sl.InOut:
            array += np.uint64(1)

    def gather(operand):
        root = rng.randrange(ranks)
        value = rt.gather(operand, root) if rt else operand
        if rt and rt.rank != root:
            assert value is None
        observed.append(None if value is None else value.tobytes())

    pool = [new_data() for _ in range(10)]
    counted, log = Counted(new_data(), new_data()), []
    for step in range(steps):
        action = rng.random()
        if action < 0.06:
            results.append(call(PRODUCE, operands(2)))
        elif action < 0.09:
            pool[rng.randrange(len(pool))] = new_data()
        elif action < 0.12:
            source, *targets = operands(3)
            call(MIX_ALL, source, targets, step)
        elif action < 0.14:
            observe(*operands(1), rng.choice([sl.In, sl.InOut]))
        elif action < 0.15:
            gather(*operands(1))
        elif action < 0.16:
            waited = operands(rng.randrange(3))
            if rt:
                rt.wait(*waited)
        elif action < 0.18:
            call(UPDATES[0], *operands(1) * 2, step)
        elif action < 0.5:
            call(*hidden_call(rng, *operands(2), step, counted, log))
        else:
            call(rng.choice(UPDATES), *operands(2), step)
    if rt:
        rt.wait(counted, log)
    observed.append((counted.count, log))
    for operand in [*pool, *results[-5:], plain, counted.item, counted.spare]:
        observe(operand, sl.In)
    return observed


def check(comm, seeds, steps):
    for seed in seeds:
        options = {
            "window": [1, 16, 8192][seed % 3],
            "comm_memory": [None, 1, 40_000, 100_000][seed % 4],
            "cpus": [1, 3][seed // 2 % 2],
        }
        with runtime(comm, **options) as rt:
            observed = run_program(seed, rt, comm.size, steps)
        expected = run_program(seed, None, comm.size, steps)
        wrong = [o is not None and o != e for o, e in zip(observed, expected, strict=True)]
        assert not any(wrong), f"seed {seed}"


@on_ranks(1, 2, 3, 4)
def test_random_programs_with_random_owners_equal_their_sequential_run(comm):
    check(comm, range(6), 150)


@pytest.mark.thorough
@on_ranks(2, 4)
def test_more_random_programs(comm):
    check(comm, range(100, 112), 300)
