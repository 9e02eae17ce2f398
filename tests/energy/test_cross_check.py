"""A meter's counter against its power, on a clock that the test moves."""

import math
from types import SimpleNamespace

import pytest
from doubles.fake_meters import ManualMeter

from starloom import energy
from starloom.energy import accumulator, poller
from starloom.energy.tracker import Tracker


@pytest.fixture
def play(monkeypatch):
    """Gives a meter, and a function that plays its two readings, as functions of time."""
    meter, clock = ManualMeter(), SimpleNamespace(now=0.0)
    monkeypatch.setattr(accumulator, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(poller.poller, "add", lambda *_: None)
    monkeypatch.setattr(accumulator, "_warned", set())

    def play(read, joules, watts, seconds=3.0, gap_s=0.05):
        for _ in range(round(seconds / gap_s)):
            clock.now += gap_s
            meter.counter = joules(math.floor(clock.now / meter.period_s) * meter.period_s)
            meter.power = watts(clock.now)
            read()

    return meter, play


@pytest.mark.parametrize("counted_w", [37.5, 130.0])
def test_a_disagreement_is_reported_and_warned_of_once(play, counted_w):
    meter, play = play

    def measure():
        with energy.measure(meters=[meter]) as m:
            play(lambda: m.seconds, lambda t: counted_w * t, lambda t: 65.3)
        return m

    with pytest.warns(RuntimeWarning, match="manual: its energy counter gives") as warned:
        measure()
    assert warned[0].filename == __file__
    assert "its power reading 65.3 W" in measure().as_dict()["doubts"]["manual"]


def test_a_run_warns_too(play):
    meter, play = play
    tracker = Tracker([meter])
    play(tracker.attribution, lambda t: 37.5 * t, lambda t: 65.3)
    with pytest.warns(RuntimeWarning, match="may be wrong"):
        tracker.stop()


@pytest.mark.parametrize(
    ("joules", "watts", "options"),
    [
        (lambda t: 60 * t, lambda t: 65, {}),
        (lambda t: 30 * t, lambda t: 65, {"seconds": 0.5}),
        (lambda t: 30 * t, lambda t: None, {}),
        (lambda t: 30 * t, lambda t: 65, {"seconds": 20, "gap_s": 4}),
        (lambda t: 50 * t + 600 * max(t - 2, 0), lambda t: 50 + 600 * max(t - 2, 0), {}),
        (lambda t: 65 * (min(t, 2) + max(t - 8, 0)), lambda t: 65, {"seconds": 10}),
    ],
    ids=["close", "short", "no power", "seldom read", "lagging power", "stuck for a while"],
)
def test_what_is_no_disagreement(play, joules, watts, options):
    meter, play = play
    with energy.measure(meters=[meter]) as m:
        play(lambda: m.seconds, joules, watts, **options)
    assert m.doubts == {}
