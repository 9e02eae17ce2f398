"""Short tasks that have a choice, with enough CPU workers that they bypass the plans."""

import random

import numpy as np
import pytest
from device_tasks import blend, counting, runtime_with

import starloom as sl


@pytest.mark.timeout(60)
@pytest.mark.parametrize("device_s", [5e-6, 1e-3])
def test_both_sides_share_short_tasks_and_keep_their_order(kind, device_s):
    mix = sl.task(blend, modes={"target": sl.InOut}, cost=100e-6)
    mix.on(kind, cost=device_s)(blend)
    rng = random.Random(0)
    calls = [(*rng.sample(range(200), 2), k) for k in range(1500)]
    tiles, expected = counting(200, 8), counting(200, 8)
    for source, target, k in calls:
        blend(expected[source], expected[target], 3, k)
    with runtime_with(kind, cpus=16) as rt:
        for source, target, k in calls:
            mix(tiles[source], tiles[target], 3, k)
    np.testing.assert_array_equal(tiles, expected)
    counts = rt.stats().tasks_by_device
    assert counts["cpu"] + counts[kind] == len(calls)
    assert counts[kind] if device_s < 100e-6 else counts["cpu"] > counts[kind]
