"""Traces of runs, ours and other tools', as Arrow tables.

Names load on first use, so that a run that only records does not import PyArrow.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from starloom.trace.analysis import Explanation, Finding, explain
    from starloom.trace.errors import TraceError, TraceWarning
    from starloom.trace.graph import task_graph
    from starloom.trace.loading import load
    from starloom.trace.merging import merge
    from starloom.trace.model import Metadata, Note, Trace
    from starloom.trace.readers import Reader, register_reader
    from starloom.trace.source import Source
    from starloom.trace.summarising import summary
    from starloom.trace.traffic import bandwidth, communication_matrix
    from starloom.trace.writers import register_writer, write

_HOMES = {
    "Explanation": "analysis",
    "Finding": "analysis",
    "Metadata": "model",
    "Note": "model",
    "Reader": "readers",
    "Source": "source",
    "Trace": "model",
    "TraceError": "errors",
    "TraceWarning": "errors",
    "bandwidth": "traffic",
    "communication_matrix": "traffic",
    "explain": "analysis",
    "load": "loading",
    "merge": "merging",
    "register_reader": "readers",
    "register_writer": "writers",
    "summary": "summarising",
    "task_graph": "graph",
    "write": "writers",
}

__all__ = [
    "Explanation",
    "Finding",
    "Metadata",
    "Note",
    "Reader",
    "Source",
    "Trace",
    "TraceError",
    "TraceWarning",
    "bandwidth",
    "communication_matrix",
    "explain",
    "load",
    "merge",
    "register_reader",
    "register_writer",
    "summary",
    "task_graph",
    "write",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
