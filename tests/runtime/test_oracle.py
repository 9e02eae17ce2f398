"""Programs give the result of their sequential run."""

import random
import time

import numpy as np
import pytest
from data import hiding
from data.hiding import Box, find, hide
from data.sequential import Plain, Threads, backwards
from support import STRESS, random_view

import starloom as sl
from starloom.runtime.options import SCHEDULERS


def digest(x):
    return np.uint64(hash(x.tobytes()) % 2**64)


def mix(source: sl.In, target: sl.InOut, step):
    seen = digest(source)
    time.sleep(0)  # lets other workers in, so that a missed order shows
    target *= np.uint64(3)
    target += seen ^ np.uint64(step)


def overwrite(source: sl.In, target: sl.Out, step):
    target[...] = digest(source) ^ np.arange(target.size, dtype=np.uint64).reshape(target.shape)


def accumulate(source, target, step):
    seen = digest(source)
    before = target.copy()
    time.sleep(0)
    target[...] = np.add(before, seen)


def produce(sources):
    return np.array([digest(source) for source in sources] * 2)


UPDATES = [
    (mix, sl.task(mix)),
    (overwrite, sl.task(overwrite)),
    (accumulate, sl.task(accumulate, modes={"target": sl.Commute})),
    (accumulate, sl.task(accumulate, modes={"target": sl.Reduce})),
]
produce_task = sl.task(produce)


def run_program(seed, runtime):
    """The same choices are made with and without a runtime. Returns all that was computed."""
    rng = random.Random(seed)
    arrays = [
        np.arange(144, dtype=np.uint64).reshape(12, 12),
        np.asfortranarray(np.arange(120, dtype=np.uint64).reshape(4, 5, 6)),
    ]
    favourites = [random_view(rng, rng.choice(arrays)) for _ in range(4)]
    results, observed = [], []

    def value(result):
        return result.result() if runtime else result

    def operand():
        choice = rng.random()
        if choice < 0.3:
            return rng.choice(favourites)
        if choice < 0.45 and results:
            return rng.choice(results[-3:])
        if choice < 0.48 and results:
            return random_view(rng, value(rng.choice(results[-3:])))
        return random_view(rng, rng.choice(arrays))

    for step in range(300):
        action, priority = rng.random(), rng.randint(-2, 2)
        if action < 0.1:
            results.append((produce_task if runtime else produce)([operand(), operand()]))
        elif action < 0.12:
            view = operand()
            if runtime:
                with runtime.acquire(view, sl.In) as current:
                    observed.append(current.copy())
            else:
                observed.append(view.copy())
        else:
            function, task = rng.choice(UPDATES)
            run = task.options(priority=priority) if runtime else function
            run(operand(), operand(), step)
    if runtime:
        runtime.wait()
    return [x.tobytes() for x in [*arrays, *map(value, results), *observed]]


@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize("cpus", [1, 2, 8])
def test_random_programs_equal_their_sequential_run(cpus, scheduler):
    first = 20 * SCHEDULERS.index(scheduler)
    for seed in range(first, first + (20 if scheduler == "auto" else 3)):
        with sl.Runtime(cpus, scheduler=scheduler, window=[1, 16, 8192][seed % 3]) as runtime:
            assert run_program(seed, runtime) == run_program(seed, None), f"seed {seed}"


