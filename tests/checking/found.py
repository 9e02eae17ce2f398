import inspect

import pytest

import starloom as sl


def finding(task, *args, **kwargs):
    """Calls the task and returns the finding that it must fail with."""
    future, line = task(*args, **kwargs), inspect.currentframe().f_lineno
    with pytest.raises(sl.CheckError) as raised:
        future.result()
    error = raised.value
    assert error.site == f"{__file__}:{line}"
    assert str(error).startswith(f"{error.task}(), called at {error.site}, ")
    assert error.argument == "return" or f"`{error.argument}`" in str(error)
    return error


def verdict(task, *args, **kwargs):
    error = finding(task, *args, **kwargs)
    return error.kind, error.argument
