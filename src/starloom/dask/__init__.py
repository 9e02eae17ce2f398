"""A Dask scheduler: `dask.compute(x, scheduler=starloom.dask.get)`."""

from starloom.dask.compatibility import suitable_dask

with suitable_dask():
    from starloom.dask.scheduler import get

__all__ = ["get"]
