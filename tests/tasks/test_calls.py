import collections
import contextvars
import functools
import pickle
from typing import Annotated, Optional

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray
from support import Gate, add, call, fill, stays_pending, total

import starloom as sl

Pair = collections.namedtuple("Pair", "left right")
LARGEST = sl.reduction(np.maximum, 0)


def is_writable_with(annotation):
    def body(x):
        return x.flags.writeable

    body.__annotations__ = {"x": annotation}
    return sl.task(body)(np.zeros(1)).result()


@pytest.mark.parametrize(
    "annotation",
    [
        sl.InOut,
        sl.Out[NDArray],
        sl.Commute[NDArray[np.float64]] | None,
        Optional[sl.InOut],  # noqa: UP045
        None | sl.InOut,
        list[sl.InOut[NDArray]],
        Annotated[NDArray, LARGEST],
        Annotated[sl.Reduce[NDArray], LARGEST],
        "sl.InOut",
        "'sl.InOut'",
        "sl.InOut[OnlyForTypeCheckers[np.float64]] | None",
        "imported_elsewhere.Out[NDArray[Missing]]",
        "InOut",
        "Annotated[missing.Array, LARGEST]",
    ],
    ids=str,
)
def test_annotations_that_declare_a_write(annotation):
    assert is_writable_with(annotation)


@pytest.mark.parametrize("annotation", [sl.In, sl.In[NDArray], NDArray, "Missing", "not Python!"])
def test_annotations_that_do_not(annotation):
    assert not is_writable_with(annotation)


def test_a_text_annotation_sees_local_names():
    local_mode = sl.InOut

    @sl.task
    def body(x: "local_mode"):
        return x.flags.writeable

    assert body(np.zeros(1)).result()


@pytest.mark.parametrize(
    ("annotation", "message"), [(sl.In | sl.Out, "two access modes"), ("sl.Out[", "evaluated")]
)
def test_unclear_annotations_are_refused(annotation, message):
    with pytest.raises(TypeError, match=f"'x'.*{message}"):
        is_writable_with(annotation)


def test_modes_serve_functions_that_cannot_be_annotated(anywhere):
    x = np.zeros(3)
    sl.task(np.copyto, modes={0: sl.Out})(x, np.arange(3.0))
    sl.task(functools.partial(lambda k, y: y.__imul__(k), 2), modes={"y": sl.InOut})(x)
    anywhere()
    assert list(x) == [0, 2, 4]


def test_modes_follow_keywords_defaults_and_star_arguments(rt):
    default = np.zeros(1)

    @sl.task
    def body(a, /, b: sl.InOut = default, *rest: sl.Out, c=None, **more: sl.InOut):
        return [x.flags.writeable for x in (a, b, *rest, c, *more.values()) if x is not None]

    x, y = np.zeros(1), np.zeros(1)
    assert body(x, c=x, b=y, d=y).result() == [False, True, False, True]
    assert body(x, y, y, y).result() == [False, True, True, True]
    with Gate(default):
        assert stays_pending(body(x))


def test_methods_can_be_tasks(anywhere):
    class Counter:
        count = 0

        @sl.task
        def bump(self: sl.InOut, step):
            self.count = self.count * 2 + step

    counter = Counter()
    for step in (1, 2, 3):
        counter.bump(step)
    anywhere()
    assert counter.count == 11


def test_writing_an_in_array_raises_in_the_task(rt):
    @sl.task
    def careless(x):
        x[0] = 1

    x = np.zeros(2)
    for future in (careless(x), careless(x[:])):
        with pytest.raises(ValueError, match=r"(?s)read-only.*sl\.InOut"):
            future.result()
    assert x.flags.writeable
    assert not x.any()


