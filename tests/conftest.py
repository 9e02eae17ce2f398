import pytest

import starloom as sl


@pytest.fixture
def rt():
    with sl.Runtime(cpus=2) as runtime:
        yield runtime


@pytest.fixture(params=["inline", "runtime"])
def anywhere(request):
    """Runs the test without a runtime and with one. Gives a function that waits for all tasks."""
    if request.param == "inline":
        yield lambda: None
    else:
        with sl.Runtime(cpus=2) as runtime:
            yield runtime.wait
