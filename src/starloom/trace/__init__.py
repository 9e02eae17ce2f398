"""Traces of runs, ours and other tools', as Arrow tables.

Names load on first use, so that a run that only records does not import PyArrow.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from starloom.extras import naming_the_extra

_MODULES = {
    "analysis.findings": ["Finding"],
    "comparison.comparing": ["Comparison", "compare"],
    "comparison.figures": ["Change"],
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

if TYPE_CHECKING:
    from starloom.trace.analysis.findings import Finding as Finding
    from starloom.trace.comparison.comparing import Comparison as Comparison
    from starloom.trace.comparison.comparing import compare as compare
    from starloom.trace.comparison.figures import Change as Change
    from starloom.trace.errors import TraceError as TraceError
    from starloom.trace.errors import TraceWarning as TraceWarning
    from starloom.trace.explanation import Explanation as Explanation
    from starloom.trace.explanation import explain as explain
    from starloom.trace.graph import task_graph as task_graph
    from starloom.trace.loading import load as load
    from starloom.trace.loading import register_reader as register_reader
    from starloom.trace.merging import merge as merge
    from starloom.trace.model import Metadata as Metadata
    from starloom.trace.model import Note as Note
    from starloom.trace.model import Trace as Trace
    from starloom.trace.source import Reader as Reader
    from starloom.trace.source import Source as Source
    from starloom.trace.summarising import summary as summary
    from starloom.trace.traffic import bandwidth as bandwidth
    from starloom.trace.traffic import communication_matrix as communication_matrix
    from starloom.trace.writing import register_writer as register_writer
    from starloom.trace.writing import write as write
else:
    __all__ = sorted(name for names in _MODULES.values() for name in names)

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names:
                with naming_the_extra():
                    return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
