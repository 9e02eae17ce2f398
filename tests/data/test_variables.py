"""Closures, defaults and globals count as arguments that are read."""

import contextlib
import enum
import threading
from typing import ClassVar

import numpy as np
import pytest
from data import settings
from data.sequential import each, sequential, step

import starloom as sl

TABLE, SCALE, OPTIONS = np.arange(3), 1, {"scale": 1}


def weigh():
    return SCALE * TABLE.sum()


def through_two_helpers():
    return weigh()


def recursive(depth=2):
    return recursive(depth - 1) if depth else weigh()


def in_a_comprehension():
    return [SCALE * TABLE[i] for i in range(3)]


def in_an_inner_function():
    def inner():
        return (lambda: sum(SCALE * each for each in TABLE))()

    return inner()


def in_an_inner_class():
    class Inner:
        value = SCALE * TABLE.sum()

    return Inner.value


def in_a_handler():
    try:
        raise KeyError
    except KeyError:
        return weigh()


def numbers():
    yield from SCALE * TABLE


@contextlib.contextmanager
def weight():
    yield weigh()


def in_a_context_manager():
    with weight() as value:
        return value


HELPERS = {"weigh": weigh}
inner_task = sl.task(weigh)


class Model:
    def __init__(self, weighs=False):
        self.weight = weigh() if weighs else 0

    def method(self):
        return weigh()

    @property
    def computed(self):
        return weigh()

    def __getitem__(self, index):
        return weigh()

    @staticmethod
    def static():
        return weigh()


class Derived(Model):
    def method(self):
        return super().method()


MODEL = Derived()

COPIED = each(
    directly=weigh,
    helpers=through_two_helpers,
    recursion=recursive,
    comprehension=in_a_comprehension,
    inner_function=in_an_inner_function,
    inner_class=in_an_inner_class,
    handler=in_a_handler,
    generator=lambda: list(numbers()),
    table_of_helpers=lambda: HELPERS["weigh"](),
    nested_task=lambda: inner_task().result(),
    formatted=lambda: f"{SCALE} {TABLE}",
)
IN_PLACE = each(
    method=lambda: Model().method(),
    constructor=lambda: Model(True).weight,
    inherited=lambda: MODEL.method(),
    property=lambda: MODEL.computed,
    operator=lambda: MODEL[0],
    static=lambda: Model.static(),
    by_name=lambda: getattr(MODEL, "method")(),  # noqa: B009
    context_manager=in_a_context_manager,
    evaluated=lambda: eval("SCALE * TABLE.sum()"),
    looked_up=lambda: globals()["SCALE"] * globals()["TABLE"].sum(),
)


@pytest.mark.parametrize("body", COPIED + IN_PLACE)
@sequential
def test_a_global_array_is_ordered(run, body):
    global TABLE, SCALE
    TABLE, SCALE, seen = np.arange(3), 1, []
    for k in range(3):
        run.task(step)(TABLE, k)
        seen.append(run.task(body)())
    run.task(step)(TABLE)
    return seen


def rebinding(run, body):
    global TABLE, SCALE
    task, seen = run.task(body), []
    for SCALE in range(3):
        TABLE = np.arange(3) + SCALE
        seen.append(task())
    return seen


@pytest.mark.parametrize("body", COPIED)
@sequential
def test_a_global_is_as_at_the_call(run, body):
    return rebinding(run, body)


@pytest.mark.parametrize("body", IN_PLACE)
@sequential(or_refuses="global `")
def test_a_global_that_no_copy_can_show_is_never_seen_late(run, body):
    return rebinding(run, body)


def imports_inside():
    from data.settings import scale, table

    return scale * table.sum()


def imports_the_module_inside():
    import data.settings

    return data.settings.weigh()


@pytest.mark.parametrize(
    "body",
    each(
        attributes=lambda: settings.scale * settings.table.sum(),
        function=lambda: settings.weigh(),
        itself=settings.weigh,
    ),
)
@sequential
def test_the_globals_of_another_module(run, body):
    settings.table, seen = np.arange(3), []
    for settings.scale in range(1, 4):
        run.task(step)(settings.table)
        seen.append(run.task(body)())
    return seen


@pytest.mark.parametrize(
    "body",
    [imports_inside, imports_the_module_inside],
)
@sequential
def test_an_array_in_a_module_that_is_imported_inside(run, body):
    settings.table, settings.scale, seen = np.arange(3), 1, []
    for _ in range(3):
        run.task(step)(settings.table)
        seen.append(run.task(body)())
    return seen


@sequential
def test_a_global_dict_that_is_refilled(run):
    read, seen = run.task(lambda: OPTIONS["scale"]), []
    for OPTIONS["scale"] in range(3):
        seen.append(read())
    return seen


@sequential
def test_a_loop_variable_in_a_closure(run):
    x, call, seen = np.zeros(4), run.task(lambda function: function()), []

    @run.task
    def put(x: sl.InOut):
        x[i] = i

    for i in range(4):
        put(x)
        seen += [call(lambda: i * x.sum()), run.task(lambda: i)()]  # noqa: B023
    return seen, x


@sequential
def test_a_closure_over_swapped_buffers(run):
    u, new = np.arange(4), np.zeros(4, int)

    @run.task
    def advance(out: sl.Out):
        out[:] = np.roll(u, 1) + u

    for _ in range(5):
        advance(new)
        u, new = new, u
    return u, new


