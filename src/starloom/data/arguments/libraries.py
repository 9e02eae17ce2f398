"""Objects of SciPy, pandas, Numba and PyTorch, known by name so that none is imported."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from starloom.data.arguments.generators import STATEFUL, global_of
from starloom.data.arguments.kinds import CONSTANT, Kind, Rule
from starloom.data.arguments.objects import (
    attributes,
    changes_between,
    flat,
    paired,
    set_attributes,
    visible_parts,
)
from starloom.data.arguments.registry import register, register_type

_ARRAYS_OF_SPARSE = ("data", "indices", "indptr", "coords")
_FLAGS_OF_SPARSE = ("_has_canonical_format", "_has_sorted_indices", "has_canonical_format")


def _sparse_parts(matrix: object) -> list[object]:
    return list(flat(attributes(matrix)))


def _rebuild_sparse(original: Any, parts: Sequence[Any]) -> Any:
    made = object.__new__(type(original))
    vars(made).update(paired(parts))
    return made


def _rebuild_compressed(original: Any, parts: Sequence[Any]) -> Any:
    """SciPy sorts such a matrix in place when it sees fit, so a reader gets one of its own."""
    made = _rebuild_sparse(original, parts)
    if made.data.flags.writeable:
        return made
    if made.has_canonical_format:
        if np.may_share_memory(made.indices, original.indices):
            original.has_canonical_format = True  # as SciPy would note, which saves the next look
        return made
    made.data, made.indices, made.indptr = made.data.copy(), made.indices.copy(), made.indptr.copy()
    return made


def _sparse_is_unchanged(copy: Any, parts: Sequence[Any]) -> bool:
    changed = set(changes_between(type(copy), paired(parts), attributes(copy)))
    changed.difference_update(_FLAGS_OF_SPARSE)
    if not changed or not changed.issubset(_ARRAYS_OF_SPARSE):
        return not changed
    given = _rebuild_sparse(copy, parts)
    if all(_have_same_bytes(getattr(copy, name), getattr(given, name)) for name in changed):
        return True
    forms = [matrix.copy() for matrix in (copy, given)]
    for form in forms:
        form.sum_duplicates()
    names = [name for name in _ARRAYS_OF_SPARSE if name in vars(given)]
    return all(_have_same_bytes(*(getattr(form, name) for form in forms)) for name in names)


def _have_same_bytes(a: Any, b: Any) -> bool:
    return np.asarray(a).tobytes() == np.asarray(b).tobytes()


class _Layout:
    """A pandas table without its values: its axes, and the columns that each block holds."""

    def __init__(self, manager: Any) -> None:
        self.manager_type, self.axes = type(manager), [axis.view() for axis in manager.axes]
        self.blocks = [(type(block), block.mgr_locs, block.ndim) for block in manager.blocks]

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, _Layout)
            and all(a is b or a.identical(b) for a, b in zip(self.axes, other.axes, strict=True))
            and self._places() == other._places()
        )

    def _places(self) -> list[list[int]]:
        return [places.as_array.tolist() for _, places, _ in self.blocks]

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ((*([*axis.names, *axis] for axis in self.axes), self._places()),)


def _table_parts(table: Any) -> tuple[object, ...]:
    manager = table._mgr
    named = {name: attributes(table).get(name) for name in table._metadata}  # outside starloom
    blocks = [block.values for block in manager.blocks]
    return (_Layout(manager), *blocks, len(table._attrs), *flat(table._attrs), *flat(named))


def _rebuild_table(original: Any, parts: Sequence[Any]) -> Any:
    layout, *rest = parts
    blocks = [
        kind(values, placement=places, ndim=ndim)
        for (kind, places, ndim), values in zip(layout.blocks, rest, strict=False)
    ]
    count, *named = rest[len(blocks) :]
    axes = [axis.view() for axis in layout.axes]
    contents = (blocks[0], axes[0]) if len(axes) == 1 else (tuple(blocks), axes)
    made = type(original)._from_mgr(layout.manager_type(*contents), axes=axes)
    made.attrs = paired(named[: 2 * count])
    for name, value in paired(named[2 * count :]).items():
        object.__setattr__(made, name, value)
    return made


def _table_is_unchanged(copy: Any, parts: Sequence[Any]) -> bool:
    """Reading a table may join its blocks, which changes no value."""
    now = _table_parts(copy)
    if len(now) == len(parts) and all(a is b for a, b in zip(now[1:], parts[1:], strict=True)):
        return bool(now[0] == parts[0])
    given = _rebuild_table(copy, parts)
    has_same_axes = all(a.identical(b) for a, b in zip(copy.axes, given.axes, strict=True))
    has_same_name = copy.ndim == 2 or copy.name == given.name
    return bool(
        has_same_axes and has_same_name and copy.attrs == given.attrs and copy.equals(given)
    )


def _own_generator(distribution: Any) -> list[object]:
    """A distribution's generator. The global one is left to `generators.used_by_libraries`."""
    generator = attributes(distribution).get("_random_state")
    return [] if generator is global_of("numpy.random") else [generator]


def _dropout_parts(layer: Any) -> list[object]:
    return [*flat(attributes(layer)), global_of("torch") if layer.training else None]


for _name, _rebuild in (("_spbase", _rebuild_sparse), ("_cs_matrix", _rebuild_compressed)):
    register_type(
        f"scipy.sparse.{_name}",
        _sparse_parts,
        _rebuild,
        host_only=True,
        is_unchanged=_sparse_is_unchanged,
    )
# This one is a dict too, so it passes by reference.
register_type("scipy.sparse._dok_base", _sparse_parts)
# These pass by reference, since their compiled code refuses read-only arrays or rounds differently.
for _name in (
    *("sparse._lil_base", "stats.gaussian_kde", "interpolate.RegularGridInterpolator"),
    *("spatial.Rotation", "spatial.RigidTransform"),
):
    register_type(f"scipy.{_name}", visible_parts)
register("scipy.stats.QMCEngine", STATEFUL)
for _name in ("pandas.DataFrame", "pandas.Series"):
    register_type(
        _name, _table_parts, _rebuild_table, host_only=True, is_unchanged=_table_is_unchanged
    )
register_type(
    "pandas.NDArrayBacked",
    lambda array: (array._ndarray,),
    lambda original, parts: original._from_backing_data(parts[0]),
    host_only=True,
)
for _name in ("pandas.Index", "pandas.ExtensionDtype", "pyarrow.Array", "pyarrow.ChunkedArray"):
    register(_name, CONSTANT)
for _name in ("scipy.stats.rv_generic", "scipy.stats.multi_rv_generic"):
    register(_name, Rule(Kind.CUSTOM, _own_generator, by_reference=True))
register_type("numba.typed.List", list)
register_type("numba.typed.Dict", flat)
register(
    "torch.nn._DropoutNd",
    Rule(
        Kind.CUSTOM,
        _dropout_parts,
        blank=lambda layer: object.__new__(type(layer)),
        assign=lambda layer, parts: set_attributes(layer, paired(parts[:-1])),
        is_mutable=True,
        host_only=True,
    ),
)
