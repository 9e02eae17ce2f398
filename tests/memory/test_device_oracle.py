"""Programs give their sequential result wherever their tasks run."""

import random

import numpy as np
import pytest
from data import hiding
from data.hiding import Box, find, hide
from data.sequential import Plain, Threads
from device_tasks import EVERYWHERE, blend, blend_task, counting, identity, require, runtime_with
from support import STRESS, random_view

import starloom as sl
from starloom.runtime.options import SCHEDULERS

# Each mode with a `keep` that suits it: only sums commute.
UPDATES = [
    (blend_task(m), keep)
    for m, keep in [(sl.InOut, 3), (sl.Out, 0), (sl.Commute, 1), (sl.Reduce, 1)]
]


def same_elements(a, b):
    return a is b or (
        isinstance(a, np.ndarray)
        and isinstance(b, np.ndarray)
        and a.__array_interface__ == b.__array_interface__
    )


def run_program(seed, runtime, kind):
    rng = random.Random(seed)
    arrays = [counting(12, 12), np.asfortranarray(counting(4, 5, 6)), counting(12, 12) * 7]
    tiles = [arrays[2][i : i + 6, j : j + 6] for i in (0, 6) for j in (0, 6)]
    favourites = tiles + [random_view(rng, rng.choice(arrays)) for _ in range(4)]
    results, observed = [], []

    def view():
        return (
            rng.choice(favourites) if rng.random() < 0.7 else random_view(rng, rng.choice(arrays))
        )

    for step in range(200):
        action, place = rng.random(), rng.choice(["cpu", kind, kind, ("cpu", kind)])
        source, target = view(), view()
        if action < 0.05:
            results.append(
                identity.options(on=place)(source[None]) if runtime else source[None].copy()
            )
        elif action < 0.08:
            if runtime:
                with runtime.acquire(source, sl.In) as current:
                    observed.append(current.copy())
            else:
                observed.append(source.copy())
        elif action < 0.11:
            if runtime:
                runtime.wait(target)
            target += np.uint64(step)
        else:
            if action < 0.2 and results:
                target = rng.choice(results[-2:])
            elif action < 0.3 and results:
                source = rng.choice(results[-2:])
            elif np.shares_memory(source, target):
                place = ("cpu", kind)  # it must find the CPU by itself
            task, keep = rng.choice(UPDATES)
            if same_elements(source, target):
                continue  # the kernel's work items would race
            if runtime:
                task.options(on=place, priority=step % 3)(source, target, keep, step)
            else:
                blend(source, target, keep, step)
    if runtime:
        results = [result.result() for result in results]
        runtime.wait()
    return [x.tobytes() for x in [*arrays, *results, *observed]]


@pytest.mark.parametrize("direct", [True, False], ids=["direct", "through the host"])
@pytest.mark.parametrize("cap", [None, 2 * 12 * 12 * 8])  # just enough for the largest task
def test_random_programs_equal_their_sequential_run(kind, cap, direct, monkeypatch):
    count = min(require(kind), 2)
    assert count == 2 or kind == "cuda"
    on_devices = 0
    for seed in range(len(SCHEDULERS) + 1):
        scheduler = SCHEDULERS[seed % len(SCHEDULERS)]
        with runtime_with(kind, count, cpus=2, device_memory=cap, scheduler=scheduler) as rt:
            if not direct:
                for device in sl.devices.find(kind):
                    monkeypatch.setattr(device, "reaches", lambda other: False)
            assert run_program(seed, rt, kind) == run_program(seed, None, kind), f"seed {seed}"
        on_devices += rt.stats().tasks_by_device[kind]
    assert on_devices > 250


def test_random_programs_keep_their_result_where_plans_are_made_outside_the_lock(kind):
    count, on_devices = min(require(kind), 2), 0
    for seed in range(4):
        with runtime_with(kind, count, cpus=6) as rt:
            assert run_program(seed, rt, kind) == run_program(seed, None, kind), f"seed {seed}"
        on_devices += rt.stats().tasks_by_device[kind]
    assert on_devices > 100


def run_hiding_program(seed, run):
    """Its arrays are hidden, its plain values are refilled, and its objects change shape."""
    rng, noise = random.Random(seed), np.random.default_rng(seed)
    arrays = [counting(6, 6), counting(6, 6) * 7]
    tiles = [x[i : i + 3, j : j + 3] for x in arrays for i in (0, 3) for j in (0, 3)]
    boxes, options, results = [Box(tile) for tile in tiles[:3]], {}, []

    def operand():
        choice = rng.random()
        if choice < 0.4:
            return hide(rng, rng.choice(boxes + results[-2:]), hiding.ON_DEVICES)
        view = rng.choice(tiles) if choice < 0.8 else random_view(rng, rng.choice(arrays))
        if rng.random() < 0.1:  # it must find the CPU by itself
            return hide(rng, hiding.disguise(rng, view), hiding.ON_CPUS)
        return hide(rng, view, hiding.ON_DEVICES)

    def update(source, target, keep, options, noise=None):
        k = options["k"] + step + (int(noise.integers(1000)) if noise else 0)
        blend(find(source).copy(), find(target), keep, k)

    def anywhere(function, **modes):
        return run.task(function, on=rng.choice(["cpu", EVERYWHERE, EVERYWHERE]), modes=modes)

    def change(mode, keep, *noise):
        anywhere(update, target=mode)(operand(), operand(), keep, options, *noise)

    def add_to_a_tile():
        target = hide(rng, rng.choice(tiles), hiding.FOR_REDUCTIONS)
        anywhere(update, target=sl.Reduce)(operand(), target, 1, options)

    actions = {
        lambda: change(sl.InOut, 3): 8,
        lambda: change(sl.InOut, 3, noise): 2,
        lambda: change(sl.Out, 0): 1,
        lambda: change(sl.Commute, 1): 2,
        add_to_a_tile: 2,
        lambda: results.append(anywhere(lambda x: Box(find(x).copy()))(rng.choice(tiles))): 1,
        lambda: anywhere(hiding.swap)(*rng.sample(boxes + results[-1:], 2)): 2,
        lambda: anywhere(rng.choice([hiding.renew, hiding.wrap]))(rng.choice(boxes)): 1,
        lambda: anywhere(hiding.store)(rng.choice(boxes), rng.choice(tiles)): 1,
        run.wait: 0.3,
    }
    for step in range(100):
        options["k"] = step % 7
        rng.choices(list(actions), list(actions.values()))[0]()
    run.wait()
    return [find(x).tobytes() for x in [*arrays, *boxes, *map(run.value, results)]]


class PrefersDevices:
    def place(self, task, workers):
        return workers[-1 - task.id % 2 if len(workers) > 2 else -1]


@pytest.mark.parametrize("seed", range(5 * STRESS))
def test_random_programs_with_hidden_arrays_equal_their_sequential_run(kind, seed):
    with runtime_with(kind, min(require(kind), 2), scheduler=PrefersDevices()) as rt:
        assert run_hiding_program(seed, Threads(rt)) == run_hiding_program(seed, Plain())
    assert rt.stats().tasks_by_device[kind] > 5
