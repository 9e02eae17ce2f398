"""What real runs teach the models, and what the runtime does with it.

Bodies sleep, and the alternatives differ many times over, so that a loaded machine changes nothing.
"""

import json
import math
import time
from collections import Counter

import numpy as np
import pytest
from support import call, run_python

import starloom as sl
from starloom.models import Store


def runtime(cpus=1, **options):
    return sl.Runtime(cpus, 0, 0, **options)


def stored(task):
    """Each footprint's summary, for a task with one model."""
    (listing,) = Store().models(task)
    return {str(f): summary for f, summary in Store().entries(listing.key).items()}


@sl.task
def nap(x):
    time.sleep(x.size * 1e-4)


def test_every_call_feeds_the_model_of_its_footprint():
    with runtime() as rt:
        assert rt.predict(nap, np.zeros(20)) is None
        for _ in range(5):
            for x in (np.zeros(20), np.zeros(200), np.zeros(20, np.int8)):
                nap(x)
        rt.wait()
        small, large = rt.predict(nap, np.zeros(20)), rt.predict(nap, sl.empty(200))
    assert (small.source, small.joules) == ("history", None)
    assert 0.002 <= small.seconds < large.seconds
    assert small.std_s >= 0
    assert set(stored("nap")) == {"float64[20]", "float64[200]", "int8[20]"}
    assert runtime().predict(nap, np.zeros(200)).seconds == pytest.approx(large.seconds, rel=0.3)


def test_a_size_between_seen_ones_is_predicted_between_them():
    with runtime() as rt:
        for size in [20, 80, 320] * 4:
            nap(np.zeros(size))
    below, between, above = (rt.predict(nap, np.zeros(size)) for size in (80, 160, 320))
    assert below.seconds < between.seconds < above.seconds
    assert between.source != "history"


def test_arrays_that_arrive_through_futures_and_containers_are_part_of_the_footprint():
    make, count = sl.task(np.zeros, name="make"), sl.task(len, name="count")
    with runtime(2):
        for _ in range(3):
            nap(make(30))
            count([make(2), {"inner": np.zeros(3, np.int32)}])
    assert set(stored("nap")) == {"float64[30]"}
    assert set(stored("count")) == {"float64[2], int32[3]"}


def test_named_scalars_are_part_of_the_footprint_and_terms_span_them():
    @sl.task(footprint="steps", terms={"work": lambda x, steps, label: x.size * steps})
    def iterate(x, steps=1, label=""):
        time.sleep(x.size * steps * 1e-3)

    with runtime() as rt:
        for size, steps in [(1, 2), (2, 4), (4, 4), (1, 30), (3, 1)] * 3:
            iterate(np.zeros(size), steps=steps, label=f"{time.monotonic()}")
        iterate(np.zeros(1))
    assert len(stored("iterate")) == 6
    prediction = rt.predict(iterate, np.zeros(10), 10)
    assert prediction.source == "terms"
    assert 0.04 < prediction.seconds < 0.4


def test_the_first_call_is_discounted():
    calls = []

    @sl.task
    def compiles():
        calls.append(1)
        time.sleep(0.5 if len(calls) == 1 else 0.001)

    with runtime() as rt:
        for _ in range(3):
            compiles()
    assert rt.predict(compiles).seconds < 0.05


def test_a_spike_barely_moves_a_prediction_but_a_lasting_change_does():
    pause = sl.task(lambda seconds: time.sleep(seconds), name="pause")
    with runtime() as rt:

        def after(durations):
            for seconds in durations:
                pause(seconds)
            rt.wait()
            return rt.predict(pause, 0).seconds

        usual = after([0.004] * 20)
        assert after([0.4] + [0.004] * 3) < 2 * usual  # a plain mean would be five times as high
        assert after([0.04] * 10) > 0.035
        assert after([0.001] * 10) < 0.02
    assert stored("pause")["no arrays"].mean < 0.02


def test_nothing_and_no_time_give_no_nan():
    touch = sl.task(lambda x: None, name="touch")
    with runtime() as rt:
        for _ in range(50):
            touch(np.zeros(0))
            touch(np.zeros(1))
    for x in (np.zeros(0), np.zeros((0, 5)), np.zeros(7)):
        prediction = rt.predict(touch, x)
        assert 0 <= prediction.seconds < 1
        assert math.isfinite(prediction.std_s)


