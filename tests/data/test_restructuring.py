"""Tasks that change what an object holds, while later tasks are waiting."""

from types import SimpleNamespace

import numpy as np
import pytest
from data.sequential import sequential, step

import starloom as sl


def box(k=0):
    return SimpleNamespace(x=np.arange(3) + k)


def bump(box: sl.InOut, k=1):
    step(box.x, k)


def look(box):
    return box.x.tolist()


def swap(a: sl.InOut, b: sl.InOut):
    a.x, b.x = b.x, a.x


def store(box: sl.InOut, x: sl.InOut):
    box.x = x


@sequential
def test_rebinding_to_a_new_array(run):
    @run.task
    def renew(box: sl.InOut):
        box.x = box.x + 1

    state, seen = box(), []
    old = state.x
    for k in range(3):
        renew(state), run.task(bump)(state, k), run.task(step)(old, k)
        seen.append(run.task(look)(state))
    return seen, old, vars(state)


@sequential
def test_swapping_buffers_between_objects(run):
    boxes, seen = [box(k) for k in range(3)], []
    arrays = [each.x for each in boxes]
    for k in range(6):
        run.task(swap)(boxes[k % 3], boxes[(k + 1) % 3])
        run.task(bump)(boxes[k % 3], k)
        run.task(step)(arrays[k % 2], k)
        seen += map(run.task(look), boxes)
    return seen, arrays


@pytest.mark.parametrize("mode", [sl.In, sl.InOut], ids=str)
@sequential
def test_storing_an_argument(run, mode):
    state, x = box(), np.arange(3) + 5
    run.task(store, modes={"x": mode})(state, x)
    seen = [(run.task(step)(x, k), run.task(look)(state)) for k in range(2)]
    run.wait()
    return seen, state.x is x, x.flags.writeable


@pytest.mark.parametrize("mode", [sl.In, sl.InOut], ids=str)
@sequential(or_refuses="box")
def test_writing_an_argument_that_was_stored(run, mode):
    state, x = box(), np.arange(3) + 5
    run.task(store, modes={"x": mode})(state, x)
    return [(run.task(np.copy)(x), run.task(bump)(state, k)) for k in range(2)], x


@sequential
def test_a_stored_view_of_a_read_argument_can_be_written_later(run):
    @run.task
    def keep(box: sl.InOut, x):
        box.x = x[1:]

    state, x = box(), np.arange(4)
    keep(state, x)
    run.wait()
    run.task(bump)(state)
    return x, vars(state)


@sequential
def test_storing_one_object_in_another(run):
    @run.task
    def link(outer: sl.InOut, inner):
        outer.inner = inner

    outer, inner = box(), box(1)
    link(outer, inner)
    seen = [(run.task(bump)(inner), run.task(lambda x: look(x.inner))(outer)) for _ in range(2)]
    run.wait()
    return seen, outer.inner is inner


@sequential
def test_a_list_of_arrays_that_tasks_grow_and_shrink(run):
    history, modes = [np.arange(2)], {"history": sl.InOut}
    grow = run.task(lambda history: history.append(history[-1] + 1), modes=modes)
    change = run.task(lambda history: step(history[-1]), modes=modes)
    pop = run.task(lambda history: history.pop(0).tolist(), modes=modes)
    return [
        (grow(history), change(history), run.task(sum)(history), k % 2 and pop(history))
        for k in range(5)
    ], history


@sequential
def test_returning_a_written_object(run):
    @run.task
    def advanced(box: sl.InOut):
        bump(box)
        return box

    state = box()
    same = advanced(advanced(state))
    seen = run.task(look)(state), run.task(bump)(state, 5), run.task(look)(same)
    return seen, run.value(same) is state


@sequential
def test_returning_a_read_object_with_a_new_member(run):
    state = box()
    wrapped = run.task(lambda box: SimpleNamespace(inner=box, x=box.x + 1))(state)
    run.task(bump)(wrapped)
    return run.task(look)(wrapped), look(run.value(wrapped).inner)


@sequential
def test_returning_a_new_array_that_is_stored_too(run):
    @run.task
    def renew(box: sl.InOut):
        box.x = box.x + 1
        return box.x

    state = box()
    x = renew(state)
    return run.task(step)(x), run.task(look)(state), run.task(bump)(state), run.task(np.copy)(x)


