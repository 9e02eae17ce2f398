"""Whole programs against NumPy, bit for bit."""

import pytest
from arrays.random_programs import BATCHED, check_batch
from support import THREADS


@pytest.mark.parametrize("first", range(0, 200, 20))
def test_programs_agree(first):
    assert check_batch(range(first, first + 20)) == []


def test_programs_agree_in_batches():
    assert check_batch(range(4000, 4060), limits=BATCHED) == []


def test_programs_agree_in_several_threads():
    assert check_batch(range(1000, 1040), THREADS) == []


def test_programs_agree_in_the_programs_own_runtime(rt):
    assert check_batch(range(2000, 2030)) == []
    assert rt.stats().tasks_by_device["cpu"] > 100


@pytest.mark.thorough
@pytest.mark.parametrize("first", range(10_000, 11_000, 100))
def test_more_programs_agree(first):
    assert check_batch(range(first, first + 100)) == []
