"""Replays a Paje file into containers, states, links, variables and events.

StarPU does not sort its lines, so changes are collected first and put in order at the end.
"""

import io
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from starloom.trace.errors import TraceError
from starloom.trace.paje_names import SIGNATURE, unescaped
from starloom.trace.readers.building import Numbering, Rows, scaled
from starloom.trace.source import Source
from starloom.trace.windows import START, STOP

MAX_LINE_CHARACTERS = 1 << 24

_FIELD = re.compile(r'"([^"]*)"|(#.*)|(\S+)')
_OLD_NAMES = {
    "ContainerType": "Type",
    "EntityType": "Type",
    "SourceContainer": "StartContainer",
    "DestContainer": "EndContainer",
}
Fields = dict[str, str]
_Change = tuple[int, int, float]  # of a variable: the time, the sign or 0 to set it, and the amount

_STATE_CHANGES = {"SetState": 0, "PushState": 1, "PopState": 2, "ResetState": 3}
_SET, _PUSH, _POP, _RESET = _STATE_CHANGES.values()
_VARIABLE_CHANGES = {"SetVariable": 0, "AddVariable": 1, "SubVariable": -1}
_STARPU_TYPES = frozenset(("Worker State", "MPI Program"))
_TASK_FIELDS = ("JobId", "Size", "Footprint", "Priority", "GFlop")


