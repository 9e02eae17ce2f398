import warnings

import pytest
from arrays.random_programs import tiny_tiles


@pytest.fixture
def tiny():
    """Warnings that are errors would make each operation run at its own line."""
    with tiny_tiles(), warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        yield


@pytest.fixture
def quiet():
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        yield
