"""The task graph for Graphviz. StarVZ reads it too, and takes any line with `->` for an edge."""

import colorsys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from starloom.text import printable
from starloom.trace.arrays import groups
from starloom.trace.graph import task_graph
from starloom.trace.model import Trace, numbers
from starloom.trace.writers.columns import (
    Content,
    as_bytes,
    batches,
    flat,
    join,
    map_text,
    optional,
)

FIRST_LINE = b"digraph starloom {\n"
MAX_LABEL = 200

# Graphviz expands backslashes and HTML entities even in a plain label.
_LITERAL = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;", ">": "&gt;", "<": "&lt;"})


def files(trace: Trace, path: Path) -> dict[Path, Content]:
    return {path: content(trace)}


def job_ids(trace: Trace, rank: Any, task: Any) -> pa.Array:
    """Task ids as StarPU writes them, with the rank in front if there are several."""
    return join(rank, "_", task) if trace.metadata.ranks != (0,) else as_bytes(task)


def node_names(trace: Trace, graph: pa.Table) -> pa.Array:
    """The job ids of the tasks, and then of any bookkeeping that stayed in the graph."""
    nodes = 1 + max(int(numbers(graph[end]).max(initial=-1)) for end in ("before", "after"))
    joins = join("join_", np.arange(max(0, nodes - len(trace.tasks))))
    return pa.concat_arrays([job_ids(trace, trace.tasks["rank"], trace.tasks["id"]), joins])


def _style(name: str) -> str:
    shown = name if len(name) <= MAX_LABEL else f"{name[: MAX_LABEL - 3]}..."
    tint = colorsys.hsv_to_rgb(zlib.crc32(name.encode()) % 360 / 360, 0.3, 1)
    colour = bytes(round(255 * part) for part in tint).hex()
    return f' [label="{printable(shown).translate(_LITERAL)}", fillcolor="#{colour}"]'


def content(trace: Trace) -> Iterator[Any]:
    tasks, graph = trace.tasks, task_graph(trace)
    nodes = join('"task_', node_names(trace, graph), '"')
    yield FIRST_LINE + b"\trankdir=LR\n\tnode [shape=box, style=filled]\n"
    several = len(trace.metadata.ranks) > 1
    names = tasks.select(["name"]).combine_chunks()
    for (rank,), rows in groups(numbers(tasks["rank"])):
        yield f'\tsubgraph cluster_{rank} {{\n\tlabel="rank {rank}"\n'.encode() * several
        for at, some in batches(names.take(rows)):
            style = optional(map_text(some["name"], _style))
            yield flat(join("\t", nodes.take(rows[at]), style, "\n"))
        yield b"\t}\n" * several
    yield flat(join("\t", nodes[len(tasks) :], " [shape=point]\n"))

    crossing = graph["message"].is_valid()
    for _, edges in batches(graph.filter(pc.invert(crossing))):
        yield flat(join("\t", nodes.take(edges["before"]), "->", nodes.take(edges["after"]), "\n"))
    yield from _messages(trace, graph.filter(crossing), nodes)
    yield b"}\n"


def _messages(trace: Trace, edges: pa.Table, nodes: pa.Array) -> Iterator[Any]:
    """A message is a node, between what it waited for and what waited for it."""
    messages = trace.messages
    names = join('"mpi_', optional(messages["tag"], "0"), "_", np.arange(len(messages)), '"')
    ends = optional(messages["from_rank"], "?"), " to ", optional(messages["to_rank"], "?")
    label = join(*ends, optional(join("\\n", messages["bytes"], " B")))
    yield flat(join("\t", names, ' [shape=ellipse, style=dashed, label="', label, '"]\n'))
    for task in ("before", "after"):
        pairs = edges.group_by([task, "message"], use_threads=False).aggregate([])
        source, target = nodes.take(pairs[task]), names.take(pairs["message"])
        if task == "after":
            source, target = target, source
        yield flat(join("\t", source, "->", target, "\n"))