class Lines:
    """Yields each event's kind and fields, as the file's own header defines them."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.number = 0
        self.definitions: dict[str, tuple[str, list[str]]] = {}
        self.last = False  # whether this line lacks its line break, and so may be cut short
        self.truncated = False

    def __iter__(self) -> Iterator[tuple[str, dict[str, str]]]:
        defining: list[str] | None = None
        for line in self._lines():
            self.number += 1
            if '"' in line or "#" in line:
                words = [a or b for a, comment, b in _FIELD.findall(line) if not comment]
            else:
                words = line.split()
            if not words:
                continue
            if words[0].startswith("%"):
                defining = self._define(" ".join(words)[1:].split(), defining)
                continue
            kind, names = self.definitions.get(words[0], ("", None))
            if names is None:
                self.refuse(f"event {words[0][:20]!r} is not defined in the header")
            elif len(words) <= len(names) or (self.last and line.count('"') % 2):
                self.refuse(f"{kind} needs {len(names)} fields, and has {len(words) - 1}")
            else:
                yield kind, dict(zip(names, words[1:], strict=False))
        self.truncated |= defining is not None or self._source.cut_short

    def refuse(self, why: str) -> None:
        if not self.last:
            raise TraceError(f"{self._source.path}, line {self.number}: {why}.")
        self.truncated = True

    def _define(self, words: list[str], defining: list[str] | None) -> list[str] | None:
        if words[:1] == ["EndEventDef"]:
            return None
        if words[:1] == ["EventDef"] and len(words) >= 3:
            defining = []
            self.definitions[words[2]] = words[1].removeprefix("Paje"), defining
        elif words and defining is not None:
            defining.append(_OLD_NAMES.get(words[0], words[0]))
        elif words:
            self.refuse("a field is defined outside %EventDef")
        return defining

    def _lines(self) -> Iterator[str]:
        rest, newlines = "", io.IncrementalNewlineDecoder(None, translate=True)
        for text in self._source.text():
            *lines, rest = (rest + newlines.decode(text)).split("\n")
            yield from lines
            if len(rest) > MAX_LINE_CHARACTERS:
                self.number += 1
                self.refuse("the line is longer than 16 MiB")
        self.last = not newlines.decode("", final=True)  # it holds back a final carriage return
        yield rest


@dataclass(eq=False)
class Container:
    name: str
    type: str
    parent: "Container | None" = None
    end: int | None = None


@dataclass
class Link:
    type: str  # its alias
    value: str
    tag: str | None = None
    start: tuple[int, Container] | None = None
    end: tuple[int, Container] | None = None


class State(NamedTuple):
    start: int
    end: int
    depth: int
    value: int  # in `Entities.values`
    task: int  # in `Entities.tasks`, or -1


class Entities:
    def __init__(self, source: Source) -> None:
        self.type_names: dict[str, str] = {}
        self.containers = [Container("0", "0")]
        self.values = Numbering[tuple[str, str]]()  # type and value, as written
        self.tasks: list[str] = []  # the task fields of a StarPU state, joined to save memory
        self.links: list[Link] = []
        self.events: dict[tuple[Container, str], list[State]] = defaultdict(list)
        self.states: dict[tuple[Container, str], Rows] = defaultdict(
            lambda: Rows("time", "change", "value", "task")
        )
        self.variables: dict[tuple[Container, str], list[_Change]] = defaultdict(list)
        self.from_starpu = False
        self.first = self.last = 0
        self._escaped = SIGNATURE in source.head_text
        self._aliases = {"0": self.containers[0]}
        self._type_aliases: dict[str, str] = {}
        self.defined_values: dict[tuple[str, str], str] = {}
        self._half_links: dict[tuple[str, str, str], Link] = {}

        lines = Lines(source)
        ends_mid_line = ends_with_stop = False
        for kind, fields in lines:
            ends_mid_line = lines.last and kind != "DestroyContainer"
            ends_with_stop = fields.get("Value") == STOP
            try:
                self._apply(kind, fields)
            except KeyError as error:
                lines.refuse(f"{kind} has no field {error}")
            except (ValueError, ArithmeticError) as error:
                lines.refuse(str(error)[:200])
        self.definitions = len(lines.definitions)
        # The format has no end mark. But StarPU destroys its threads, and Starloom its root.
        destroyed = "MPI Program" if self._escaped else "Thread"
        left = any(each.type == destroyed and each.end is None for each in self.containers)
        # A program that stops profiling and exits leaves its threads as they were.
        stopped = self._last_switches() == {STOP}
        cut = (left and not stopped) or (ends_mid_line and not (stopped and ends_with_stop))
        self.truncated = lines.truncated or (self.from_starpu and cut)

    def _last_switches(self) -> set[str]:
        names = self.value_names()
        return {
            max(switches)[1]
            for events in self.events.values()
            if (
                switches := [
                    (e.start, names[e.value]) for e in events if names[e.value] in (START, STOP)
                ]
            )
        }

    def text(self, written: str) -> str:
        return unescaped(written) if self._escaped else written

    def value_names(self) -> list[str]:
        return [self.text(self.defined_values.get(key, key[1])) for key in self.values]

    def replay_states(self, container: Container, kind: str) -> Iterator[State]:
        changes = self.states[container, kind].columns()
        order = np.argsort(changes["time"], kind="stable")
        stack: list[tuple[int, int, int]] = []
        rows = np.stack(list(changes.values()), axis=1)[order]
        end = self.last if container.end is None else container.end
        rows = rows[rows[:, 0] <= end]
        if not self.truncated:  # else nothing says when the open states end
            rows = np.append(rows, [[end, _RESET, 0, 0]], axis=0)
        for row in rows:
            time, change, value, task = row.tolist()
            keep = len(stack) if change == _PUSH else len(stack) - 1 if change == _POP else 0
            while len(stack) > max(keep, 0):
                start, *what = stack.pop()
                yield State(start, time, len(stack), *what)
            if change in (_SET, _PUSH):
                stack.append((time, value, task))

    def replay_variable(self, container: Container, kind: str) -> dict[int, float]:
        value = 0.0
        values = {}
        for time, sign, amount in sorted(self.variables[container, kind], key=lambda c: c[0]):
            values[time] = value = value + sign * amount if sign else amount
        return values

    def _apply(self, kind: str, fields: Fields) -> None:
        if kind.startswith("Define"):
            self._define(kind, fields)
            return
        # The format has no unit. StarPU writes milliseconds, and other tools seconds.
        time = scaled(fields["Time"], 6 if self.from_starpu else 9)
        self.first, self.last = min(self.first, time), max(self.last, time)
        of_type = self._type_aliases.get(fields["Type"], fields["Type"])
        if kind == "DestroyContainer":
            self._container(fields["Name"]).end = time
            return
        where = self._container(fields["Container"])
        if kind in _STATE_CHANGES:
            task = -1
            if "JobId" in fields and "Footprint" in fields:
                task = len(self.tasks)
                self.tasks.append("\n".join([fields.get(name, "") for name in _TASK_FIELDS]))
            value = self.values[of_type, fields.get("Value", "")]
            self.states[where, of_type].add(time, _STATE_CHANGES[kind], value, task)
        elif kind in _VARIABLE_CHANGES:
            change = time, _VARIABLE_CHANGES[kind], float(fields["Value"])
            self.variables[where, of_type].append(change)
        elif kind == "NewEvent":
            value = self.values[of_type, fields["Value"]]
            self.events[where, of_type].append(State(time, time, 0, value, -1))
        elif kind in ("StartLink", "EndLink"):
            self._link(kind == "StartLink", time, of_type, fields)
        elif kind == "CreateContainer":
            name = self.text(fields["Name"])
            self.containers.append(Container(name, self.type_names.get(of_type, of_type), where))
            self._aliases[fields.get("Alias", fields["Name"])] = self.containers[-1]
            self._aliases.setdefault(fields["Name"], self.containers[-1])
        else:
            raise ValueError(f"Paje has no event named Paje{kind}")

    def _define(self, kind: str, fields: Fields) -> None:
        name = fields["Name"]
        alias = fields.get("Alias", name)
        if kind == "DefineEntityValue":
            of_type = self._type_aliases.get(fields["Type"], fields["Type"])
            self.defined_values[of_type, alias] = name
        else:
            self.type_names[alias] = self.text(name)
            self._type_aliases[alias] = alias
            self._type_aliases.setdefault(name, alias)
            self.from_starpu |= name in _STARPU_TYPES

    def _container(self, alias: str) -> Container:
        if alias not in self._aliases:
            # StarPU uses some containers that it never creates, and spells `00_mpict` as `0_mpict`.
            if not self.from_starpu:
                raise ValueError(f"the container {alias!r} was never created")
            self._aliases[alias] = Container(alias, "")
        return self._aliases[alias]

    def _link(self, starts: bool, time: int, of_type: str, fields: Fields) -> None:
        key = of_type, fields["Container"], fields["Key"]
        point = time, self._container(fields["StartContainer" if starts else "EndContainer"])
        link = self._half_links.pop(key, None)
        if link is None or (link.start if starts else link.end):
            link = self._half_links[key] = Link(of_type, fields.get("Size") or fields["Value"])
            self.links.append(link)
        if starts:
            link.start, link.tag = point, fields.get("MPITAG")
        else:
            link.end = point
