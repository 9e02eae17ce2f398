"""A target is a module with `seeds(folder)`, `check(case)` and `MUTATE_AS_TEXT`."""

import io
import os
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from importlib import import_module
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

from targets.case import Case

NAMES = (
    "recording",
    "replay",
    "fxt",
    "paje",
    "kineto",
    "trace_bytes",
    "native",
    "starpu_model",
    "starpu_bus",
    "store_rows",
    "store_bytes",
    "machine",
    "validation",
)


def find(name: str) -> ModuleType:
    return import_module(f"{__name__}.{name}")


def seeds(target: ModuleType, folder: Path) -> list[bytes]:
    with _isolated(folder):
        return list(target.seeds(folder))


def check(target: ModuleType, data: bytes, folder: Path, quick: bool = False) -> bool:
    """Whether the input was accepted. Anything raised is a finding."""
    with _isolated(folder):
        return target.check(Case(data, folder, quick))


@contextmanager
def _isolated(folder: Path) -> Iterator[None]:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    with (
        patch.dict(os.environ, STARLOOM_HOME=str(folder / "home")),
        redirect_stdout(io.TextIOWrapper(io.BytesIO(), "utf-8")),
        redirect_stderr(io.StringIO()),
        warnings.catch_warnings(action="error"),
    ):
        yield
