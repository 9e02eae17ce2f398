"""Reads from a function's bytecode which variables it uses, and which of them it plainly changes.

A change that this misses is caught when the body runs, as an error. A change that it wrongly saw
would pass a value by reference for no reason, so it follows only expressions that start at the
variable.
"""

import array
import dis
import inspect
import re
from collections import deque
from collections.abc import Iterable
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeGuard
from weakref import WeakKeyDictionary

import numpy as np

from starloom._core import arrays as native_arrays
from starloom.data.arguments import generators
from starloom.data.arguments.origins import is_own_file, package_of

_GLOBAL, _IMPORT = -1, -2  # for `Use.cell`, if the variable is not in the closure
_CHANGING_METHODS = frozenset([
    "add", "append", "appendleft", "clear", "difference_update", "discard", "extend", "extendleft",
    "fill", "frombytes", "fromlist", "insert", "intersection_update", "move_to_end", "partition",
    "pop", "popitem", "popleft", "put", "remove", "reverse", "rotate", "setdefault", "sort",
    "subtract", "symmetric_difference_update", "update", "__setitem__", "__delitem__", "__iadd__",
    "__isub__", "__imul__",
])  # fmt: skip
_CONTAINERS = (list, dict, set, deque, bytearray, array.array, np.ndarray, native_arrays.Array)
# On a string, a table or a queue, these methods change nothing that has to be ordered.
_AMBIGUOUS_METHODS = frozenset({"add", "partition", "subtract", "put"})
_LOOK_AT_GLOBALS = frozenset({"globals", "eval", "exec"})
_EVALUATE_TEXT = frozenset({"eval", "evaluate", "query"})  # as in pandas and NumExpr
_FUTURE_METHODS = frozenset(
    {"result", "exception", "done", "cancel", "cancelled", "add_done_callback"}
)
_PICKLERS = frozenset({"pickle", "Pool", "ProcessPoolExecutor", "imap", "starmap"})
_PUSH_NOTHING = ("STORE_", "POP_", "DELETE_", "JUMP", "RETURN", "RAISE", "RERAISE", "END_")
_CALLS = ("PRECALL",) if "PRECALL" in dis.opmap else ("CALL", "CALL_KW")
_MOST_CALLS_DEEP = 8


def is_scalar(value: object) -> bool:
    return value is None or isinstance(value, int | float | complex | str | bytes)


class Use:
    """What some code does with a variable, or with something that it gets from one."""

    def __init__(self, name: str, cell: int = _GLOBAL) -> None:
        self.name, self.cell = name, cell
        self.rebinds = False  # it assigns to the variable or attribute
        self.escapes = False  # it does more with the value than take its attributes
        self.stores = False  # it assigns to an item of the value, or updates it in place
        self.attributes: dict[str, Use] = {}
        self.item: Use | None = None  # what it does with `value[...]`
        self.is_called = False
        self.may_be_pickled = False  # pickle refuses a copy of a function
        self.passed_to: list[tuple[Use, str | int]] = []  # each callee, and the parameter

    def attribute(self, name: str) -> "Use":
        return self.attributes.setdefault(name, Use(name))

    def changes(self, value: Any, depth: int = 0) -> bool:
        """Whether the code changes this value, or something in it, in place."""
        if is_scalar(value) or isinstance(value, type | ModuleType) or depth > _MOST_CALLS_DEEP:
            return False
        if self.stores or (self.item is not None and self.item._changes_anything()):
            return True
        for name, use in self.attributes.items():
            found = inspect.getattr_static(value, name, None)
            if use.rebinds or (name in _CHANGING_METHODS and isinstance(value, _CONTAINERS)):
                return True
            if is_own_function(found) and name not in getattr(value, "__dict__", ()):
                receiver = next(iter(analyse(found).parameters.values()), None)
                if receiver and receiver.changes(value, depth + 1):
                    return True
            elif found is None or inspect.isdatadescriptor(found):
                if use._changes_anything():
                    return True
            elif use.changes(found, depth + 1):
                return True
        return False

    def _changes_anything(self) -> bool:
        """The same as `changes`, for a value whose type is not known."""
        inner = [*self.attributes.values(), *filter(None, [self.item])]
        return (
            self.stores
            or not (_CHANGING_METHODS - _AMBIGUOUS_METHODS).isdisjoint(self.attributes)
            or any(use.rebinds or use._changes_anything() for use in inner)
        )

    def generators(self, value: object) -> tuple[object, ...]:
        """The global generators that the code draws from through a library's module."""
        found = generators.used_by(value) if self.escapes or not self.attributes else ()
        if isinstance(value, ModuleType):
            for name, use in self.attributes.items():
                found += use.generators(generators.attribute_of(value, name))
        return found


