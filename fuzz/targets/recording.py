"""Our own traces. An input is text, a line for each record, and is given checksums and packed."""

import json
import re
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

import starloom as sl
from starloom.trace.recording import _native, layout
from starloom.trace.recording.container import read_file
from starloom.trace.recording.writer import Writer
from targets.case import NEXT_FILE, Case
from targets.traces import check_trace

MUTATE_AS_TEXT = True
_RECORDS = dict(layout.RECORDS.values())
_DECLARED = ("worker", "memory", "entry", "way", "site", "metric", "mark", "track")
_LINK = sl.Link(1e-5, 1e6)


def check(case: Case) -> bool:
    return check_trace(case, case.write_each(encode))


def seeds(folder: Path) -> Iterator[bytes]:
    yield from replayable(folder)
    yield NEXT_FILE.join(decode(path) for path in ranks(folder / "ranks"))
    with sl.Runtime(simulate=sl.Machine(1, nodes=2, network=_LINK), trace=folder / "nodes"):
        first, second = (sl.empty(100, "f8", owner=node) for node in range(2))
        _task("fill", sl.Out)(first)
        _task("copy", sl.In, sl.Out)(first, second)
    yield decode(*(folder / "nodes").iterdir())


def replayable(folder: Path) -> Iterator[bytes]:
    devices = [sl.MachineDevice("cuda", f"cuda{n}", _LINK, _LINK, 2000) for n in range(2)]
    machine = sl.Machine(1, devices, {("cuda0", "cuda1"): _LINK})
    for name, options in (("real", {"cpus": 2, "cuda": 0}), ("simulated", {"simulate": machine})):
        with sl.Runtime(trace=folder / name, **options) as rt:
            _program(rt)
        yield decode(*(folder / name).iterdir())
    yield decode(*(folder / name).iterdir()).replace(b'"simulated":true', b'"simulated":false')


def _task(name: str, *modes: object, on: str | tuple[str, ...] = "cpu") -> sl.Task:
    def body(*arrays: object) -> None:
        pass

    return sl.task(body, name=name, on=on, modes=dict(enumerate(modes)), cost=0.01, flops=1e6)


def _program(rt: sl.Runtime) -> None:
    a, b, c = (np.zeros(100) for _ in range(3))
    update = _task("update", sl.In, sl.InOut, on=("cpu", "cuda"))
    with sl.region("start"):
        first = _task("fill", sl.Out)(a)
    for source, target in ((a, b), (a, c), (b, c), (a[:50], b[25:75]), (c, np.zeros(100))):
        update(source, target)
    _task("add", sl.Reduce).options(after=[first], priority=2)(c).result()
    _task("shuffle", sl.Commute)(b)
    with rt.acquire(b, sl.In):
        pass
    rt.wait(c)
    rt.drain()


def ranks(folder: Path) -> list[Path]:
    for rank in range(2):
        with Writer(folder, rank, 2, "run") as file:
            file.workers([("cpu0", "cpu", 0), ("cuda0", "cuda", 1)])
            file.memories([("host", None), ("cuda0", 4096)])
            sizes = {"footprint": "float64[8]", "bytes": 64, "flops": 1e6}
            file.declare("entry", id=1, name="step", implementation="step", **sizes)
            file.metric(0, "energy", "J")
            tasks = np.zeros(3, layout.RECORDS["tasks"][1])
            tasks["id"], tasks["entry"], tasks["worker"] = (1, 3, 5), 1, (0, 1, 0)
            for name, delay in (("submitted", 0), ("ready", 5), ("taken", 9), ("start", 10)):
                tasks[name] = np.array([1000, 3000, 5000]) + delay
            tasks["end"] = tasks["start"] + 900
            file.write_records("tasks", tasks)
            file.write_records("metrics", layout.packer("metrics").pack(1, 0, 0, 2.5))
            for index, time in enumerate((500, 9000)):
                file.sync(index, time + 7 * rank, time)
                file.track("power", "W", time, 40.0)
                file.memory_used(1, time, 64)
            file.sent(1 - rank, 7, 64, 2000 + 2000 * rank, task=2)
            file.received(1 - rank, 7, 64, 4500 - 2600 * rank, task=4)
            file.transfer(0, 1, 64, 2500, 2900, task=3)
            file.eviction(1, 64, 4000, True)
    return sorted(folder.iterdir())


def decode(path: Path) -> bytes:
    file = read_file(path)
    objects = [("HEAD", file.header | {"metadata": file.metadata, "host": "node", "program": "a"})]
    objects += [("DECL", item) for what in _DECLARED for item in file.declared(what).values()]
    lines = [f"{tag} {json.dumps(value, separators=(',', ':'))}" for tag, value in objects]
    for kind, (tag, _) in layout.RECORDS.items():
        lines += [" ".join([tag.decode(), *map(str, row)]) for row in file.records(kind).tolist()]
    return "\n".join([*lines, "DONE"]).encode()


def encode(text: bytes) -> bytes:
    lines = defaultdict(list)
    for line in text.split(b"\n"):
        if re.match(rb"[A-Z]{4}", line):
            lines[line[:4]].append(line[5:])
    chunks = [layout.PREAMBLE.pack(layout.MAGIC, layout.VERSION)]
    for tag in sorted(lines, key=lambda tag: tag == layout.END):
        if tag in _RECORDS:
            payloads = [_packed(_RECORDS[tag], lines[tag])]
        else:
            payloads = [b"[%s]" % line if tag == b"DECL" else line for line in lines[tag]]
        chunks += [layout.CHUNK.pack(tag, len(p), zlib.crc32(p)) + p for p in payloads]
    return b"".join(chunks)


def _packed(record: np.dtype, lines: list[bytes]) -> bytes:
    raw = bytearray()
    for words in map(bytes.split, lines):
        with suppress(ValueError):
            raw += b"".join(_field(record[n], w) for n, w in zip(record.names, words, strict=True))
    room = np.empty(len(raw) // 4 * 5, np.uint8)
    return room[: _native.pack_into(np.frombuffer(raw, np.uint8), record.itemsize, room)].tobytes()


def _field(kind: np.dtype, word: bytes) -> bytes:
    if kind.kind != "f":
        return (int(word) % 256**kind.itemsize).to_bytes(kind.itemsize, "little")
    with np.errstate(over="ignore"):
        return kind.type(float(word)).tobytes()