TWO_WAYS = """
    import json, time
    ran = []

    @sl.task
    def work(x):
        ran.append((x.size, "lean"))
        time.sleep(x.size * 2e-6)

    @work.on("cpu")
    def with_setup(x):
        ran.append((x.size, "setup"))
        time.sleep(0.025)

    with sl.Runtime(1, 0, 0):
        for _ in range({rounds}):
            work(np.zeros(100))
            work(np.zeros(100_000))
    print(json.dumps(ran))
"""


def test_each_size_ends_on_its_best_implementation_and_the_next_process_starts_there():
    best = [[100, "lean"], [100_000, "setup"]]
    assert json.loads(run_python(TWO_WAYS.format(rounds=10)).stdout)[-10:] == best * 5
    assert json.loads(run_python(TWO_WAYS.format(rounds=3)).stdout) == best * 3


def two_implementations(ran, slow_s):
    @sl.task
    def work():
        ran["first"] += 1
        time.sleep(slow_s)

    @work.on("cpu")
    def quick():
        ran["second"] += 1

    return work


@pytest.mark.parametrize("scheduler", ["auto", "ws", "dmda"])
def test_a_far_slower_implementation_is_not_tried_over_and_over(scheduler):
    ran = Counter()
    work = two_implementations(ran, slow_s=0.1)
    with runtime(2, scheduler=scheduler):
        work().result()
        for _ in range(2000):
            work()
    assert 1 <= ran["first"] <= 4


def test_an_implementation_that_always_raises_is_given_up():
    @sl.task
    def work():
        return "good"

    @work.on("cpu")
    def broken():
        raise OSError("no driver")

    with runtime():
        errors = [work().exception() for _ in range(50)]
    assert sum(error is not None for error in errors) == 1


def test_a_cost_function_replaces_calibration():
    ran = Counter()

    @sl.task(cost=lambda x, scale: x.size * scale, footprint="scale")
    def work(x, scale=1e-3):
        ran["first"] += 1

    @work.on("cpu", cost=0.05)
    def flat(x, scale):
        ran["second"] += 1

    with runtime() as rt:
        for size in (1, 10, 100, 1000, 10_000):
            work(np.zeros(size))
    assert ran == {"first": 2, "second": 3}
    assert rt.predict(work, np.zeros(10)) == sl.Prediction(0.01, 0.0, None, "cost function")
    assert Store().models() == []


@pytest.mark.parametrize("how", [{"calibrate": "freeze"}, "0", "freeze"])
def test_frozen_models_are_used_and_left_alone(how, monkeypatch):
    with runtime():
        for _ in range(3):
            nap(np.zeros(10))
    before, ran = stored("nap"), Counter()
    if isinstance(how, str):
        monkeypatch.setenv("STARLOOM_CALIBRATE", how)
    with runtime(**({} if isinstance(how, str) else how)) as rt:
        work = two_implementations(ran, slow_s=0)
        for _ in range(5):
            nap(np.zeros(10))
            work()
    assert (stored("nap"), ran, Store().models("work")) == (before, {"first": 5}, [])
    assert rt.predict(nap, np.zeros(10)).seconds == before["float64[10]"].mean


def test_forced_calibration_starts_afresh(monkeypatch):
    pause = sl.task(lambda seconds: time.sleep(seconds), name="pause")
    with runtime():
        for _ in range(4):
            pause(0)
    monkeypatch.setenv("STARLOOM_CALIBRATE", "2")
    with runtime() as rt:
        assert rt.predict(pause, 0) is None
        pause(0.05)
    assert stored("pause")["no arrays"].mean >= 0.05


def test_an_edited_task_is_learned_again():
    def version(source):
        scope = {}
        exec(source, scope)
        return sl.task(scope["work"])

    with runtime():
        version("def work(): return 1")()
    assert runtime().predict(version("# moved\n\ndef work():\n    return 1")) is not None
    assert runtime().predict(version("def work(): return 2")) is None


def test_failed_and_skipped_calls_teach_nothing():
    @sl.task
    def broken(x: sl.InOut):
        raise OSError

    x = np.zeros(3)
    with pytest.raises(OSError), runtime():  # noqa: PT011, PT012
        broken(x)
        nap(x)
    assert Store().models() == []


def test_the_sample_log_has_every_call_and_is_appended_to(tmp_path, monkeypatch):
    log = tmp_path / "samples.jsonl"
    named = sl.task(lambda a, b, k: None, name='odd "name"\n', footprint="k", flops=7)
    with runtime(sample_log=log):
        for k in range(3):
            named(np.zeros((2, 3), np.float32), np.zeros(4), k)
    monkeypatch.setenv("STARLOOM_SAMPLE_LOG", str(log))
    with runtime():
        nap(np.zeros(10))
    *first, last = map(json.loads, log.read_text().splitlines())
    assert [sample.pop("scalars") for sample in first] == [{"k": 0}, {"k": 1}, {"k": 2}]
    assert first[0].pop("seconds") >= 0
    assert first[0].pop("hardware")
    assert first[0] == {
        "version": 1,
        "task": 'odd "name"\n',
        "implementation": "<lambda>",
        "device": "cpu",
        "shapes": [[2, 3], [4]],
        "dtypes": ["float32", "float64"],
        "size_bytes": 56,
        "terms": {},
        "flops": 7,
    }
    assert last["seconds"] >= 1e-3