def read_only():
    x = np.zeros(3)
    x.flags.writeable = False
    return x


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda: add(read_only(), 1), sl.AccessError, r"add\(\) argument 'x'.*read-only"),
        (lambda: add([read_only()], 1), sl.AccessError, "'x'.*read-only"),
        (lambda: fill(np.broadcast_to(0.0, 3), 1), sl.AccessError, "'x'.*overlaps itself"),
        (lambda: add(as_strided(np.zeros(5), (3, 3), (8, 8)), 1), sl.AccessError, "itself"),
        (lambda: add(np.zeros(3)[0], 1), sl.AccessError, "'x'.*scalar"),
        (lambda: add(np.zeros(1)), TypeError, r"add\(.*missing.*'value'"),
        (lambda: add(1, 2, 3), TypeError, r"add\(x, value\): too many"),
        (lambda: add(1, 2, colour=3), TypeError, "colour"),
        (lambda: add.options(prio=1), TypeError, "'prio'.*'priority', 'on', 'after' and 'threads'"),
        (lambda: add.options(threads=0), ValueError, "threads must be at least 1"),
        (lambda: sl.task(abs, threads=2.0), TypeError, "threads must be an integer"),
        (lambda: add.options(priority=0.5), TypeError, "priority must be an integer"),
        (lambda: add.options(after=[1]), TypeError, "after takes futures"),
        (lambda: add.options(on="gpu"), ValueError, "'gpu'.*'cpu', 'cuda', 'opencl'"),
        (lambda: sl.Runtime(scheduler="fifo"), ValueError, "'fifo'.*'eager', 'ws'"),
        (lambda: sl.Runtime(cpus=-1), ValueError, "cpus must be"),
        (lambda: sl.Runtime(cpus=1.5), TypeError, "cpus must be an integer"),
        (lambda: sl.task(lambda x: x, modes={"y": sl.In}), TypeError, "'y'.*'x'"),
        (lambda: sl.task(lambda x: x, modes={"x": "rw"}), TypeError, r"sl\.InOut.*'rw'"),
        (lambda: sl.task(lambda: (yield)), TypeError, "generator"),
        (lambda: sl.task("name"), TypeError, "takes a function"),
        (lambda: sl.task(lambda x: x, modes={0: sl.Reduce})(1.0), TypeError, "needs arrays"),
    ],
)
def test_misuse_raises_at_the_call(anywhere, misuse, error, message):
    with pytest.raises(error, match=message):
        misuse()


def test_interleaved_strides_that_do_not_overlap_may_be_written(anywhere):
    x = np.zeros(8)
    add(as_strided(x, (3, 2), (16, 24)), 1)
    anywhere()
    assert list(x) == [1, 0, 1, 1, 1, 1, 0, 1]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: [1, x],
        lambda x: Pair(1, x),
        lambda x: {0: "text", 1: x},
        lambda x: collections.defaultdict(list, {1: x}),
    ],
)
def test_arrays_in_containers_take_the_parameters_mode(rt, wrap):
    @sl.task
    def write(box: sl.InOut):
        box[0][1][...] += 1

    @sl.task
    def read(box):
        return type(box), box[1].flags.writeable, box[1].sum()

    x = np.zeros(2)
    with Gate(x, sl.In):
        assert stays_pending(write((wrap(x),)))
        seen = read(wrap(x))
    assert seen.result() == (type(wrap(x)), False, 2)


def test_a_list_of_arrays_may_be_reused_after_the_call(rt):
    x = np.ones(1)
    with Gate(x):
        batch = [x, read_only()]
        length = call(len, batch)
        batch.clear()
    assert length.result() == 2


def test_a_reader_sees_what_earlier_tasks_put_in_a_list(rt):
    @sl.task
    def append(items: sl.InOut, value):
        items.append(np.full(1, value))

    @sl.task
    def gather(items: sl.In):
        return np.concatenate(items)

    items = [np.zeros(1)]
    with Gate(items):
        append(items, 1)
        first = gather(items)
        append(items, 2)
    assert list(first.result()) == [0, 1]
    assert list(gather(items).result()) == [0, 1, 2]


