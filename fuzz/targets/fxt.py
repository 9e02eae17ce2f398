"""StarPU's raw traces. An input is text, a line for each event: its code, time and parameters."""

import struct
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from starloom.trace.readers import fxt_codes
from targets.case import NEXT_FILE, Case, shared_files
from targets.traces import check_trace

MUTATE_AS_TEXT = True
_READ = {code for code in vars(fxt_codes).values() if isinstance(code, int)}
_READ |= {0x5107, 0x5108, 0x5118, 0x5119}  # some of the workers' states
_RANK = """\
5100 1000 256 0 0 0 0 1 77
5100 1001 257 1 0 1 0 1 78
5122 1002 1
5101 1003 77
5201 1010 {rank} 2
5203 1020 {rank} 2 99 1020 77
517c 1030 4096 64 0 0
511d 1031 4096 "tile"
511a 1100 1 -1 -1 1 5 0 77
511a 1110 2 -1 -1 2 0 0 77
512b 1111 1 77 "gemm"
511c 1112 2 77 "potrf"
512f 1113 1 12 "main.c"
5113 1114 1 2
5104 1120 1
5105 1130 1
5102 1200 1 0 0 0
511b 1201 1 4096 0 3
513e 1202 0 0 0 1000 0 0 1
5103 1900 1 64 43981 0 77
5118 1950 77
5205 {sent} 0 {peer} 7 64 1
5133 2000 0 1 64 1 0 4096
5134 2100 0 1 64 1
521b 2200 {peer} 7 2
5102 2300 2 0 1 0
511b 2301 2 4096 0 1
5103 2900 2 64 43981 1 78
5119 2950 77
5203 3000 {rank} 2 99 3000 77"""


def check(case: Case) -> bool:
    return check_trace(case, case.write_each(encode))


def seeds(folder: Path) -> Iterator[bytes]:
    ranks = [_RANK.format(rank=r, peer=1 - r, sent=1960 + 400 * r).encode() for r in range(2)]
    yield ranks[0]
    yield NEXT_FILE.join(ranks)
    for case in ("opencl_vectors", "mpi2_cholesky_v13", "mpi2_cholesky_master"):
        if files := list(shared_files(f"starpu/fxt/{case}/prof_file*")):
            yield NEXT_FILE.join(b"\n".join(_first_events(file)) for file in files)


def encode(text: bytes) -> bytes:
    events = bytearray()
    for line in text.split(b"\n"):
        with suppress(ValueError, struct.error):
            code, time, *parameters = line.split()
            body = b"".join(map(_parameter, parameters))
            events += (
                _parameter(time)
                + struct.pack("<QQ", 0, int(code, 16) << 8 | len(body) // 8 + 1)
                + body
            )
    return struct.pack(">I", 2) + struct.pack("<QQQQ", 16, 1, 16 + len(events), 0x201) + events


def _parameter(word: bytes) -> bytes:
    if word.startswith(b'"'):
        return word[1:-1] + bytes(-len(word[1:-1]) % 8)
    return (int(word) % 2**64).to_bytes(8, "little")


def _first_events(file: bytes) -> Iterator[bytes]:
    at, seen = 4, Counter()
    while (block := struct.unpack_from("<QQ", file, at))[1] != 0x201:
        at += block[0]
    at, end = at + 16, at + block[0]
    while at < end:
        time, _, word = struct.unpack_from("<QQQ", file, at)
        code, count = word >> 8, (word & 0xFF) - 1
        seen[code] += 1
        if code in _READ and seen[code] <= 3:
            numbers = (time, *struct.unpack_from(f"<{count}q", file, at + 24))
            yield b" ".join([b"%x" % code, *(b"%d" % number for number in numbers)])
        at += 24 + 8 * count
