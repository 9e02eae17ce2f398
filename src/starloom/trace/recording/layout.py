"""The bytes of a trace file, as docs/reference/trace-format.md describes them."""

import struct

import numpy as np

MAGIC = b"\x89SLTRACE"
VERSION = 1
PREAMBLE = struct.Struct("<8sI")  # magic, version
CHUNK = struct.Struct("<4sII")  # tag, length of the payload, its CRC-32
MAX_CHUNK_BYTES = 16 << 20  # of records, before packing; a JSON chunk may be longer

HEADER, DECLARATIONS, END = b"HEAD", b"DECL", b"DONE"

FILE_NAME = r"run(?P<number>\d+)-(?P<token>[0-9a-f]{8})-rank(?P<rank>\d+)\.sltrace"

PROGRAM = 0xFFFFFFFF  # the thread number of whatever is not a worker
UNKNOWN_TIME = -(2**63)

IN, OUT, INOUT, COMMUTE, REDUCE, AFTER = range(6)
OUTCOME, DRAIN, HAND_BACK, FREE = range(5, 9)  # requests; 0 to 4 are the modes
RAN, FAILED, SKIPPED, CANCELLED, INTERNAL = range(5)
NEEDS_GIL, ESTIMATED, SERIAL = 1, 2, 4
IDLE, GIL_WAIT, TRANSFER_WAIT, HELD_BACK, PROGRAM_WAIT = range(5)


def _record(fields: str) -> np.dtype[np.void]:
    pairs = (field.split(":") for field in fields.split())
    return np.dtype([(name, f"<{code}") for name, code in pairs])


# A flush writes the kinds in this order, so a file that is cut holds what its tasks refer to.
RECORDS: dict[str, tuple[bytes, np.dtype[np.void]]] = {
    "regions": (b"REGN", _record("region:u4 zero:u4 bytes:i8")),
    "overlaps": (b"OVLP", _record("first:u4 second:u4")),
    "accesses": (b"ACCS", _record("task_and_mode:u8 value:u4")),
    "undeclared": (b"UNDC", _record("task:u8 region:u4 awaited:u4")),
    "requests": (b"RQST", _record("time:i8 next_and_what:u8 value:u4")),
    "syncs": (b"SYNC", _record("index:i8 time:i8 reference:i8")),
    "tasks": (
        b"TASK",
        _record(
            "id:u8 submitted:i8 ready:i8 taken:i8 start:i8 end:i8 priority:i8 predicted_s:f4 "
            "cpu_s:f4 entry:u4 site:u4 sleeps:u4 worker:u2 outcome:u1 flags:u1"
        ),
    ),
    "waits": (b"WAIT", _record("start:i8 end:i8 thread:u4 what:u4")),
    "metrics": (b"METR", _record("task:u8 metric:u4 zero:u4 value:f8")),
    "transfers": (b"XFER", _record("start:i8 end:i8 bytes:i8 task:u8 source:u4 target:u4")),
    "evictions": (b"EVIC", _record("time:i8 bytes:i8 memory:u4 written_back:u4")),
    "marks": (b"MARK", _record("start:i8 end:i8 name:u4 thread:u4")),
    "sends": (b"SEND", _record("time:i8 bytes:i8 task:u8 tag:i8 peer:i8")),
    "receives": (b"RECV", _record("time:i8 bytes:i8 task:u8 tag:i8 peer:i8")),
    "samples": (b"SMPL", _record("time:i8 value:f8 track:u4 zero:u4")),
}


def packer(kind: str) -> struct.Struct:
    """Packs one record from its fields."""
    codes = {"u1": "B", "u2": "H", "u4": "I", "u8": "Q", "i8": "q", "f4": "f", "f8": "d"}
    record = RECORDS[kind][1]
    return struct.Struct("<" + "".join(codes[record[name].str[1:]] for name in record.names or ()))