@sequential
def test_storing_one_new_array_in_two_objects(run):
    @run.task
    def share(a: sl.InOut, b: sl.InOut):
        a.x = b.x = np.arange(3)

    a, b = box(), box()
    share(a, b)
    return [(run.task(bump)(each, 3), run.task(look)(a), run.task(look)(b)) for each in (a, b, a)]


@sequential
def test_a_global_that_tasks_rebind(run):
    global STATE
    STATE = first = np.arange(3)

    @run.task
    def advance():
        global STATE
        STATE = STATE * 2

    total = run.task(lambda: STATE.sum())
    seen = [(run.task(step)(first), advance(), total()) for _ in range(3)]
    run.wait()
    return seen, STATE


@sequential
def test_storing_a_generator(run):
    @run.task
    def seed(box: sl.InOut):
        box.rng = np.random.default_rng(1)

    state = box()
    seed(state)
    return [run.task(lambda box: box.rng.random())(state) for _ in range(3)]


@sequential
def test_a_finished_swap_while_other_tasks_wait(run):
    a, b, x = box(), box(1), np.arange(3)
    run.task(swap)(a, b), run.task(store)(a, x)
    run.wait()
    return run.task(step)(x), run.task(look)(a), run.task(bump)(a), run.task(np.copy)(x)


@sequential(may_block=True)
def test_a_waiting_reader_of_a_stored_array_is_not_overtaken(run):
    state, x = box(), np.arange(3) + 5
    stored, seen = run.task(store)(state, x), run.task(look)(state)
    run.run_until(stored)
    run.task(lambda box, x: step(x), modes={"x": sl.InOut})(state, x)
    return seen


@sequential(or_refuses="box")
def test_writing_a_stored_view_of_an_array_that_others_read(run):
    state, x = box(), np.arange(3)
    run.task(store, modes={"x": sl.In})(state, x[1:])
    return run.task(np.copy)(x), run.task(bump)(state), run.task(np.copy)(x), x


@sequential
def test_a_writer_of_a_stored_array_follows_its_earlier_readers(run):
    state, x = box(), np.arange(3)
    seen = run.task(np.copy)(x)
    run.task(store, modes={"x": sl.In})(state, x)
    return seen, run.task(bump)(state), x


@pytest.mark.parametrize("returns", [True, False], ids=["returned", "stored"])
@sequential(may_block=True)
def test_a_futures_value_that_is_handed_on_keeps_its_waiting_readers(run, returns):
    @run.task
    def hand_on(made: sl.InOut, other: sl.InOut):
        other.x = other.x if returns else made.x
        return made if returns else None

    made, other = run.task(box)(), box()
    same, seen = hand_on(made, other), run.task(look)(made)
    run.run_until(same)
    run.task(bump)(same if returns else other)
    return seen


@sequential(may_block=True)
def test_an_array_that_is_stored_while_a_call_is_being_opened(run):
    class Slow:
        pass

    state, x = box(), np.arange(3) + 5
    unfinished = [run.task(store)(state, x)]
    sl.register_type(Slow, lambda _: [run.run_until(unfinished.pop()) for _ in unfinished][:0])
    seen = run.task(lambda box, slow: look(box))(state, Slow())
    run.task(step)(x)
    return seen


@pytest.mark.parametrize("mode", [sl.Commute, sl.Reduce], ids=str)
@sequential
def test_updates_that_come_to_read_their_target(run, mode):
    def add(box, total, k):
        total += k * box.x[0] + k + 1

    state, x = box(), np.arange(3) + 5
    run.task(store)(state, x)
    for k in range(3):
        run.task(add, modes={"total": mode})(state, x, k)
    return x


@sequential(may_block=True)
def test_a_stored_array_is_known_through_a_buffer(run):
    state, x = box(), np.arange(3) + 5
    stored, _ = run.task(store)(state, x), run.task(bump)(state)
    run.run_until(stored)
    return run.task(bytes)(memoryview(x))


@sequential(may_block=True)
def test_updates_stop_commuting_if_one_reads_a_stored_array(run):
    def add(box: sl.Commute, seen):
        box.x += 1
        return seen.tolist()

    state, x = box(), np.arange(3) + 5
    stored, _ = run.task(store)(state, x), run.task(add)(state, np.zeros(1))
    run.run_until(stored)
    return run.task(add)(state, x)
