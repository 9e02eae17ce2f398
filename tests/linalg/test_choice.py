"""The choice between tiles and the library is measured once, and then stays."""

import numpy as np
import pytest
from support import random_array

import starloom as sl
from starloom.api import default_run
from starloom.linalg import choice, running
from starloom.models import Store


@pytest.fixture(autouse=True)
def _as_in_a_new_process(monkeypatch):
    monkeypatch.setattr(choice, "_known", {})
    monkeypatch.setattr(default_run, "cpus", lambda: 2)


@pytest.mark.parametrize("winner", ["tiles", "library"])
def test_the_stored_times_decide(monkeypatch, winner):
    a, b = random_array(400, 400), random_array(400)
    first = sl.linalg.solve(a, b)
    assert np.array_equal(first, sl.linalg.solve(a, b))

    store = Store()
    keys = [model.key for model in store.models("linalg.solve")]
    assert {key.implementation for key in keys} == {"tiles", "library"}
    for key in keys:
        ((footprint, time),) = store.entries(key).items()
        assert 0 < time.mean < 10
        store.add([(key, footprint, type(time)(1, 1 if key.implementation == winner else 2), True)])

    choice._known.clear()
    calls, run_tiles = [], running.run_tiles
    monkeypatch.setattr(running, "run_tiles", lambda *each: calls.append(1) or run_tiles(*each))
    assert np.allclose(sl.linalg.solve(a, b), first)
    assert len(calls) == (winner == "tiles")


def test_a_small_problem_starts_nothing():
    a = random_array(50, 50)
    assert np.array_equal(sl.linalg.inv(a), np.linalg.inv(a))
    assert not choice._known
    assert not Store().path.exists()
