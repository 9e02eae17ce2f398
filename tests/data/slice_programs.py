"""Random programs on slices of `sl.empty` data, which NumPy runs too, on arrays of zeros."""

import random

import numpy as np
from device_tasks import EVERYWHERE, blend, kernel, overwrite, update

import starloom as sl


def bump(x, k):
    if not hasattr(x, "queue"):
        x += np.uint64(k)
    elif x.size:
        kernel(x.queue, "bump")(x.queue, (x.size,), None, x.data, np.uint64(k))


commute, reduce = (
    sl.task(bump, on=EVERYWHERE, modes={0: mode}) for mode in (sl.Commute, sl.Reduce)
)


def _in_turn(anchor: sl.InOut, parts: sl.InOut, source):
    """Its result depends on which of its arguments share memory."""
    for part in parts["all"]:
        part *= np.uint64(3)
        part += source.sum()
    anchor += source.sum()


in_turn = sl.task(_in_turn)


@sl.task
def add_on(anchor: sl.InOut, target: sl.Reduce):
    target += anchor.sum()


def random_index(rng, shape):
    items = []
    for size in shape:
        bound = [None, None, None, *range(-size - 1, size + 2)]
        if size and rng.random() < 0.2:
            items.append(rng.randrange(-size, size))
        else:
            step = rng.choice([None, None, None, 2, 3, -1, -2])
            items.append(slice(rng.choice(bound), rng.choice(bound), step))
    start = rng.randint(0, len(items))
    items[start : rng.randint(start, len(items))] = [...]
    if rng.random() < 0.2:
        items.insert(rng.randint(0, len(items)), None)
    return tuple(items)


def random_slice(rng, data, array):
    for _ in range(rng.randrange(3)):
        index = random_index(rng, array.shape)
        if array[index].size or rng.random() < 0.1:
            data, array = data[index], array[index]
        if rng.random() < 0.2:
            data, array = data.T, array.T
    return data, array


def run_random_program(rt, seed, kinds=("cpu",), steps=120):
    rng = random.Random(seed)
    shapes = [(9,), (4, 6), (3, 4, 2), (50, 70)]
    owners = [rng.choice([None, *range(rt.ranks), *range(rt.ranks)]) for _ in shapes]
    wholes = [
        (sl.empty(shape, np.uint64, owner), np.zeros(shape, np.uint64))
        for shape, owner in zip(shapes, owners, strict=True)
    ]
    anchors = [(sl.empty(1, np.uint64, rank), np.zeros(1, np.uint64)) for rank in range(rt.ranks)]
    seed_values = np.arange(5, dtype=np.uint64)

    def placed(task):
        return task.options(on=rng.choice(kinds))

    def check(found, expected):
        assert found.shape == expected.shape
        assert np.array_equal(found, expected), f"seed {seed}"

    for whole in wholes + anchors:
        data, array = random_slice(rng, *whole)
        placed(overwrite)(seed_values, data, 0, 1)
        blend(seed_values, array, 0, 1)
    # Some slices come again, so that cached copies of them are used and outdated.
    again = [[random_slice(rng, *whole) for _ in range(3)] for whole in wholes]

    def pick(which):
        return rng.choice(again[which]) if rng.random() < 0.7 else random_slice(rng, *wholes[which])

    for k in range(steps):
        first, second = rng.sample(range(len(wholes)), 2)
        (data, array), (source, source_array) = pick(first), pick(second)
        anchor, anchor_array = rng.choice(anchors)
        match rng.randrange(9):
            case 0 | 1 | 2:
                keep = rng.choice([0, 3])
                placed(update if keep else overwrite)(source, data, keep, k)
                blend(source_array, array, keep, k)
            case 3:
                placed(rng.choice([commute, reduce]))(data, k)
                bump(array, k)
            case 4:
                add_on(anchor, data)
                array += anchor_array.sum()
            case 5 | 6:
                parts = [pick(first) for _ in range(rng.randint(0, 2))]
                source, source_array = pick(rng.choice([first, second]))
                in_turn(anchor, {"all": tuple(part for part, _ in parts)}, source)
                _in_turn(anchor_array, {"all": [part for _, part in parts]}, source_array)
            case 7:
                mode = rng.choice([sl.In, sl.InOut])
                with rt.acquire(data, mode) as held:
                    check(held, array)
                    if mode is sl.InOut:
                        held += np.uint64(k)
                        array += np.uint64(k)
            case 8 if rng.random() < 0.5:
                rt.wait(data)
            case 8:
                if (found := rt.gather(data, 0)) is not None:
                    check(found, array)
    for data, array in wholes + anchors:
        with rt.acquire(data, sl.In) as held:
            check(held, array)
