"""The faults that the checks find, and the messages for them."""

from typing import NamedTuple, Self

from starloom.data.arguments.nodes import Node
from starloom.errors import CheckError


class Subject(NamedTuple):
    """What a finding is about: a role such as "global", and an expression."""

    role: str
    path: str

    @classmethod
    def of(cls, node: Node) -> Self:
        name = node.name
        if name.role == "body":
            return cls("the bound object", f"self{name.path}")
        return cls("a default of" if name.role == "default" else name.role, name.path)

    def __str__(self) -> str:
        return f"{self.role} `{self.path}`" if self.path else self.role


class Fault(NamedTuple):
    kind: str
    text: str  # a template for `str.format`


class Site(NamedTuple):
    """One call of a task."""

    task: str
    line: str  # the file and the line, as "heat.py:12"

    def finding(self, fault: Fault, about: Node | Subject, **details: str) -> CheckError:
        it = about if isinstance(about, Subject) else Subject.of(about)
        text = fault.text.format(it=it, **details)
        error = CheckError(f"{self.task}(), called at {self.line}, {text}")
        error.kind, error.task, error.site = fault.kind, self.task, self.line
        error.argument = it.path or "return"
        return error


RESULT = Subject("the result", "")

WROTE_UNDECLARED = Fault(
    "undeclared write",
    "wrote to {it}, which it does not declare, so nothing orders that write. "
    "Pass that array as an argument with sl.Out or sl.InOut.",
)
WROTE_INPUT = Fault(
    "undeclared write", "wrote to {it}, which is sl.In. Declare it as sl.InOut, or work on a copy."
)
WROTE_OUTSIDE = Fault(
    "undeclared write",
    "wrote outside {it}{others}, into memory beside it. "
    "Look for a wrong length, stride or index, or pass the larger view.",
)
CHANGED_MEANWHILE = Fault(
    "changed argument",
    "reads {it}, which changed while the task ran. Either the program changed it without "
    "rt.wait() or rt.acquire(), or the body wrote it although it is sl.In.",
)
CHANGED_ARRAY = Fault(
    "changed argument",
    "was given {it}, which was then changed before a wait had handed it back: by the caller, or "
    "by code that did not declare it. Call rt.wait() on it first, or use rt.acquire(). "
    "A future's result() and rt.drain() hand nothing back.",
)
CHANGED_OBJECT = Fault(
    "changed argument",
    "writes {it}, and the caller changed it without waiting for the task. Wait first.",
)
UNWRITTEN = Fault(
    "unwritten output",
    "{deed} {where} of {it}, which is sl.Out. An sl.Out array is to be fully written, and not "
    "read. Declare it as sl.InOut, or pass a smaller view.",
)
REBOUND = Fault(
    "unwritten output",
    "did not write {it}: `{it.path} = ...` only gives that name to a new array. "
    "Write `{it.path}[...] = ...`.",
)
READ_OUTPUT = Fault(
    "read output",
    "read {it} before writing it, although it is sl.Out: {effect}. "
    "Declare it as sl.InOut, or set it first.",
)
MISUSED_REDUCTION = Fault(
    "misused reduction",
    "does more with {it} than accumulate into it: {effect}. As sl.Reduce it is a private copy "
    "that starts from the identity, and is combined afterwards by the mode's operator. "
    "Update it only with that operator, or declare it as sl.InOut.",
)
DISAGREEMENT = Fault(
    "disagreement", "has implementations that disagree on {it}: between {first} and {second}, {how}"
)
