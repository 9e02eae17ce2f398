import pytest
from device_tasks import require


@pytest.fixture(params=["toy", "opencl", "cuda"])
def kind(request):
    require(request.param)
    return request.param
