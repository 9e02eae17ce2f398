"""Makes one run out of the traces of its ranks."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from starloom.trace import clocks as clock_fitting
from starloom.trace.arrays import NOWHERE, Array, groups, null_if_negative, pair_in_order
from starloom.trace.clocks import Clock, describe_ranks, describe_runs
from starloom.trace.model import Metadata, Note, Trace, conform, matched, numbers, text_column
from starloom.trace.schemas import SCHEMAS, time_columns
from starloom.trace.text import duration

_RANK_OF_TIME = {"sent": "from_rank", "received": "to_rank"}
_KEEP_DURATION = ("tasks", "transfers")  # a state or a mark may stretch across a repair


def merge(traces: Sequence[Trace], notes: Sequence[Note] = (), repair: bool = True) -> Trace:
    """`traces` hold different ranks of one run. In the result, the run starts at time zero."""
    traces = sorted(traces, key=lambda trace: trace.metadata.ranks)
    notes = [*notes, *(note for trace in traces for note in trace.notes)]
    fitted = zip(traces, clock_fitting.align(traces, notes), strict=True)
    clocks = {rank: replace(clock) for trace, clock in fitted for rank in trace.metadata.ranks}

    metadata = _metadata(traces, clocks)
    if missing := _gaps(metadata.ranks, metadata.world_size or 0):
        message = f"Missing {describe_runs(missing)} of {metadata.world_size}."
        notes.append(Note("missing_rank", message))

    unaligned = _messages(traces)
    messages = _on_common_clock("messages", unaligned, clocks)
    if repair and (early := non_causal(messages)):
        whole = matched(messages)
        ends = (numbers(whole[name]) for name in ("from_rank", "to_rank", "sent", "received"))
        clock_fitting.repair(clocks, *ends)
        for rank, clock in clocks.items():
            clock_fitting.require_plausible([rank], int(clock.delays[-1]))
        messages = _on_common_clock("messages", unaligned, clocks)
        size = max(int(clock.delays[-1]) for clock in clocks.values())
        metadata = replace(metadata, repair_ns=size)
        if moved := [rank for rank, clock in clocks.items() if clock.delays[-1]]:
            message = (
                f"{early} message(s) seemed to arrive before they were sent, so "
                f"{describe_ranks(moved)} moved later, by up to {duration(size)}."
            )
            notes.append(Note("repaired", message))
    if early := non_causal(messages):
        notes.append(Note("non_causal", f"{early} message(s) arrive before they were sent."))
    if lost := len(messages) - len(matched(messages)):
        notes.append(Note("unmatched", f"{lost} message(s) lack a send or a receive."))
    messages = messages.sort_by([("sent", "ascending"), ("received", "ascending")])

    def joined(name: str) -> pa.Table:
        parts = [_on_common_clock(name, trace.table(name), clocks) for trace in traces]
        if name == "dependencies":
            parts.append(_message_edges(messages))
        return _concatenate(parts)

    tables = {name: partial(joined, name) for name in SCHEMAS}
    return Trace(metadata, notes, **{**tables, "messages": messages})


def non_causal(messages: pa.Table) -> int:
    return int(pc.sum(pc.less(messages["received"], messages["sent"])).as_py() or 0)


def _gaps(ranks: Sequence[int], size: int) -> list[tuple[int, int]]:
    """The first and last of each run of absent ranks. `size` may be far too large to count to."""
    present = pairwise([-1, *(rank for rank in ranks if rank < size), size])
    return [(before + 1, after - 1) for before, after in present if after - before > 1]


def _concatenate(parts: Sequence[pa.Table]) -> pa.Table:
    parts = [part for part in parts if len(part)] or parts[:1]
    return parts[0] if len(parts) == 1 else pa.concat_tables(parts).unify_dictionaries()


def _metadata(traces: Sequence[Trace], clocks: Mapping[int, Clock]) -> Metadata:
    each = [trace.metadata for trace in traces]
    dated = (
        one.unix_ns + one.start_ns - clocks[one.ranks[0]].at(one.start_ns)
        for one in each
        if one.unix_ns is not None
    )
    return replace(
        each[0],
        run_id=next((one.run_id for one in each if one.run_id), None),
        ranks=tuple(sorted(clocks)),
        world_size=next((one.world_size for one in each if one.world_size), None),
        start_ns=0,
        end_ns=None,
        unix_ns=next(dated, None),
        by_rank={one.ranks[0]: one.extra for one in each},
    )


def _messages(traces: Sequence[Trace]) -> pa.Table:
    """Pairs sends with receives, first-in first-out for each source, destination and tag."""
    sends, receives = (
        _concatenate([trace.table(name) for trace in traces]) for name in ("sends", "receives")
    )
    partner = pair_in_order(
        [numbers(sends[name]) for name in ("rank", "to_rank", "tag", "time")],
        [numbers(receives[name]) for name in ("from_rank", "rank", "tag", "time")],
    )
    unsent = np.setdiff1d(np.arange(len(receives)), partner)
    send = sends.take(null_if_negative(np.append(np.arange(len(sends)), unsent * 0 + NOWHERE)))
    receive = receives.take(null_if_negative(np.append(partner, unsent)))
    paired = {
        "from_rank": pc.coalesce(send["rank"], receive["from_rank"]),
        "to_rank": pc.coalesce(receive["rank"], send["to_rank"]),
        "tag": pc.coalesce(send["tag"], receive["tag"]),
        "bytes": pc.coalesce(send["bytes"], receive["bytes"]),
        "sent": send["time"],
        "received": receive["time"],
        "from_task": send["task"],
        "to_task": receive["task"],
    }
    return _concatenate([conform("messages", paired), *(trace.messages for trace in traces)])


def _message_edges(messages: pa.Table) -> pa.Table:
    ends = messages.select(["from_rank", "from_task", "to_rank", "to_task"])
    edges = ends.append_column("message", pa.array(np.arange(len(ends)))).drop_null()
    kind = text_column(np.zeros(len(edges), np.int8), ["message"])
    return conform("dependencies", edges.append_column("kind", kind))


def _on_common_clock(name: str, table: pa.Table, clocks: Mapping[int, Clock]) -> pa.Table:
    moved = table
    for column in time_columns(table.schema):
        times = table[column]
        if times.null_count == len(times):
            continue
        ranks = numbers(table[_RANK_OF_TIME.get(column, "rank")])
        own = numbers(times)
        anchor = numbers(table["start"]) if column == "end" and name in _KEEP_DURATION else own
        if ranks.min() == ranks.max():
            common = _convert(clocks[int(ranks[0])], own, anchor)
        else:
            common = np.zeros(len(own), np.int64)
            for (rank,), rows in groups(ranks):
                if rank in clocks:  # else these are the null ends of unmatched messages
                    common[rows] = _convert(clocks[rank], own[rows], anchor[rows])
        absent = numbers(times.is_null()) if times.null_count else None
        at = table.schema.get_field_index(column)
        moved = moved.set_column(at, table.schema.field(at), pa.array(common, mask=absent))
    return moved


def _convert(clock: Clock, times: Array, anchor: Array) -> Array:
    common = clock.align(times)
    if clock.delays.any():
        common += clock.delay(clock.align(anchor))
    return common
