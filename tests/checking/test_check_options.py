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
