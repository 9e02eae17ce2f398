"""The edges that the reader derives, against the rule applied to every pair of tasks."""

import itertools
import random

import numpy as np
import pytest

from starloom.trace.recording import crowds
from starloom.trace.recording.layout import COMMUTE, IN, INOUT, OUT, REDUCE


def derive(program, overlaps=()):
    rows = [(task, *access) for task, accesses in enumerate(program, 1) for access in accesses]
    tasks, regions, modes = np.array(rows).T
    first, second = np.array(overlaps, np.uint32).reshape(-1, 2).T.copy()
    earlier, later = crowds.derive_edges(
        tasks.copy(),
        regions.astype(np.uint32),
        modes.astype(np.uint8),
        first,
        second,
        len(program) + 1,
    )
    return list(zip(earlier.tolist(), later.tolist(), strict=True))


def ancestors(edges, count):
    reach = {}
    for earlier, later in edges:  # an edge comes after all edges into its first end
        reach[later] = reach.get(later, set()) | reach.get(earlier, set()) | {earlier}
    return [{a for a in reach.get(task, ()) if a <= count} for task in range(1, count + 1)]


def by_the_rule(program, overlaps):
    def conflict(i, j, first, second):
        (region, mode), (other, other_mode) = first, second
        if mode == other_mode == IN:
            return False
        if region != other:
            return (min(region, other), max(region, other)) in overlaps
        return mode != other_mode or mode in (OUT, INOUT)

    return [
        (i + 1, j + 1)
        for j in range(len(program))
        for i in range(j)
        if any(conflict(i, j, a, b) for a, b in itertools.product(program[i], program[j]))
    ]


@pytest.mark.parametrize("seed", range(40))
def test_random_programs_are_ordered_exactly_as_the_rule_says(seed, monkeypatch):
    monkeypatch.setattr(crowds, "CROWD", (16, 0, 1, 0)[seed % 4])
    rng = random.Random(seed)
    overlaps = {pair for pair in itertools.combinations(range(5), 2) if rng.random() < 0.35}
    program = []
    while len(program) < 90:
        accesses = [
            (region, rng.randrange(5)) for region in rng.sample(range(5), rng.randint(1, 3))
        ]
        program += [accesses] * rng.choice([1, 1, 1, 1, 2, 20])
    count = len(program)
    assert ancestors(derive(program, sorted(overlaps)), count) == ancestors(
        by_the_rule(program, overlaps), count
    )


def test_one_call_may_name_a_region_twice():
    program = [[(0, IN)], [(0, IN), (0, COMMUTE)], [(0, COMMUTE)], [(0, IN), (0, IN)]]
    assert derive(program) == [(1, 2), (2, 3), (3, 4)]


def test_large_groups_cost_edges_in_proportion_to_their_tasks():
    program = [[(0, mode)] for mode in (IN, COMMUTE, REDUCE, IN) for _ in range(2000)]
    assert len(derive(program)) == 6 * 2000


@pytest.mark.parametrize("modes", [(INOUT, IN), (IN, INOUT), (COMMUTE, COMMUTE)])
@pytest.mark.parametrize("wholes", [1, 40])
def test_many_that_read_what_many_wrote_cost_edges_in_proportion(modes, wholes):
    overlaps = list(itertools.product(range(500), range(500, 500 + wholes)))
    program = [[each] for k in range(500) for each in ((k, modes[0]), (500 + k % wholes, modes[1]))]
    edges = derive(program, overlaps)
    assert len(edges) < 3 * len(program)
    assert ancestors(edges, 1000)[-1] == set(range(1, 1000))
