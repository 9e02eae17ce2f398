"""Says what to install when a library of the `report` extra is missing."""

from collections.abc import Iterator
from contextlib import contextmanager

_REPORT_LIBRARIES = {
    "pyarrow": "PyArrow",
    "jinja2": "Jinja2",
    "markupsafe": "Jinja2",
    "matplotlib": "Matplotlib",
}


class MissingExtraError(ModuleNotFoundError):
    """Its message ends with the command that installs the library."""


@contextmanager
def naming_the_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        library = _REPORT_LIBRARIES.get((error.name or "").partition(".")[0])
        if library is None:
            raise
        raise MissingExtraError(
            f"this needs {library}, which is not installed. "
            "Install Starloom with its report extra: pip install 'starloom[report]'",
            name=error.name,
        ) from None
