"""The simulator's cost follows the events, and its clock has an end."""

import pytest
from simulated_toys import SCHEDULERS, datum, machine, simulate, step

import starloom as sl


def crossing(rt):
    x = datum()
    step(1, sl.InOut, on="cuda")(x)
    for _ in range(3):
        step(1, sl.In, on=("cpu", "cuda"))(x)


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_years_of_waiting_are_simulated(scheduler):
    slow = machine(1, ["cuda"], sl.Link(1e9, 1e9))
    assert simulate(crossing, slow, scheduler=scheduler).makespan_s == pytest.approx(2e9, rel=0.51)


@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize("fields", [{"link": sl.Link(1e300, 1)}, {"task_overhead_s": 1e300}])
def test_a_run_beyond_the_clock_is_an_error(scheduler, fields):
    with pytest.raises(ValueError, match="over 120 years"):
        simulate(crossing, machine(1, ["cuda"], **fields), scheduler=scheduler)