@pytest.mark.parametrize("array", [np.zeros(1), read_only()])
def test_a_change_to_a_copied_container_is_not_lost_silently(anywhere, array):
    with pytest.raises(sl.AccessError, match="the change would be lost"):
        call(list.append, [array], 1).result()


def test_a_container_may_contain_itself(anywhere):
    loop = []
    loop += [loop, loop]
    assert call(lambda box: box[1] is box and len(box), loop).result() == 2
    assert call(lambda: loop).result() is loop


def test_a_returned_view_of_an_argument_is_copied(anywhere):
    x = np.zeros(4)
    head, nested = call(lambda x: x[:2], x), call(lambda x: {"k": (x[::-1],)}, x)
    fresh = np.ones(1)
    assert call(lambda x: fresh, x).result() is fresh
    add(x, 1)
    anywhere()
    assert not head.result().any()
    assert not nested.result()["k"][0].any()
    assert head.result().flags.writeable


def test_an_element_of_a_structured_array_is_ordered_as_the_view_that_it_is(rt):
    records = np.zeros(2, "i4,i4")
    with Gate(records):
        fill(records["f0"], 7)
        first = call(lambda record: int(record["f0"]), records[0])
        fill(records["f0"], 8)
    assert first.result() == 7


def test_a_task_sees_the_context_of_its_call(rt):
    variable = contextvars.ContextVar("variable", default="unset")
    with Gate(x := np.zeros(1)):
        with np.errstate(divide="raise"):
            division = call(np.divide, 1.0, x)
        variable.set("at the call")
        seen = call(lambda _: variable.get(), x)
        variable.set("later")
    assert isinstance(division.exception(), FloatingPointError)
    assert seen.result() == "at the call"
    call(variable.set, "in a task").result()
    assert call(variable.get).result() == variable.get() == "later"


def test_what_a_body_does_to_its_context_reaches_no_other_task():
    variable = contextvars.ContextVar("variable", default="unset")

    def set_and_look(value):
        before = variable.get()
        if value % 3 == 0:
            variable.set(value)
        return before

    with sl.Runtime(1, 0, 0):
        seen = [call(set_and_look, value) for value in range(30)]
        variable.set("by the program")
        seen += [call(set_and_look, value) for value in range(30)]
    assert [each.result() for each in seen] == ["unset"] * 30 + ["by the program"] * 30


def test_tasks_look_and_pickle_like_their_functions():
    assert (total.__name__, total.name) == ("total", "total")
    assert pickle.loads(pickle.dumps(total)) is total
    assert pickle.loads(pickle.dumps(sl.Reduce)) is sl.Reduce


def test_empty_data_is_written_read_and_acquired(rt):
    data = sl.empty((2, 3), np.int32)
    assert (data.shape, data.dtype, data.nbytes) == ((2, 3), np.int32, 24)
    for read in (total, lambda d: add(d, 1), lambda d: rt.acquire(d, sl.In).__enter__()):
        with pytest.raises(sl.AccessError, match="nothing has written"):
            read(data)
    rt.wait(data)
    fill(data, 2)
    add(data, 1)
    with rt.acquire(data, sl.InOut) as array:
        array[0, 0] = 100
    assert call(lambda box: box[0].sum(), [data]).result() == 115


def test_a_refused_call_does_not_count_as_a_write(anywhere):
    data = sl.empty(3)
    with pytest.raises(sl.AccessError, match="read-only"):
        fill([data, read_only()], 0)
    with pytest.raises(sl.AccessError, match="nothing has written"):
        total(data)


@pytest.mark.parametrize("arguments", [(-1,), (1.5,), ((2**40, 2**40),), (3, float, -1)])
def test_empty_refuses_bad_arguments(arguments):
    with pytest.raises((TypeError, ValueError), match=r"shape|owner"):
        sl.empty(*arguments)
