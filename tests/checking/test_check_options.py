"""The `check` and `stall_s` options."""

import inspect

import pytest

import starloom as sl


def test_the_positional_options_come_in_the_documented_order():
    parameters = inspect.signature(sl.Runtime).parameters.values()
    positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    assert positional[-4:] == ["comm", "simulate", "check", "progress"]


@pytest.mark.parametrize("seconds", [0, -1, float("nan"), float("inf"), "60", True])
def test_stall_s_must_be_a_positive_number(seconds):
    with pytest.raises((TypeError, ValueError), match="stall_s must be"):
        sl.Runtime(stall_s=seconds)


def test_a_bad_switch_is_named(monkeypatch):
    with pytest.raises(TypeError, match="check must be True or False"):
        sl.Runtime(check="no")
    monkeypatch.setenv("STARLOOM_CHECK", "maybe")
    with pytest.raises(ValueError, match="STARLOOM_CHECK must be 1 or 0, not 'maybe'"):
        sl.Runtime()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sl.task(abs, tolerance=-1), "tolerance must be a number"),
        (lambda: sl.task(abs, tolerance="1e-3"), "tolerance must be a number"),
        (lambda: sl.task(lambda x=sl.Out: None), "write `x: sl.Out`"),
        (lambda: sl.task(abs, modes=[sl.Out]), "modes must be a dict"),
        (lambda: sl.task(abs, flops="2n"), "flops must be a number or a function"),
        (lambda: sl.task(abs).on(abs), r'@abs.on\("cuda"\)'),
        (lambda: sl.Runtime(counters=True), "counters takes names of events"),
        (lambda: sl.Runtime(device_memory=2.5), "device_memory must be an integer"),
    ],
)
def test_a_slip_in_an_option_is_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_a_size_may_be_a_whole_float():
    assert sl.Runtime(1, 0, 0, device_memory=2e9)._options.device_memory == 2 * 10**9


def test_completion_offers_what_loads_on_first_use():
    assert {"Machine", "dask", "energy"} <= set(dir(sl))
    assert "import_module" not in dir(sl)
