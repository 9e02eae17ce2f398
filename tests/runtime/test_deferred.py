"""What the extension offers a layer over several processes."""

import queue

import numpy as np
import pytest

import starloom as sl
from starloom import _core


@sl.task
def post(x: sl.Out, tickets):
    tickets.put((_core.defer(), x))


@sl.task
def total(x):
    return x.sum()


def test_a_deferred_task_frees_its_worker_and_keeps_its_data():
    x, tickets = np.zeros(3), queue.Queue()
    with sl.Runtime(1, 0, 0):
        posted, reader = post(x, tickets), total(x)
        assert total(np.ones(2)).result() == 2
        ticket, buffer = tickets.get()
        assert not posted.done()
        buffer[:] = 5
        ticket.finish(result="arrived")
        assert (posted.result(), reader.result()) == ("arrived", 15)


@pytest.mark.parametrize("within_body", [False, True])
def test_a_ticket_can_fail_its_task(rt, within_body):
    @sl.task
    def fail_at_once(x: sl.Out, _):
        _core.defer().finish(OSError("lost"))

    x, tickets = np.zeros(3), queue.Queue()
    (fail_at_once if within_body else post)(x, tickets)
    reader = total(x)
    if not within_body:
        tickets.get()[0].finish(OSError("lost"))
    with pytest.raises(OSError, match="lost"):
        rt.wait()
    assert isinstance(reader.exception(), sl.DependencyError)


def test_an_idle_worker_polls_while_a_task_is_deferred(rt):
    tickets = queue.Queue()
    rt._run.session.set_poll(lambda: tickets.empty() or tickets.get()[0].finish())
    x = np.zeros(3)
    for _ in range(500):
        post(x, tickets)
    rt.wait()
    assert rt.stats().tasks_by_device == {"cpu": 500}


def test_a_router_sees_calls_and_can_pass_them_on(rt):
    seen = []

    def router(call, args, kwargs):
        seen.append((_core.task_of(call), _core.options_of(call)[0]))
        return rt._run.session.submit_here(call, args, kwargs)

    rt._run.session.router = router
    assert total.options(priority=3)(x=np.ones(4)).result() == 4
    assert seen == [(total, 3)]