class Analysis:
    """What one code object uses and mentions. The extension reads its public fields."""

    def __init__(
        self, code: CodeType, module: object, as_caller: bool = False, defaulted: Iterable[str] = ()
    ) -> None:
        """`defaulted` are the parameters that have defaults.

        `as_caller` is for a frame that is running. Then all local variables count as parameters,
        and inner functions are left out.
        """
        self.is_own = is_own_file(code.co_filename, module)
        self.mentions: set[str] = set()  # names of attributes
        self.assigned: set[str] = set()  # those that it sets on something other than `self`
        self._globals: dict[str, Use] = {}
        self._imports: dict[str, Use] = {}
        self._texts: list[str] = []
        self._as_caller = as_caller
        cells = {name: Use(name, number) for number, name in enumerate(code.co_freevars)}
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        if as_caller:
            names, cells = (*code.co_varnames, *code.co_cellvars, *code.co_freevars), {}
        self.parameters = {name: Use(name) for name in names}
        if self.is_own:
            self._read(code, {**self.parameters, **cells})
        elif package_of(module) == "starloom":
            cells = {}

        if "getattr" in self._globals:
            self.mentions.update(filter(str.isidentifier, self._texts))
        self.is_dynamic = not _LOOK_AT_GLOBALS.isdisjoint(self._globals)
        if self.is_dynamic or not _EVALUATE_TEXT.isdisjoint({*self.mentions, *self._globals}):
            for name in re.findall(r"[^\W\d]\w*", " ".join(self._texts)):
                self._globals.setdefault(name, Use(name)).escapes = True
        self.uses = (*cells.values(), *self._globals.values(), *self._imports.values())
        self.defeats_read_only = "at" in self.mentions  # `np.add.at` ignores that flag
        if not _PICKLERS.isdisjoint({*self.mentions, *self._globals}):
            for use in self.uses:
                use.may_be_pickled = bool(use.passed_to)
        self.keeps_futures = not _FUTURE_METHODS.isdisjoint(self.mentions)
        self.changes_defaults = any(self.parameters[n]._changes_anything() for n in defaulted)
        self.draws = generators.used_by_libraries({*self.mentions, *self._globals}, self._texts)

    def _read(self, code: CodeType, scope: dict[str, Use]) -> None:
        """Simulates the interpreter's value stack, on which each entry is a use or None."""
        instructions = [i for i in dis.get_instructions(code) if i.opname != "EXTENDED_ARG"]
        at_targets: dict[int, list[Use | None]] = {}
        stack: list[Use | None] = []
        padded = [instructions[0], *instructions, instructions[-1]]
        for before, now, after in zip(padded, instructions, padded[2:], strict=False):
            if before.opname.startswith(("JUMP", "RETURN", "RAISE", "RERAISE")):
                stack = at_targets.get(now.offset, stack if "IF" in before.opname else [])
            if now.opcode in dis.hasjrel:
                effect = dis.stack_effect(now.opcode, now.arg, jump=True)
                at_targets[now.argval] = [*stack, *[None] * effect][: max(len(stack) + effect, 0)]
            stack[:0] = [None] * (8 - len(stack))  # a handler starts with entries that we lack
            if use := self._step(code, before, now, stack, scope):
                use.escapes |= after.opname not in ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                if self._as_caller and not constant.co_name.endswith(("comp>", "genexpr>")):
                    continue
                self._read(constant, {k: scope[k] for k in constant.co_freevars if k in scope})
            elif isinstance(constant, str | tuple):
                items = constant if isinstance(constant, tuple) else (constant,)
                self._texts += [text for text in items if isinstance(text, str)]

    def _step(
        self,
        code: CodeType,
        before: dis.Instruction,
        now: dis.Instruction,
        stack: list[Use | None],
        scope: dict[str, Use],
    ) -> Use | None:
        """Applies one instruction to the stack, and returns the use that it loads, if any."""
        name, argument, top = now.opname, now.argval, stack[-1]
        effect = dis.stack_effect(now.opcode, now.arg, jump=False)
        if name == "COPY":
            stack.append(stack[-argument] if argument <= len(stack) else None)
            return None
        if name == "SWAP" and argument <= len(stack):
            stack[-1], stack[-argument] = stack[-argument], top
            return None
        self._note_changes(before, now, stack, scope)
        if name in _CALLS:
            is_named = before.opname == "KW_NAMES"
            keywords = code.co_consts[before.arg or 0] if is_named else ()
            _note_call(stack, argument, before.argval if name == "CALL_KW" else keywords, name)

        loaded: Use | None = None
        taken = (0 if name.startswith(_PUSH_NOTHING) else 1) - effect
        if name in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"):
            self.mentions.add(argument)
            loaded = top and top.attribute(argument)
            taken = {"IMPORT_FROM": 0, "LOAD_SUPER_ATTR": 3}.get(name, 1)
        elif name in ("BINARY_SUBSCR", "BINARY_SLICE") or now.argrepr == "[]":
            if container := stack[effect - 1]:
                loaded = container.item = container.item or Use("")
        elif name == "IMPORT_NAME":
            module = argument if before.argval else package_of(argument)
            loaded = self._imports.setdefault(module, Use(module, _IMPORT))
            stack[effect - 1 :] = [loaded]
            return None
        elif name.startswith(("LOAD_", "PUSH_", "STORE_FAST_LOAD")):
            taken = int(name.startswith(("STORE", "LOAD_FROM")))
            if name.endswith(("GLOBAL", "GLOBALS", "NAME")):
                loaded = self._globals.setdefault(argument, Use(argument))
            elif "FAST" in name and isinstance(argument, tuple):  # two instructions in one
                stack[len(stack) - taken :] = [scope.get(key) for key in argument[taken:]]
                return stack[-1]
            elif "FAST" in name or name.endswith("DEREF"):
                loaded = scope.get(argument)
        elif not effect and name in ("NOP", "KW_NAMES", "PRECALL", "RESUME", "NOT_TAKEN"):
            return None
        taken = max(taken, 0)
        del stack[max(len(stack) - taken, 0) :]
        if added := taken + effect:
            stack += [*[None] * (added - 1), loaded]
        return None if name == "IMPORT_FROM" else loaded

    def _note_changes(
        self,
        before: dis.Instruction,
        now: dis.Instruction,
        stack: list[Use | None],
        scope: dict[str, Use],
    ) -> None:
        name, argument, top = now.opname, now.argval, stack[-1]
        if name in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            self._globals.setdefault(argument, Use(argument)).rebinds = True
        elif name in ("STORE_ATTR", "DELETE_ATTR"):
            self.mentions.add(argument)
            if top is None or top.name != "self":
                self.assigned.add(argument)
            if top:
                top.attribute(argument).rebinds = True
        elif name.startswith(("STORE_FAST", "STORE_DEREF", "DELETE_DEREF")):
            key = argument[0] if isinstance(argument, tuple) else argument
            if (use := scope.get(key)) and use.cell >= 0:
                use.rebinds = True
            elif top and before.opname.startswith("IMPORT_"):
                scope[key] = top
            elif not (self._as_caller or _is_in_place(before)):
                scope.pop(key, None)
        elif name in ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE") or _is_in_place(now):
            changed = stack[-3 if name == "STORE_SLICE" else -2]
            if changed:
                changed.stores = True


