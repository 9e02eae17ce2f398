"""Refuses a Dask that lacks the private parts that this scheduler is built on."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

OLDEST = (2025, 4)
NEWEST_TESTED = (2026, 11)


@contextmanager
def suitable_dask() -> Iterator[None]:
    """Import the scheduler in this block."""
    if find_spec("dask") is None:
        message = 'starloom.dask needs Dask: pip install "starloom[dask]"'
        raise ModuleNotFoundError(message, name="dask")
    import dask

    oldest, newest = (f"{year}.{month}" for year, month in (OLDEST, NEWEST_TESTED))
    version = getattr(dask, "__version__", "of an unknown version")
    # A checkout without tags has no usable version, and is given a try.
    release = re.match(r"([1-9]\d*)\.(\d+)", version)
    if release and (int(release[1]), int(release[2])) < OLDEST:
        raise ImportError(
            f"starloom.dask needs Dask {oldest} or later, and this is Dask {version}: "
            f'pip install "dask>={oldest}"',
            name="dask",
        )
    try:
        yield
    except ImportError as error:
        if (error.name or "").partition(".")[0] != "dask":
            raise
        raise ImportError(
            f"starloom.dask does not work with Dask {version}: {error}. It is tested with Dask "
            f"{oldest} and {newest}, so install one from that range, or upgrade Starloom.",
            name="dask",
        ) from error