@sequential
def test_a_helper_that_is_chosen_in_a_loop(run):
    task, seen = run.task(lambda x: helper(x)), []
    for helper in (np.sin, lambda x: x + 1, abs):  # noqa: B007
        seen.append(task(-1.0))
    return seen


@sequential
def test_a_variable_that_is_set_after_the_first_call(run):
    task = run.task(lambda is_set: late if is_set else 0)
    first = task(False)
    late = 5
    return first, task(True)


@sequential
def test_defaults(run):
    x, options, seen = np.arange(3), {"k": 0}, []

    def helper(x=x, *, options=options):
        return x * options["k"]

    for options["k"] in range(3):
        run.task(step)(x)
        seen += [run.task(helper)(), run.task(lambda: helper())()]
    return seen


@sequential
def test_an_attribute_of_a_function(run):
    def helper():
        return helper.table.sum()

    helper.table, seen = np.arange(3), []
    for k in range(3):
        run.task(step)(helper.table, k)
        seen.append(run.task(lambda: helper())())
    return seen


@sequential
def test_a_class_that_holds_settings(run):
    class Settings:
        dt = 0

    read, seen = run.task(lambda: Settings.dt), []
    for Settings.dt in range(3):
        seen.append(read())
    return seen


class Tuned:
    rate = 0
    options: ClassVar = {}
    log: ClassVar = []
    calls = 0

    def from_module(self):
        return settings.scale

    @classmethod
    def from_class(cls):
        return cls.rate

    def count(self):
        type(self).calls += 1
        self.log.append(self.rate)


def tuned_helper():
    return tuned_helper.rate


def retuning(run, body):
    task, seen = run.task(body), []
    for k in range(3):
        Tuned.rate = Tuned.options["rate"] = settings.scale = tuned_helper.rate = k
        seen.append(task(Tuned()))
    return seen


@pytest.mark.parametrize(
    "body",
    each(
        attribute=lambda tuned: tuned.rate,
        item=lambda tuned: tuned.options["rate"],
        by_name=lambda tuned: getattr(tuned, "rate"),  # noqa: B009
        constructed=lambda _: Tuned().rate,
        class_method=lambda _: Tuned.from_class(),
        module=lambda tuned: tuned.from_module(),
        imported=lambda _: imports_inside(),
        function=lambda _: tuned_helper(),
    ),
)
@sequential(or_refuses="changed between the call and the task's end")
def test_an_attribute_that_no_copy_can_show_is_never_seen_late(run, body):
    return retuning(run, body)


@sequential
def test_a_class_attribute_beside_an_instance_is_as_at_the_call(run):
    return retuning(run, lambda tuned: Tuned.rate)


@sequential
def test_an_item_of_a_class_attribute_is_as_at_the_call(run):
    task, seen = run.task(lambda: Tuned.options["rate"]), []
    for Tuned.options["rate"] in range(3):
        seen.append(task())
    return seen


@sequential
def test_a_method_may_change_its_class_attributes(run):
    Tuned.calls, Tuned.log = 0, []
    for k in range(3):
        tuned = Tuned()
        tuned.rate = k
        run.task(lambda tuned: tuned.count())(tuned)
    run.wait()
    return Tuned.calls, Tuned.log


@sequential
def test_an_array_that_is_both_written_and_in_the_closure(run):
    x = np.arange(3)

    @run.task
    def update(y: sl.InOut):
        y += 1
        y += x.sum()

    update(x), update(x[1:])
    return x


@sequential
def test_a_closure_that_a_task_returns(run):
    x, make = np.arange(3), run.task(lambda k: lambda: k * x.sum())
    call, function = run.task(lambda function: function()), make(2)
    run.task(step)(x)
    seen = call(function)
    run.task(step)(x)
    return seen


def test_tasks_that_only_read_a_global_run_together(rt):
    barrier = threading.Barrier(2)
    meet = sl.task(lambda: (barrier.wait(20), weigh(), MODEL.method()))
    assert {future.result()[0] for future in [meet(), meet()]} == {0, 1}


@sequential
def test_a_global_of_a_method_may_overlap_a_written_argument(run):
    global TABLE, SCALE
    TABLE, SCALE = np.arange(3), 1
    run.task(lambda part: step(part, MODEL.method()), modes={"part": sl.InOut})(TABLE[1:])
    return TABLE


@sequential
def test_a_returned_closure_sees_the_programs_globals(run):
    global SCALE
    SCALE = 1
    function = run.value(run.task(lambda: lambda: SCALE)())
    SCALE = 5
    return function()


@sequential
def test_variables_of_enums_and_special_methods(run):
    class Rule(enum.Enum):
        SUM = 1

        def apply(self):
            return x.sum()

    class Report:
        def __str__(self):
            return str(y)

    x, y = np.arange(3), np.arange(2)
    run.task(step)(x), run.task(step)(y)
    return run.task(lambda rule: rule.apply())(Rule.SUM), run.task(str)(Report())


@sequential
def test_what_only_looks_like_a_change_is_as_at_the_call(run):
    options, operations = {"k": 0}, {"library": np, "k": 0}

    def fill(out, options=options):
        out[0] = options["k"]
        return out

    task, seen = run.task(lambda: (fill([0]), operations["library"].add(operations["k"], 1))), []
    for k in range(3):
        options["k"] = operations["k"] = k
        seen.append(task())
    return seen
