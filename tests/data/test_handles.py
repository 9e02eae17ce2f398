"""Handles, `sl.opaque` and `sl.register_type`."""

import io
import logging
import multiprocessing
import queue
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from data import settings
from data.sequential import are_ordered, backwards, each, interleave, sequential
from support import run_python

import starloom as sl


class Inbox(queue.Queue):
    pass


HANDLES = each(
    lock=threading.Lock,
    reentrant_lock=threading.RLock,
    event=threading.Event,
    condition=threading.Condition,
    semaphore=threading.Semaphore,
    local=threading.local,
    queue=queue.Queue,
    simple_queue=queue.SimpleQueue,
    own_queue=Inbox,
    process_lock=multiprocessing.get_context("fork").Lock,
    pool=ThreadPoolExecutor,
    text=io.StringIO,
    file=lambda: sys.__stderr__,
    logger=logging.getLogger,
    module=lambda: np,
    own_module=lambda: sys.modules[__name__],
    own_class=lambda: Inbox,
)


@pytest.mark.parametrize("make", HANDLES)
def test_a_handle_passes_by_reference_and_unordered(make):
    handle = make()
    with backwards():
        found = sl.task(lambda x, inner: (id(x), id(inner["x"]), id(handle)))(handle, {"x": handle})
    assert found.result() == (id(handle),) * 3
    assert not are_ordered(handle, handle, sl.In, sl.In)


def test_a_lock_in_written_objects_does_not_order_them():
    lock = threading.Lock()
    assert not are_ordered(Box([np.zeros(1), lock]), Box([np.zeros(1), lock]))


def test_bodies_talk_through_a_queue(rt):
    inbox = Inbox()
    received = sl.task(lambda: inbox.get(timeout=20))()
    sl.task(lambda box: box.content.put(5))(Box(inbox))
    assert received.result() == 5


class Box:
    def __init__(self, content):
        self.content = content


@pytest.mark.parametrize("make", [list, lambda: np.zeros(2), np.random.default_rng, lambda: Box(1)])
def test_an_opaque_value_is_itself_and_unordered(make):
    value = make()
    mark = sl.opaque(value)
    with backwards():
        found = sl.task(lambda x, box: (id(x), id(box.content[0]), id(mark)))(mark, Box([mark]))
    assert found.result() == (id(value),) * 3
    assert not are_ordered(mark, value)
    assert not are_ordered(value, mark)


def test_an_opaque_value_may_be_changed_and_returned(anywhere):
    x, log = np.zeros(2), []
    sl.task(lambda x, log: (x.fill(1), log.append(2)))(sl.opaque(x), sl.opaque(log)).result()
    assert (x.tolist(), log) == ([1, 1], [2])
    assert sl.task(lambda x: x)(sl.opaque(x)).result() is x


def test_an_opaque_future_stays_a_future(anywhere):
    future = sl.task(lambda: 1)()
    assert sl.task(lambda x: type(x))(sl.opaque(future)).result() is (sl.Future)


@pytest.mark.parametrize("rebuilds", [False, True])
@pytest.mark.parametrize("by_name", [False, True])
@sequential
def test_a_registered_type_is_ordered_by_its_parts(run, rebuilds, by_name):
    class Mailbox(queue.Queue):
        """As a queue, it would be a handle."""

        def __init__(self, x):
            self.x = x

    class Derived(Mailbox):
        pass

    Mailbox.__qualname__ = name = f"Mailbox{rebuilds}{by_name}{type(run).__name__}"
    x = np.arange(3)
    run.task(lambda box: None)(Derived(x))  # it is known as a handle by now
    sl.register_type(
        f"{__name__}.{name}" if by_name else Mailbox,
        lambda box: [box.x],
        (lambda box, parts: type(box)(*parts)) if rebuilds else None,
    )
    return interleave(run, x, [Derived(x)], lambda boxes: boxes[0].x)


def test_what_a_registered_type_leaves_out_is_unordered():
    class Tile(Box):
        pass

    sl.register_type(Tile, lambda tile: [tile.content])
    x = np.zeros(4)
    first, second = Tile(x[:2]), Tile(x[2:])
    first.grid = second.grid = x
    assert not are_ordered(first, second)


def test_a_future_in_a_registered_type_needs_a_rebuild_function(rt):
    class Sealed(Box):
        pass

    one, content = sl.task(lambda: 1), sl.task(lambda box: box.content)
    sl.register_type(Sealed, lambda box: [box.content])
    with pytest.raises(TypeError, match=r"argument 'box'.*register_type"):
        content(Sealed(one()))
    sl.register_type(Sealed, lambda box: [box.content], lambda box, parts: Sealed(*parts))
    assert content(Sealed(one())).result() == 1


def test_an_error_in_parts_is_raised_at_the_call(rt):
    class Broken:
        pass

    sl.register_type(Broken, lambda broken: broken.missing)
    with pytest.raises(AttributeError, match="missing"):
        sl.task(id)(Broken())
    assert sl.task(abs)(-1).result() == 1


@pytest.mark.parametrize(
    ("arguments", "error"),
    [((1, list), TypeError), ((Box, None), TypeError), ((dict, list), ValueError)],
)
def test_a_bad_registration_is_refused(arguments, error):
    with pytest.raises(error, match=r"register_type|built in"):
        sl.register_type(*arguments)


def test_opening_objects_imports_no_library():
    run_python("""
        import collections, functools, types
        value = types.SimpleNamespace(a=collections.deque([np.zeros(1)]), b=bytearray(1))
        with sl.Runtime(1, 0, 0):
            call(functools.partial(id, value)).result()
        assert not {"scipy", "pandas", "torch", "numba"} & set(sys.modules)
    """)


@sequential
def test_a_module_or_class_as_an_argument_is_usable(run):
    return run.task(lambda module, kind: (module.weigh(), kind(1).content))(settings, Box)
