"""Matrix products on a device. Their elements are small whole numbers, so every order is exact."""

from unittest import mock

import numpy
import pytest
from arrays.on_devices import choosing, launches, moved, queue_class
from arrays.random_programs import description, tiny_tiles

import starloom as sl
import starloom.numpy as np
from starloom._core import arrays as native
from starloom.arrays import offload

# With the shapes of a and b. The first ones need no kernel but the product.
PLAIN = {
    "a @ b": [(70, 130), (130, 67)],
    "a.T @ b": [(33, 65), (33, 20)],
    "a[3:, 1:-2] @ b[:, 2:].T": [(40, 33), (21, 32)],
    "a[::2].T @ b.T": [(60, 17), (19, 30)],
    "a[:, :1] @ b[:1]": [(30, 5), (5, 30)],
    "a[:1] @ b": [(3, 50), (50, 30)],
    "np.matmul(a, b)": [(2, 3, 9, 70), (2, 3, 70, 11)],
    "a @ b.swapaxes(1, 2)": [(5, 9, 8), (5, 11, 8)],
    "np.dot(a, b)": [(4, 9, 8), (8, 11)],
    "a[0] @ b": [(2, 9, 8), (3, 8, 11)],
    "a[0, 0] @ b": [(2, 9, 8), (3, 8, 11)],
}
WITH_OTHER_KERNELS = {
    "a[::-1] @ b[:, ::2]": [(20, 30), (30, 40)],
    "a.transpose(0, 2, 1, 3) @ b": [(2, 5, 3, 8), (3, 8, 6)],
    "a[::-1] @ b": [(3, 7, 8), (3, 8, 6)],
    "a.astype('f') @ b": [(20, 30), (30, 40)],
    "a.astype('f') @ b.astype('f')": [(70, 30), (30, 40)],
    "a @ b[0]": [(40, 30), (2, 30)],
    "b[0] @ a": [(40, 30), (2, 40)],
}
CASES = PLAIN | WITH_OTHER_KERNELS


def whole_numbers(*shapes):
    return [numpy.random.default_rng(0).integers(-4, 5, each).astype(float) for each in shapes]


def to_device(plain):
    x = np.array(plain - 1)
    x += 1
    sl.wait()
    return x


@pytest.mark.parametrize("text", PLAIN)
def test_a_product_stays_on_the_device(failures, text):
    check(text)


@pytest.mark.thorough
@pytest.mark.usefixtures("_many_kernels")
@pytest.mark.parametrize("text", WITH_OTHER_KERNELS)
def test_so_does_one_that_needs_a_copy_or_a_sum(failures, text):
    check(text)


def check(text):
    a, b = whole_numbers(*CASES[text])
    with tiny_tiles(block=64):
        ours = {"np": np, "a": to_device(a.ravel()).reshape(a.shape)}
        ours["b"] = to_device(b.ravel()).reshape(b.shape)
        eval(text, ours)  # each loop is checked at its first use, on the host
        before = moved()
        got = eval(text, ours)
        assert moved() == before
        assert native.is_pending(got)
        assert got.flags.owndata
        assert description(got) == description(eval(text, {"np": numpy, "a": a, "b": b}))


@pytest.mark.thorough
@pytest.mark.usefixtures("_many_kernels")
def test_a_network_trains_without_a_transfer(failures):
    def train(np, x, y, first, second, step):
        hidden = np.maximum(x @ first, 0)
        error = hidden @ second - y
        first -= step * (x.T @ ((error @ second.T) * (hidden > 0)))
        second -= step * (hidden.T @ error)

    plain = whole_numbers((256, 192), (256, 160), (192, 224), (224, 160))
    ours = [to_device(each) for each in plain]
    before = moved()
    for _ in range(3):
        train(numpy, *plain, 1e-9)
        train(np, *ours, 1e-9)
    assert moved() == before
    for got, expected in zip(ours, plain, strict=True):
        numpy.testing.assert_allclose(got, expected, atol=1e-11)


@pytest.mark.thorough
@pytest.mark.usefixtures("_many_kernels")
def test_products_alone_can_move_the_work_there(kind):
    (plain,) = whole_numbers((300, 300))
    with choosing(kind):
        a = to_device(plain)
        offload.background.join()
        with mock.patch.object(queue_class(kind), "seconds_between", return_value=1e-6):
            for _ in range(10_000):
                product = a @ a
                offload.background.join()
                if launches():
                    break
            assert moved() == (a.nbytes, 0)
            assert numpy.array_equal(product, plain @ plain)


def test_the_host_takes_what_the_device_does_not(failures):
    (plain,) = whole_numbers((200, 200))
    a, expected = to_device(plain.ravel()).reshape(plain.shape), plain @ plain
    assert numpy.array_equal(a @ plain, expected)
    with np.errstate(over="raise"):
        assert numpy.array_equal(a @ a, expected)
    with pytest.raises(ValueError, match="mismatch in its core dimension"):
        a @ a[1:]
    assert launches() == 1


def test_the_cpus_take_over_a_product_that_fails_to_start(kind, failures):
    (plain,) = whole_numbers((200, 200))
    a = to_device(plain.ravel()).reshape(plain.shape)
    with mock.patch.object(queue_class(kind), "launch", side_effect=RuntimeError("no luck")):
        assert numpy.array_equal(a @ a, plain @ plain)
    assert "no luck" in failures.pop()
