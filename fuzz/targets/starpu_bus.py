"""A host's StarPU files as a machine. An input is its three bus files and one model."""

from collections.abc import Iterator
from pathlib import Path

import starloom as sl
from targets.case import NEXT_FILE, Case, attempt, fixture, shared_files
from targets.machine import check_machine

MUTATE_AS_TEXT = True
_SUFFIXES = ("config", "bandwidth", "latency")


def check(case: Case) -> bool:
    names = [*(f"bus/host.{suffix}" for suffix in _SUFFIXES), "models/gemm.host"]
    for name, content in zip(names, [*case.data.split(NEXT_FILE), b"", b"", b""], strict=False):
        case.write(name, content)
    found = []

    def read() -> None:
        found.append(sl.Machine.from_starpu(case.folder / "models", case.folder / "bus", "host"))
        found[0].has_cost("gemm", 0)

    return attempt(read) and check_machine(case, found[0])


def seeds(folder: Path) -> Iterator[bytes]:
    model = fixture("models/samples/axpy.box")
    counts = b"4 # Number of CPUs\n1 # Number of NUMA nodes\n2 # Number of CUDA devices"
    rates = b"0 6000 5000 nan\n6100 0 3000 nan\n5100 3000 0 nan\nnan nan nan nan"
    yield NEXT_FILE.join([counts, rates, rates.replace(b"00", b""), model])
    for host in ("hannibal", "node0"):
        if files := [
            f for suffix in _SUFFIXES for f in shared_files(f"starpu/bus/{host}.{suffix}")
        ]:
            yield NEXT_FILE.join([*files, model])
