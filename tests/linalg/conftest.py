import pytest

from starloom._core import use_strips


@pytest.fixture(params=["BLAS", "strips"])
def either_kernels(request):
    wanted = request.param == "strips"
    before = use_strips(wanted)
    if use_strips(wanted) != wanted:
        pytest.skip("this CPU has no AVX-512")
    yield
    use_strips(before)
