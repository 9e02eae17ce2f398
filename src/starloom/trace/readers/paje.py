"""Paje files. StarPU's containers and states have their own meaning, and others a general one."""

import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

from starloom.trace.arrays import NOWHERE, null_if_negative
from starloom.trace.model import Metadata, Note, Trace
from starloom.trace.paje_names import COPY_LINKS, SIGNATURE, SIMULATED, WORKER_STATES, state_name
from starloom.trace.readers.building import Numbering, Rows
from starloom.trace.readers.paje_entities import Container, Entities, Link, State
from starloom.trace.schemas import COMMUNICATOR, HOST, SUBMITTER
from starloom.trace.source import Source
from starloom.trace.windows import STOP, between_pauses

_RANK = re.compile(r"(\d{1,7})_")
_NAMED_RANK = re.compile(r"(?i)(?:mpi[-_ ]?)?rank[-_ ]?(\d{1,7})")
_MEMORY = re.compile(r"MEM[A-Z]{1,20}(\d{1,9})$")
_UNIT = re.compile(r"(.*) \(([^()]*)\)", re.DOTALL)
_THREADS = {"User Thread State": SUBMITTER, "Communication Thread State": COMMUNICATOR}
_DERIVED = ("bwi_mpi", "bwo_mpi")  # StarPU gets them wrong, and `bandwidth` has them right


def recognises(source: Source) -> bool:
    return bool(re.search(r"(^|[\r\n])[^\S\r\n]*%\s*EventDef\s+Paje", source.head_text))


def read(source: Source) -> Trace:
    entities = Entities(source)
    tables = _Tables(entities)
    notes = [source.truncation()] if entities.truncated else []
    if not entities.from_starpu:
        message = f"{source.path} is not StarPU's, so its times are taken to be in seconds."
        notes.append(Note("unit", message))
    metadata = Metadata(
        "paje",
        ranks=tuple(sorted(tables.ranks)) or (0,),
        start_ns=entities.first,
        simulated=SIMULATED in source.head_text,
        extra={
            "event_definitions": entities.definitions,
            "entities": dict(+tables.counts),
            "from_starpu": entities.from_starpu,
            # What Starloom wrote in StarPU's words may be from any tool.
            "tool": "starpu"
            if entities.from_starpu and SIGNATURE not in source.head_text
            else None,
        },
    )
    return Trace(metadata, notes, **tables.finish())


def _whole(text: str | None, base: int = 10) -> int | None:
    try:
        number = int(text or "", base)
    except ValueError:
        return None
    return number if -(1 << 63) <= number < (1 << 63) * (1 + (base == 16)) else None


