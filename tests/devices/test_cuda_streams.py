"""Whatever streams a body uses, its work is in order with the tasks before and after it."""

import numpy as np
import pytest
from device_tasks import bump, counting, identity, require, runtime_with

import starloom as sl


@pytest.fixture
def cupy():
    require("cuda")
    import cupy

    return cupy


def test_bodies_stay_on_their_stream_after_one_returns_an_array(cupy):
    @sl.task(on="cuda")
    def stream():
        with cupy.cuda.Stream():
            pass
        return cupy.cuda.get_current_stream().ptr

    x = counting(4)
    with runtime_with("cuda", cpus=0):
        before = stream().result()
        bump(x)
        middle = identity(x)
        bump(x)
        assert stream().result() == before != 0
    assert (list(middle.result()), list(x)) == ([1, 2, 3, 4], [2, 3, 4, 5])


def in_a_block(cupy, x, kept):
    with cupy.cuda.Stream(non_blocking=True):
        x *= 3
    x += 1


def in_nested_blocks(cupy, x, kept):
    with kept:
        with cupy.cuda.Stream():
            x *= 3
        x += 1


def left_in_use(cupy, x, kept):
    x *= 3
    kept.use()
    x += 1


def on_the_null_stream(cupy, x, kept):
    cupy.cuda.Stream.null.use()
    x *= 3
    x += 1


def on_another_librarys_stream(cupy, x, kept):
    x *= 3
    with cupy.cuda.Stream.from_external(kept):
        x += 1


STEP = 'extern "C" __global__ void step(size_t* x) { x[threadIdx.x] = x[threadIdx.x] * 3 + 1; }'


def given_to_a_kernel(cupy, x, kept):
    cupy.RawKernel(STEP, "step")((1,), x.shape, (x,), stream=kept)


def while_another_stream_dies(cupy, x, kept):
    x *= 3
    cupy.cuda.Stream()
    x += 1


def through_a_library_that_knows_only_the_null_stream(cupy, x, kept):
    cupy.RawKernel(STEP, "step")((1,), x.shape, (x,), stream=cupy.cuda.Stream.null)


WAYS = [
    in_a_block,
    in_nested_blocks,
    left_in_use,
    on_the_null_stream,
    on_another_librarys_stream,
    given_to_a_kernel,
    while_another_stream_dies,
    through_a_library_that_knows_only_the_null_stream,
]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("every", [1, 97])  # the second, in the middle of a run of short tasks
def test_a_body_may_switch_streams(cupy, way, every):
    kept = cupy.cuda.Stream(non_blocking=True)

    @sl.task(on="cuda")
    def step(x: sl.InOut, switches, returns=False):
        if switches:
            way(cupy, x, kept)
        else:
            x += 5
        return x if returns else None

    x, expected = counting(4), counting(4)
    with runtime_with("cuda", cpus=0) as rt:
        for _ in range(3):
            for k in range(1, 3 * every + 1):
                step(x, k % every == 0)
                expected = expected * 3 + 1 if k % every == 0 else expected + 5
            rt.wait(x)
            assert np.array_equal(x, expected)
        assert np.array_equal(step(x, True, returns=True).result(), expected * 3 + 1)


def test_a_body_that_fails_on_another_stream_does_not_disturb_the_next(cupy):
    @sl.task(on="cuda")
    def fail(x: sl.InOut):
        cupy.cuda.Stream(non_blocking=True).use()
        x += 1
        raise ValueError("planted")

    x, y = counting(4), counting(4)
    with runtime_with("cuda", cpus=0) as rt:
        fail(x), bump(y)
        with pytest.raises(ValueError, match="planted"):
            rt.wait()
    assert list(x) == list(y) == [1, 2, 3, 4]


def test_a_body_that_leaves_another_gpu_current_does_not_disturb_the_next(cupy):
    if require("cuda") < 2:
        pytest.skip("needs two GPUs")

    @sl.task(on="cuda")
    def step(x: sl.InOut):
        x += 1
        cupy.cuda.Device(1).use()

    x = counting(4)
    with runtime_with("cuda", cpus=0):
        for _ in range(300):
            step(x)
    assert np.array_equal(x, counting(4) + 300)


def test_the_programs_own_stream_stays_current_and_is_followed(cupy):
    own = cupy.cuda.Stream(non_blocking=True).use()
    try:
        x = cupy.asarray(counting(4))
        with runtime_with("cuda") as rt:
            x *= 2
            bump.options(on="cuda")(x)
            with rt.acquire(x):
                x *= 2
            bump.options(on="cpu")(x)
            assert list(rt.gather(x).get()) == [3, 7, 11, 15]
        assert cupy.cuda.get_current_stream() is own
    finally:
        cupy.cuda.Stream.null.use()
