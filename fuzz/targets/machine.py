"""Machine files."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import starloom as sl
from targets.case import Case, attempt, fixture

MUTATE_AS_TEXT = True
_TERMS = b"""
[[cost]]
task = "gemm"
on = "opencl"
entries = [
    { arrays = ["float64[10,10]"], terms = { n = 10 }, seconds = 0.1 },
    { arrays = ["float64[20,20]"], terms = { n = 20 }, seconds = 0.3 },
    { arrays = ["float64[40,40]"], terms = { n = 40 }, seconds = 0.9 },
]
"""


def check(case: Case) -> bool:
    path = case.write("machine.toml")
    return attempt(sl.Machine.load, path) and check_machine(case, sl.Machine.load(path))


def check_machine(case: Case, machine: sl.Machine) -> bool:
    if case.one_in(2, "save"):
        machine.save(saved := case.folder / "saved.toml")
        again = sl.Machine.load(saved)
        assert (again.cpus, again.nodes, again.name) == (machine.cpus, machine.nodes, machine.name)
        assert [device.name for device in again.devices] == [d.name for d in machine.devices]
    attempt(_simulate, machine)
    return True


def _simulate(machine: sl.Machine) -> None:
    def body(a: sl.In, b: sl.InOut) -> None:
        pass

    gemm = sl.task(body, name="gemm", on=("cpu", "cuda", "opencl"))
    try:
        with sl.Runtime(simulate=machine) as rt:
            for size in (5, 30):
                a, b, c = (np.empty((size, 10)) for _ in range(3))
                for source, target in ((a, b), (a, c), (b, c)):
                    gemm(source, target)
    except (LookupError, MemoryError) as error:  # it has no time for the task, or no room
        if "gemm" not in str(error):
            raise
        return
    stats = rt.stats()
    assert stats.makespan_s >= 0
    json.dumps([stats.makespan_s, stats.joules], allow_nan=False)


def seeds(folder: Path) -> Iterator[bytes]:
    sample = fixture("simulation/samples/machine-v1.toml")
    yield sample
    yield sample.replace(b"nodes = 2", b"nodes = 1") + _TERMS