def _real(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return 0.0


class _Tables:
    def __init__(self, entities: Entities) -> None:
        self._entities = entities
        self._names = entities.value_names()
        self._keys = list(entities.values)
        self._state_names, self._texts = Numbering[str](), Numbering[str]()
        self._rows: dict[str, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
        self._states = Rows("rank", "worker", "state", "start", "end")
        self._marks = Rows("rank", "name", "start", "end", "thread", "category", "worker")
        self._workers: dict[Container, int] = {}
        self._memories: dict[Container, int] = {}
        self._lowest_rank: int | None = None
        self._ids: set[tuple[int, int | None]] = set()
        self.ranks: set[int] = set()
        self.counts = Counter(Container=len(entities.containers))

        self._numbers: dict[Container, int] = {}
        if entities.from_starpu:
            self._add_starpu_containers()
        else:
            self._add_any_containers()
        self._stops: dict[int, list[int]] = {}
        if entities.from_starpu:
            self._add_windows()
        for container, kind in entities.states:
            add = self._state_handler(container, kind)
            for state in entities.replay_states(container, kind):
                self.counts["State"] += 1
                add(state)
        for link in entities.links:
            self._add_link(link)
        for container, kind in entities.variables:
            self._add_variable(container, kind)
        for (container, kind), events in entities.events.items():
            self.counts["Event"] += len(events)
            for event in events:
                self._add_mark(container, kind, event)

    def finish(self) -> dict[str, Any]:
        states, marks = self._states.columns(), self._marks.columns()
        states["state"] = self._state_names.column(states["state"])
        marks |= {name: self._texts.column(marks[name]) for name in ("name", "thread", "category")}
        marks["worker"] = null_if_negative(marks["worker"])
        return {**self._rows, "states": states, "marks": marks}

    def _add(self, table: str, **row: Any) -> None:
        for name, value in row.items():
            self._rows[table][name].append(value)

    def _rank(self, container: Container) -> int:
        if self._entities.from_starpu:
            prefix = _RANK.match(container.name)
            rank = int(prefix[1]) if prefix else self._lowest_rank or 0
            if self._lowest_rank is None or rank < self._lowest_rank:
                self._lowest_rank = rank
        else:
            rank = self._numbers.get(container, min(self.ranks, default=0))
        self.ranks.add(rank)
        return rank

    def _own_name(self, container: Container) -> str:
        prefix = _RANK.match(container.name) if self._entities.from_starpu else None
        return container.name[prefix.end() :] if prefix else container.name

    def _memory(self, container: Container | None) -> int:
        """Each container is known after its parent, so no chain of them is walked twice."""
        if container is None:
            return HOST
        if container not in self._memories:
            found = _MEMORY.search(container.name)
            self._memories[container] = int(found[1]) if found else self._memory(container.parent)
        return self._memories[container]

    def _add_starpu_containers(self) -> None:
        counts = Counter[int]()
        for container in self._entities.containers:
            memory = self._memory(container)
            if container.type not in ("Program", "Memory Node", "Worker"):
                continue
            rank, name = self._rank(container), self._own_name(container)
            if container.type == "Memory Node":
                self._add("memories", rank=rank, memory=memory, name=name)
            elif container.type == "Worker":
                self._workers[container] = worker = counts[rank]
                counts[rank] += 1
                kind = re.sub(r"[\d_].*", "", name).lower()
                self._add("workers", rank=rank, worker=worker, name=name, kind=kind, memory=memory)

    def _add_windows(self) -> None:
        entities, of_rank = self._entities, defaultdict[int, list[tuple[int, str]]](list)
        for (container, _), events in entities.events.items():
            of_rank[self._rank(container)] += [(e.start, self._names[e.value]) for e in events]
        for rank, named in of_rank.items():
            self._stops[rank] = sorted(time for time, name in named if name == STOP)
            windows = between_pauses(named, entities.first, entities.last)
            for start, end in zip(windows["start"], windows["end"], strict=True):
                self._add("windows", rank=rank, start=start, end=end)

    def _add_any_containers(self) -> None:
        """Each container with states or links is a rank with one worker, and may say which."""
        active = {container for container, _ in self._entities.states}
        ends = (end for link in self._entities.links for end in (link.start, link.end))
        active.update(end[1] for end in ends if end)
        ranks = [container for container in self._entities.containers if container in active]
        said = [int(found[1]) for each in ranks if (found := _NAMED_RANK.fullmatch(each.name))]
        numbers = said if len(set(said)) == len(ranks) else range(len(ranks))
        for number, container in zip(numbers, ranks, strict=True):
            self._numbers[container], self._workers[container] = number, 0
            self._add("workers", rank=self._rank(container), worker=0, name=container.name)

    def _state_handler(self, container: Container, kind: str) -> Callable[[State], None]:
        rank, worker = self._rank(container), self._workers.get(container)
        type_name = self._entities.type_names.get(kind, kind)

        def general(state: State) -> None:
            if worker is None or self._entities.from_starpu:
                self._add_mark(container, kind, state)
            elif state.depth:
                self._add_mark(container, kind, state, worker)
            else:
                self._add_task(rank, worker, state)

        def of_thread(state: State) -> None:
            name = self._names[state.value]
            if not state.depth and state.end > state.start and name not in ("Overhead", "Nothing"):
                name = state_name(name) if name in WORKER_STATES.values() else name
                who = _THREADS.get(type_name, worker or 0)
                self._states.add(rank, who, self._state_names[name], state.start, state.end)

        def of_worker(state: State) -> None:
            is_defined = self._keys[state.value] in self._entities.defined_values
            if state.task != NOWHERE:
                self._add_task(rank, worker or 0, state)
            elif is_defined or self._names[state.value] in WORKER_STATES.values():
                of_thread(state)
            elif state.end > state.start:  # a task of a build that records no details
                self._add_task(rank, worker or 0, state)

        if not self._entities.from_starpu:
            return general
        if type_name == "Worker State" and worker is not None:
            return of_worker
        return of_thread if type_name in _THREADS else general

    def _add_task(self, rank: int, worker: int, state: State) -> None:
        details = "\n" * 4 if state.task == NOWHERE else self._entities.tasks[state.task]
        job, size, footprint, priority, gflop = details.split("\n")
        number = _whole(job.rpartition("_")[2])
        if number is None or (rank, number) in self._ids:
            number = -2 - len(self._ids) if self._entities.from_starpu else len(self._ids)
        self._ids.add((rank, number))
        # Nothing is recorded after a stop, so a task that was running then seems to last on.
        stops = self._stops.get(rank, [])
        at = bisect_right(stops, state.start)
        self._add(
            "tasks",
            rank=rank,
            id=number,
            name=self._names[state.value],
            worker=worker,
            start=state.start,
            end=min([state.end, *stops[at : at + 1]]),
            bytes=_whole(size),
            footprint=abs(_whole(footprint, 16) or 0) or None,
            priority=_whole(priority),
            flops=_real(gflop) * 1e9 or None,
        )

    def _add_mark(
        self, container: Container, kind: str, state: State, worker: int = NOWHERE
    ) -> None:
        texts = self._texts
        self._marks.add(
            self._rank(container),
            texts[self._names[state.value]],
            state.start,
            state.end,
            texts[self._own_name(container)],
            texts[self._entities.type_names.get(kind, kind)],
            worker,
        )

    def _add_link(self, link: Link) -> None:
        self.counts["Link"] += bool(link.start and link.end)
        size = _whole(link.value)
        if link.type == "MPIL" or not self._entities.from_starpu:
            self._add(
                "messages",
                from_rank=self._rank(link.start[1]) if link.start else None,
                to_rank=self._rank(link.end[1]) if link.end else None,
                sent=link.start[0] if link.start else None,
                received=link.end[0] if link.end else None,
                tag=_whole(link.tag),
                bytes=size,
            )
        elif link.type in COPY_LINKS and link.start and link.end:
            self._add(
                "transfers",
                rank=self._rank(link.start[1]),
                start=link.start[0],
                end=link.end[0],
                from_memory=self._memory(link.start[1]),
                to_memory=self._memory(link.end[1]),
                bytes=size,
                kind=COPY_LINKS[link.type],
            )

    def _add_variable(self, container: Container, kind: str) -> None:
        values = self._entities.replay_variable(container, kind)
        self.counts["Variable"] += len(values)
        if self._entities.from_starpu and kind in _DERIVED:
            return
        title = self._entities.type_names.get(kind, kind)
        name, unit = found.groups() if (found := _UNIT.fullmatch(title)) else (title, None)
        if container.type != "Program":
            name = f"{self._own_name(container)} {name}"
        rank = self._rank(container)
        for time, value in values.items():
            self._add("tracks", rank=rank, name=name, unit=unit or None, time=time, value=value)