def run_hiding_program(seed, run, steps=150):
    """Its arrays are hidden, its plain values are refilled, and its objects change shape."""
    global CURRENT
    rng, noise = random.Random(seed), np.random.default_rng(seed)
    arrays = [np.arange(36, dtype=np.uint64).reshape(6, 6) + k for k in (0, 50)]
    boxes = [Box(random_view(rng, rng.choice(arrays))) for _ in range(4)]
    options, results, observed, moves = {"steps": []}, [], [], [None]
    places = hiding.ON_DEVICES + hiding.ON_CPUS

    def operand(places):
        choice = rng.random()
        if choice < 0.35:
            return hide(rng, rng.choice(boxes), places)
        if choice < 0.5 and results:
            return hide(rng, rng.choice(results[-3:]), places)
        view = random_view(rng, rng.choice(arrays))
        return hide(rng, hiding.disguise(rng, view) if choice < 0.65 else view, places)

    def source():
        return operand(places + hiding.FOR_READERS)

    @run.task
    def mix_hidden(source, target: sl.InOut, options):
        mix(find(source), find(target), sum(options["steps"]))

    @run.task
    def mix_variables(target: sl.InOut):
        mix(find(CURRENT), find(target), step)

    @run.task
    def mix_noise(target: sl.InOut, noise):
        mix(find(target), find(target), find(noise).integers(1000))

    def add_hidden(source, target):
        accumulate(find(source), find(target), 0)

    commute = run.task(add_hidden, modes={"target": sl.Commute})
    reduce = run.task(add_hidden, modes={"target": sl.Reduce})
    make_box = run.task(lambda source: Box(produce([find(source)])))
    look = run.task(lambda box: (box.count, digest(find(box))))
    swap, renew, store, wrap = map(run.task, (hiding.swap, hiding.renew, hiding.store, hiding.wrap))

    actions = {
        lambda: mix_hidden(source(), operand(places), options): 12,
        lambda: mix_variables(operand(places)): 3,
        lambda: mix_noise(operand(places), hide(rng, noise, places + hiding.FOR_READERS)): 2,
        lambda: commute(source(), operand(places)): 2,
        lambda: reduce(source(), hide(rng, rng.choice(arrays), hiding.FOR_REDUCTIONS)): 2,
        lambda: results.append(make_box(source())): 2,
        lambda: observed.append(look(rng.choice(boxes + results[-2:]))): 3,
        lambda: moves.append(swap(*rng.sample(boxes + results[-2:], 2))): 3,
        lambda: rng.choice([renew, wrap])(rng.choice(boxes + results[-2:])): 2,
        lambda: moves.append(store(rng.choice(boxes), random_view(rng, rng.choice(arrays)))): 1,
        lambda: run.run_until(rng.choice(moves[-3:])): 2,
        run.wait: 0.3,
    }
    for step in range(steps):
        options["steps"][step % 3 :], CURRENT = [step], source()
        rng.choices(list(actions), list(actions.values()))[0]()
    run.wait()
    ends = [find(x).tobytes() for x in [*arrays, *boxes, *map(run.value, results)]]
    return ends, [run.value(each) for each in observed]


@pytest.mark.parametrize("seed", range(10 * STRESS))
def test_random_programs_with_hidden_arrays_equal_their_sequential_run(seed):
    expected = run_hiding_program(seed, Plain())
    with backwards(may_block=True) as run:
        assert run_hiding_program(seed, run) == expected, f"seed {seed}, backwards"
    scheduler = SCHEDULERS[seed % len(SCHEDULERS)]
    with sl.Runtime(4, 0, 0, scheduler, window=[4, 8192][seed % 2]) as runtime:
        assert run_hiding_program(seed, Threads(runtime)) == expected, f"seed {seed}"


def test_jacobi_on_shifted_views_equals_numpy(rt):
    def average(north, south, west, east, out: sl.Out):
        out[...] = (north + south + west + east) / 4

    def assign(source, target: sl.Out):
        target[...] = source

    def jacobi(average, assign):
        u, new = np.random.default_rng(0).random((51, 51)), np.empty((49, 49))
        cuts = [(i, min(i + 10, 49)) for i in range(0, 49, 10)]
        tiles = [(slice(*i), slice(*j)) for i in cuts for j in cuts]
        shifted = u[:-2, 1:-1], u[2:, 1:-1], u[1:-1, :-2], u[1:-1, 2:]
        for _ in range(40):
            for tile in tiles:
                average(*(view[tile] for view in shifted), new[tile])
            for tile in tiles:
                assign(new[tile], u[1:-1, 1:-1][tile])
            average(*shifted, u[1:-1, 1:-1])  # in place: the call's own arguments overlap
        return u

    u = jacobi(sl.task(average), sl.task(assign))
    rt.wait(u)
    assert np.array_equal(u, jacobi(average, assign))
