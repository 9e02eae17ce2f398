"""The errors that the extension raises for a call that can't be given the sequential result."""

import dis
import re
import traceback
from collections.abc import Sequence
from types import TracebackType
from typing import Any

import numpy as np

from starloom.data.arguments.code import is_scalar
from starloom.data.arguments.kinds import Kind
from starloom.data.arguments.nodes import Name, Node
from starloom.data.arguments.objects import (
    attributes,
    attributes_in,
    changes_between,
    paired,
    visible_parts,
)
from starloom.data.arguments.origins import is_own_frame
from starloom.data.modes import Reduction
from starloom.data.tiled import TiledArray
from starloom.errors import AccessError

_READ_ONLY = re.compile(r"read-?only|not writ(e)?able|must be writ(e)?able", re.IGNORECASE)
_MOST_NAMED = 3


def _remedy(name: Name) -> str:
    if name.role == "argument":
        return "Declare it as sl.InOut, or work on a copy."
    return "Pass it as an argument with sl.InOut, or work on a copy."


def is_about_read_only(error: BaseException) -> bool:
    return _complaint(error) is not None


def _complaint(error: BaseException) -> str | None:
    """What was said about a read-only array, even if a library then raised something else."""
    for each in (error, None if _is_raised_by_program(error) else error.__context__):
        # Numba refuses to compile such a write, with an error of its own.
        is_candidate = isinstance(each, ValueError | TypeError | BufferError) or (
            type(each).__name__ == "TypingError"
        )
        if isinstance(each, AccessError):
            break
        if is_candidate and _READ_ONLY.search(str(each)):
            return str(each).strip().splitlines()[0]
    return None


def _is_raised_by_program(error: BaseException) -> bool:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][-1:]
    return all(map(is_own_frame, frames))


def wrote_read_only(error: BaseException, suspects: list[tuple[Name, Any]]) -> AccessError:
    """NumPy doesn't say which array it was, so this goes by what the failing line refers to."""
    words, arrays = _on_failing_line(error.__traceback__)

    def is_named(name: Name) -> bool:
        return re.split(r"\W", name.path)[0] in words

    def shares_memory(array: Any) -> bool:
        return any(np.may_share_memory(array, other) for other in arrays)

    names = [name for name, array in suspects if shares_memory(array)]
    names = names or [name for name, _ in suspects if is_named(name)]
    names = names or [name for name, _ in suspects]
    listed = " or ".join(names[:_MOST_NAMED]) + (" or another" if names[_MOST_NAMED:] else "")
    complaint = _complaint(error)
    # Cython asks for that whenever its author left out `const`.
    only_asks = "buffer source array" in str(complaint)
    deed = "called compiled code that asks to write" if only_asks else "tried to write"
    explained = AccessError(
        f"the task {deed} {listed}, which has no writing mode and so arrives read-only "
        f"({complaint}). {_remedy(names[0])}"
    )
    explained.__cause__ = error
    return explained


def _on_failing_line(trace: TracebackType | None) -> tuple[set[str], list[Any]]:
    """The names in the innermost line of the program's own, and its read-only arrays."""
    words: set[str] = set()
    arrays: list[Any] = []
    for frame, line in traceback.walk_tb(trace):
        if is_own_frame(frame):
            named = [
                instruction.argval
                for instruction in dis.get_instructions(frame.f_code)
                if instruction.positions and instruction.positions.lineno == line
            ]
            words = {
                w for n in named for w in (n if isinstance(n, tuple) else [n]) if type(w) is str
            }
            values = [{**frame.f_globals, **frame.f_locals}.get(word) for word in words]
            values += [attributes(value).get(word) for value in values for word in words]
            arrays = [v for v in values if isinstance(v, np.ndarray) and not v.flags.writeable]
    return words, arrays


