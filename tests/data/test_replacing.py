"""Copies of a value with other arrays in it, as extra runs and calibration make them."""

import types

import numpy as np

import starloom as sl
from starloom import _core


def test_the_copy_has_the_same_shape_and_the_original_stays():
    x, mark = np.ones(2), sl.opaque([np.ones(1)])
    box = types.SimpleNamespace(pair=(x, [x, 3]), masked=np.ma.array([1.0, 2], mask=[0, 1]))
    box.itself, box.mark, box.function = box, mark, lambda: np.sum(x)
    made = _core.replace_arrays(box, lambda each: each if each is mark else each + each)
    assert made.itself is made is not box
    assert made.pair[0] is made.pair[1][0]
    assert (list(made.pair[0]), made.pair[1][1], made.masked.tolist()) == ([2, 2], 3, [2, None])
    assert made.mark is mark
    assert made.function is box.function
    assert box.pair[1][0] is x
    assert (list(x), box.masked.tolist()) == ([1, 1], [1, None])
