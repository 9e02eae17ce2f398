"""The one model that every reader fills and every writer and analysis reads."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from starloom.trace.schemas import SCHEMAS, TEXT

Columns: TypeAlias = "pa.Table | Mapping[str, Any]"
Supplier: TypeAlias = "Columns | Callable[[], Columns]"


@dataclass(frozen=True)
class Metadata:
    """What a trace says of its run. `None` means that it does not say."""

    format: str
    run_id: str | None = None
    ranks: tuple[int, ...] = (0,)  # those that this trace holds
    world_size: int | None = None
    start_ns: int = 0  # when recording began, on the clock of the tables
    end_ns: int | None = None  # when it ended, if that is known to be after the last task
    unix_ns: int | None = None  # Unix time when the clock of the tables read zero
    simulated: bool = False
    scheduler: str | None = None
    repair_ns: int = 0  # the furthest that the merge moved an event to keep messages causal
    extra: Mapping[str, Any] = field(default_factory=dict)  # JSON values of one format
    names_rank: bool = True  # if not, several files are numbered in the order given
    max_drift: float | None = 0.005  # the most that the merge may stretch this clock
    # After `load`: each file's `extra` by its first rank, and the files.
    by_rank: Mapping[int, Mapping[str, Any]] = field(default_factory=dict)
    files: tuple[str, ...] = ()


@dataclass(frozen=True)
class Note:
    """Something to know before trusting a trace."""

    kind: str  # truncated, missing_rank, repaired, unmatched...
    message: str


class Trace:
    """A run as Arrow tables. Each one in `schemas.py` is an attribute.

    Each table is given as an Arrow table, as a mapping of columns, or as a function that returns
    either and is called on first use. A table left out is empty.
    """

    def __init__(self, metadata: Metadata, notes: Iterable[Note] = (), **tables: Supplier) -> None:
        if unknown := tables.keys() - SCHEMAS.keys():
            raise TypeError(f"A trace has no table named {min(unknown)!r}.")
        self.metadata = metadata
        self.notes = tuple(notes)
        self._suppliers = tables
        self._tables: dict[str, pa.Table] = {}

    def table(self, name: str) -> pa.Table:
        if name not in self._tables:
            given = self._suppliers.get(name, {})
            columns = given() if callable(given) else given
            self._tables[name] = conform(name, columns, self.metadata.ranks[0])
            self._suppliers.pop(name, None)
        return self._tables[name]

    def __getattr__(self, name: str) -> pa.Table:
        return self.table(name) if name in SCHEMAS else object.__getattribute__(self, name)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *SCHEMAS]

    def __repr__(self) -> str:
        ranks = len(self.metadata.ranks)
        return f"<Trace: {self.metadata.format}, {ranks} rank{'s' * (ranks != 1)}>"


def conform(name: str, columns: Columns, rank: int = 0) -> pa.Table:
    """Gives `columns` the schema of the table `name`. Absent columns are null, or `rank`."""
    schema = SCHEMAS[name]
    if isinstance(columns, pa.Table):
        if columns.schema.equals(schema, check_metadata=True):
            return columns
        columns = dict(zip(columns.column_names, columns.columns, strict=True))
    if unknown := columns.keys() - set(schema.names):
        raise TypeError(f"The table {name!r} has no column named {min(unknown)!r}.")
    rows = max(map(len, columns.values()), default=0)
    own_rank = ("rank", "from_rank", "to_rank") if name == "dependencies" else ("rank",)
    zeros = pa.py_buffer(np.zeros(rows, np.int64))  # never touched, so it takes no memory
    arrays = []
    for column in schema:
        if column.name in columns:
            arrays.append(_typed(columns[column.name], column.type))
        elif column.name in own_rank:
            arrays.append(pa.array(np.full(rows, rank, np.int32)))
        elif column.type == TEXT:
            codes = pa.Array.from_buffers(pa.int32(), rows, [zeros, zeros], rows)
            arrays.append(pa.DictionaryArray.from_arrays(codes, pa.array([], pa.string())))
        else:
            arrays.append(pa.Array.from_buffers(column.type, rows, [zeros, zeros], rows))
    return pa.Table.from_arrays(arrays, schema=schema)


def _typed(values: Any, kind: pa.DataType) -> pa.Array:
    if not isinstance(values, pa.Array | pa.ChunkedArray):
        values = pa.array(values, pa.string() if kind == TEXT else kind)
    if kind == TEXT and not pa.types.is_dictionary(values.type):
        values = values.cast(pa.string()).dictionary_encode()
    return values if values.type == kind else values.cast(kind)


def text_column(codes: NDArray[Any], names: Iterable[str]) -> pa.Array:
    """A text column from indices into `names`, which may repeat. A negative index is null."""
    distinct: dict[str, int] = {}
    renumbered = [distinct.setdefault(name, len(distinct)) for name in names]
    absent = codes < 0
    if len(distinct) < len(renumbered):
        codes = np.array(renumbered, np.int32)[np.maximum(codes, 0)]
    indices = pa.array(codes.astype(np.int32, copy=False), mask=absent if absent.any() else None)
    return pa.DictionaryArray.from_arrays(indices, pa.array(list(distinct), pa.string()))


def text_codes(column: pa.ChunkedArray) -> tuple[NDArray[np.int32], list[str]]:
    """The reverse of `text_column`."""
    whole = column.unify_dictionaries().combine_chunks()
    return numbers(whole.indices, -1), whole.dictionary.to_pylist()


def numbers(column: pa.ChunkedArray, null: float = 0) -> NDArray[Any]:
    """A column as a NumPy array, which may be read-only, with `null` in place of each null."""
    filled = column.fill_null(pa.scalar(null).cast(column.type)) if column.null_count else column
    return np.asarray(filled.to_numpy(zero_copy_only=False))


def texts(table: pa.Table, column: str, absent: str = "") -> tuple[NDArray[np.int32], list[str]]:
    """A text column as indices into a list, with `absent` for a null."""
    codes, names = text_codes(table[column]) if len(table) else (np.zeros(0, np.int32), [])
    if (codes < 0).any():
        return np.where(codes < 0, len(names), codes), [*names, absent]
    return codes, names


def matching(table: pa.Table, column: str, pattern: str) -> NDArray[np.bool_]:
    """Whether each row's whole text matches, in either case."""
    codes, names = texts(table, column)
    return np.array([bool(re.fullmatch(pattern, name, re.I)) for name in names], bool)[codes]


def known(table: pa.Table, *columns: str) -> pa.Table:
    """The rows in which none of these columns is null."""
    valid = [table[column].is_valid() for column in columns if table[column].null_count]
    return table.filter(reduce(pc.and_, valid)) if valid else table


def matched(messages: pa.Table) -> pa.Table:
    return known(messages, "sent", "received")


def names_by(table: pa.Table, key: str) -> dict[tuple[int, int], str]:
    """The names of workers or memories, by rank and number."""
    return {(row["rank"], row[key]): row["name"] for row in table.to_pylist() if row["name"]}