def check_change(node: Node, is_copy: bool, before: Sequence[Any], after: Sequence[Any]) -> None:
    """A holder that was to stay as it is has other parts now. That raises, unless it is a cache."""
    name = node.name
    what = str(name)
    kind = type(node.object)
    if name.is_in_cache:
        return
    if node.kind == Kind.INSTANCE:
        old, new = attributes_in(kind, before), attributes_in(kind, after)
        if not (changed := changes_between(kind, old, new)):
            return _keep_caches(node, {k: v for k, v in new.items() if v is not old.get(k)})
        what = f"attribute {changed[0]!r} of {name}"
    elif isinstance(node.object, np.ndarray):
        has_same_place = before[0].__array_interface__ == after[0].__array_interface__
        if has_same_place and not changes_between(kind, paired(before[2:]), paired(after[2:])):
            return
    elif node.kind == Kind.CUSTOM and node.detail.parts is visible_parts:
        old, new = paired(before[:-2]), paired(after[:-2])
        if not (changed := changes_between(kind, old, new)):
            return
        what = f"attribute {changed[0]!r} of {name}"
    if node.is_fixed:
        raise AccessError(
            f"the task changed {what}, but it runs on one rank, since that holds only data with an "
            "owner, and so the other ranks would miss the change. Update its arrays in place, and "
            "rearrange it outside the task."
        )
    if not is_copy:
        raise AccessError(
            f"{what} changed between the call and the task's end, and the task uses it in a way "
            f"that allows no copy. If the task changes it: {_remedy(name)} If the program does: "
            "pass the value as an argument, or wait first. To share it with no order, use "
            "sl.opaque()."
        )
    if node.reduction:
        raise AccessError(
            f"the task changed {what}, but sl.Reduce combines only what is added to its arrays. "
            "Declare it as sl.Commute."
        )
    if node.is_written and node.kind == Kind.CUSTOM:
        raise AccessError(
            f"the task changed what {what} holds, but it got a rebuilt copy, so the change would "
            "be lost. Update its arrays in place."
        )
    raise AccessError(
        f"the task changed {what}, but with no writing mode it gets a copy, so the change would be "
        f"lost. {_remedy(name)} To share it with no order, use sl.opaque()."
    )


def _keep_caches(node: Node, caches: dict[str, Any]) -> None:
    """Gives the original the caches that the body filled in its copy, if they are still valid."""
    kind, own = type(node.object), getattr(node.object, "__dict__", None)
    at_call = attributes_in(kind, node.parts or ())
    if own is not None and not changes_between(kind, at_call, attributes(node.object)):
        own.update({key: value for key, value in caches.items() if own.get(key) is None})


def changed_array(name: Name) -> AccessError:
    return AccessError(
        f"{name} has no writing mode, but changed while the task ran. {_remedy(name)}"
    )


def changed_definition(task: str, name: str) -> AccessError:
    return AccessError(
        f"`{name}`, which {task}() uses by way of another function, was defined anew before the "
        "task had ended. Wait for the task first."
    )


def cannot_replace(name: Name, value: object) -> TypeError:
    return TypeError(
        f"{name} is {value!r}, inside an object that can't be rebuilt around its value. Pass it as "
        "an argument of its own, or give that class a rebuild function with sl.register_type()."
    )


def not_reducible(label: str, value: object) -> TypeError:
    return TypeError(f"{label} is sl.Reduce, which needs arrays, not {type(value).__name__}")


def check_reducible(node: Node) -> None:
    """Raises if private copies, combined afterwards, would not give what updates in place do."""
    name, value, parts = node.name, node.object, node.parts or ()
    if node.kind == Kind.ARRAY and node.reduction:
        return _check_identity(name, value, node.reduction)
    if isinstance(value, np.ndarray):
        if type(value) not in (np.memmap, np.matrix, np.recarray) or value.dtype.hasobject:
            raise TypeError(
                f"{name} is sl.Reduce, but private copies would lose what this "
                f"{type(value).__name__} holds besides numbers. Declare it as sl.Commute."
            )
    elif node.kind in (Kind.FUTURE, Kind.LOCAL, Kind.TUPLE, Kind.LIST, Kind.DICT, Kind.INSTANCE):
        values = parts[1::2] if node.kind == Kind.DICT else parts
        if node.kind == Kind.INSTANCE:
            values = tuple(attributes_in(type(value), parts).values())
        for each in values:
            if isinstance(each, np.generic) or (is_scalar(each) and each is not None):
                raise not_reducible(name, each)
    elif node.kind not in (Kind.FOREIGN, Kind.LAZY, Kind.OPAQUE) and not isinstance(
        value, tuple | list | dict | TiledArray
    ):
        raise not_reducible(name, value)


def _check_identity(name: Name, array: Any, reduction: Reduction) -> None:
    identity: Any = reduction.identity
    try:
        with np.errstate(invalid="raise", over="ignore"):
            start = np.empty(np.shape(identity), array.dtype)
            start[...] = identity
            np.broadcast_to(start, array.shape)
            counts_units = array.dtype.kind == "m" and np.asarray(identity).dtype.kind != "m"
            stored = start.astype(np.int64) if counts_units else start
            fits = array.dtype.kind in "fcV" or bool(np.all(stored == identity))
            if isinstance(reduction.operator, np.ufunc):
                reduction.operator(start, start, out=start)
    except (TypeError, ValueError, OverflowError, FloatingPointError):
        fits = False
    if not fits or array.dtype.kind in "OSUT":
        raise TypeError(
            f"{name} is sl.Reduce, but arrays of shape {array.shape} and type {array.dtype} can't "
            f"start from {identity!r} and be combined by its operator. Declare it as sl.Commute."
        )