def _note_call(stack: list[Use | None], count: int, keywords: tuple[str, ...], name: str) -> None:
    """Notes which uses are called and passed. The callee takes two entries below the arguments."""
    end = len(stack) - (name == "CALL_KW")
    if end < count + 2:
        return
    callee = stack[end - count - 2] or stack[end - count - 1] or Use("")
    callee.is_called = True
    keys: list[str | int] = [*range(count - len(keywords)), *keywords]
    for key, use in zip(keys, stack[end - count : end], strict=True):
        if use:
            use.passed_to.append((callee, key))
            use.stores |= key == "out" or (callee.name, key) == ("at", 0)  # as in np.add.at


def _is_in_place(instruction: dis.Instruction) -> bool:
    return instruction.opname == "BINARY_OP" and instruction.argrepr.endswith("=")


# Code objects from different files can be equal, so each has an entry for each file.
_analyses: WeakKeyDictionary[CodeType, dict[tuple[str, bool], Analysis]] = WeakKeyDictionary()


def analyse(function: FunctionType) -> Analysis:
    code, module = function.__code__, function.__globals__.get("__name__")
    known = _analyses.setdefault(code, {})
    key = code.co_filename, is_own_file(code.co_filename, module)
    if key not in known:
        positional = code.co_varnames[: code.co_argcount][::-1][: len(function.__defaults__ or ())]
        keywords = code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount]
        defaulted = [*positional, *(n for n in keywords if n in (function.__kwdefaults__ or ()))]
        known.setdefault(key, Analysis(code, module, defaulted=defaulted))
    return known[key]


def is_own_function(value: object) -> TypeGuard[FunctionType]:
    return isinstance(value, FunctionType) and is_own_file(
        value.__code__.co_filename, value.__globals__.get("__name__")
    )


def changes_parameter(function: object, key: str | int, value: object) -> bool:
    """Whether the function plainly changes this value, given as that parameter."""
    if is_scalar(value) or not is_own_function(function):
        return False
    parameters = analyse(function).parameters
    if isinstance(key, int):
        key = function.__code__.co_varnames[key] if key < function.__code__.co_argcount else ""
    return key in parameters and parameters[key].changes(value)
