"""What the checker says."""

from typing import NamedTuple

from starloom.errors import CheckError


class Site(NamedTuple):
    """One call of a task."""

    task: str
    line: str  # the file and the line, as "heat.py:12"

    def finding(self, kind: str, name: str, text: str) -> CheckError:
        error = CheckError(f"{self.task}(), called at {self.line}, {text}")
        error.kind, error.task, error.argument, error.site = kind, self.task, name, self.line
        return error


class Name(NamedTuple):
    """How a task gets at something: a role such as "global", and an expression."""

    role: str
    path: str

    def __str__(self) -> str:
        return f"{self.role} `{self.path}`" if self.path else self.role


RESULT = Name("the result", "")


def undeclared_write(site: Site, name: Name) -> CheckError:
    return site.finding(
        "undeclared write",
        name.path,
        f"wrote to {name}, which it does not declare, so nothing orders that write. "
        "Pass that array as an argument with sl.Out or sl.InOut.",
    )


def wrote_input(site: Site, name: Name) -> CheckError:
    return site.finding(
        "undeclared write",
        name.path,
        f"wrote to {name}, which is sl.In. Declare it as sl.InOut, or work on a copy.",
    )


def overrun(site: Site, names: list[Name]) -> CheckError:
    return site.finding(
        "undeclared write",
        names[0].path,
        f"wrote outside {' or '.join(map(str, names))}, into memory beside it. "
        "Look for a wrong length, stride or index, or pass the larger view.",
    )


def changed_meanwhile(site: Site, name: Name) -> CheckError:
    return site.finding(
        "changed argument",
        name.path,
        f"reads {name}, which changed while the task ran. Either the program changed it without "
        "rt.wait() or rt.acquire(), or the body wrote it although it is sl.In.",
    )


def changed_array(site: Site, name: Name) -> CheckError:
    return site.finding(
        "changed argument",
        name.path,
        f"was given {name}, which was then changed before a wait had handed it back: by the "
        "caller, or by code that did not declare it. Call rt.wait() on it first, or use "
        "rt.acquire(). A future's result() and rt.drain() hand nothing back.",
    )


def changed_object(site: Site, name: Name) -> CheckError:
    return site.finding(
        "changed argument",
        name.path,
        f"writes {name}, and the caller changed it without waiting for the task. Wait first.",
    )


def unwritten(site: Site, name: Name, where: str, or_read: bool) -> CheckError:
    fault = "left unwritten, or computed from what was there," if or_read else "did not write"
    return site.finding(
        "unwritten output",
        name.path,
        f"{fault} {where} of {name}, which is sl.Out. An sl.Out array is to be fully written, and "
        "not read. Declare it as sl.InOut, or pass a smaller view.",
    )


def read_output(site: Site, name: Name, effect: str) -> CheckError:
    return site.finding(
        "read output",
        name.path,
        f"read {name} before writing it, although it is sl.Out: {effect}. "
        "Declare it as sl.InOut, or set it first.",
    )


def misused_reduction(site: Site, name: Name, effect: str) -> CheckError:
    return site.finding(
        "misused reduction",
        name.path,
        f"does more with {name} than accumulate into it: {effect}. As sl.Reduce it is a private "
        "copy that starts from the identity, and is combined afterwards by the mode's operator. "
        "Update it only with that operator, or declare it as sl.InOut.",
    )


def disagreement(site: Site, name: Name, first: str, second: str, how: str) -> CheckError:
    return site.finding(
        "disagreement",
        name.path or "return",
        f"has implementations that disagree on {name}: between {first} and {second}, {how}",
    )


def lost_write(site: Site, name: Name) -> CheckError:
    return site.finding(
        "unwritten output",
        name.path,
        f"did not write {name}: `{name.path} = ...` only gives that name to a new array. "
        f"Write `{name.path}[...] = ...`.",
    )
