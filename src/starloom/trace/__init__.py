"""Traces of runs, ours and other tools', as Arrow tables.

Names load on first use, so that a run that only records does not import PyArrow.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from starloom.trace.analysis.findings import Finding
    from starloom.trace.errors import TraceError, TraceWarning
    from starloom.trace.explanation import Explanation, explain
    from starloom.trace.graph import task_graph
    from starloom.trace.loading import load, register_reader
    from starloom.trace.merging import merge
    from starloom.trace.model import Metadata, Note, Trace
    from starloom.trace.source import Reader, Source
    from starloom.trace.summarising import summary
    from starloom.trace.traffic import bandwidth, communication_matrix
    from starloom.trace.writing import register_writer, write

_MODULES = {
    "analysis.findings": ["Finding"],
    "errors": ["TraceError", "TraceWarning"],
    "explanation": ["Explanation", "explain"],
    "graph": ["task_graph"],
    "loading": ["load", "register_reader"],
    "merging": ["merge"],
    "model": ["Metadata", "Note", "Trace"],
    "source": ["Reader", "Source"],
    "summarising": ["summary"],
    "traffic": ["bandwidth", "communication_matrix"],
    "writing": ["register_writer", "write"],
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
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