def test_ever_new_footprints_and_tasks_keep_the_tables_bounded():
    touch, x = sl.task(lambda x: None, name="touch"), np.zeros(6000)
    with runtime() as rt:
        for size in range(len(x)):
            touch(x[:size])
    assert len(rt._run.costs.entries) < 2100


@pytest.mark.parametrize("cost", [None, lambda x: x.size * 1e-9], ids=["learned", "given"])
@pytest.mark.parametrize("calibrate", ["auto", "freeze"])
def test_a_task_defined_anew_for_each_shape_keeps_the_tables_bounded(cost, calibrate, monkeypatch):
    monkeypatch.setattr("starloom.costs.learned.LearnedCosts.most_profiles_of_a_name", 20)
    x, sizes = np.zeros(400), range(200, 400)
    with runtime(calibrate=calibrate) as rt:
        futures = [sl.task(lambda x: x.size, name="size", cost=cost)(x[:n]) for n in sizes]
    assert [future.result() for future in futures] == list(sizes)
    assert len(rt._run.costs.entries) < 35


@pytest.mark.thorough
def test_a_task_for_every_call_keeps_the_store_bounded():
    with runtime() as rt:
        futures = [sl.task(eval(f"lambda: {index}"))() for index in range(3000)]
    assert [future.result() for future in futures] == list(range(3000))
    assert len(rt._run.costs.entries) < 2100


@pytest.mark.parametrize(
    ("options", "argument", "error", "message"),
    [
        ({"footprint": "missing"}, 1, TypeError, "footprint names 'missing'"),
        ({"footprint": "k"}, "text", TypeError, "argument 'k'.* must be a finite number"),
        ({"footprint": "k"}, math.nan, TypeError, "must be a finite number"),
        ({"terms": ["k"]}, 1, TypeError, "terms must map names"),
        ({"terms": {"t": lambda k: None}}, 1, TypeError, "term 't' must be a finite number"),
        ({"cost": -1}, 1, ValueError, "cost must be"),
        ({"cost": lambda k: -k}, 1, ValueError, "cost must be at least 0"),
        ({"cost": lambda k: 1 / k}, 0, ZeroDivisionError, "division"),
    ],
)
def test_a_mistake_in_a_cost_is_raised_at_the_call(options, argument, error, message):
    with runtime():
        with pytest.raises(error, match=message):
            sl.task(lambda k: None, **options)(argument)
        assert call(int).result() == 0


@pytest.mark.parametrize(
    "flops", [lambda x: 6, lambda x, k: x * k, lambda x, **rest: x * rest["k"]]
)
def test_flops_may_take_a_parameter_that_is_left_at_its_default_or_leave_it_out(flops, tmp_path):
    with runtime(sample_log=tmp_path / "log"):
        sl.task(lambda x, k=3: None, flops=flops)(2)
    assert json.loads((tmp_path / "log").read_text())["flops"] == 6


def test_a_mistake_in_flops_only_warns():
    with runtime(), pytest.warns(UserWarning, match="flops of"):
        assert sl.task(lambda: 3, flops=lambda: 1 / 0)().result() == 3


def test_bad_settings_are_named(monkeypatch):
    with pytest.raises(ValueError, match="unknown device kind 'gpu'"):
        runtime().predict(nap, np.zeros(1), on="gpu")
    with pytest.raises(TypeError, match=r"expected a task made with sl\.task"):
        runtime().predict(print)
    with pytest.raises(ValueError, match="unknown calibrate 'on'"):
        runtime(calibrate="on")
    monkeypatch.setenv("STARLOOM_CALIBRATE", "yes")
    with pytest.raises(ValueError, match="unknown STARLOOM_CALIBRATE 'yes'"):
        runtime()


def test_arguments_may_add_up_to_more_bytes_than_64_bits_hold():
    huge = np.broadcast_to(np.zeros(1), (2**59,))
    for _ in range(2):  # the second reads what the first stored
        with runtime():
            assert sl.task(lambda a, b, c: a.size)(huge, huge, huge).result() == 2**59
