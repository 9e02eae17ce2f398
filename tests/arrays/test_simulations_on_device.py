"""The programs that the GPU benchmark times must keep their fields on the device."""

import runpy
import sys
import warnings
from unittest import mock

import numpy
import pytest
from arrays.on_devices import forced, moved
from arrays.random_programs import tiny_tiles
from device_tasks import require
from support import ROOT

import starloom.numpy

SIZES = {"convection": 48, "dendrite": 48, "euler": 48, "fdtd": 32}
SIZES |= {"lattice_boltzmann": 64, "shallow_water": 48}
STEPS = 5


def run(name, module, *arguments):
    names = runpy.run_path(str(ROOT / "benchmarks" / "simulations" / f"{name}.py"))
    main = names["main"]
    main.__globals__["np"] = module
    with mock.patch.object(sys, "argv", [name, "--size", str(SIZES[name]), *map(str, arguments)]):
        main()


@pytest.mark.thorough
@pytest.mark.parametrize("name", SIZES)
def test_a_step_on_cuda_moves_no_field(name, tmp_path):
    """With small tiles, these sizes take the paths that large ones do."""
    require("cuda")
    field = 8 * SIZES[name] ** (3 if name == "fdtd" else 2)
    run(name, numpy, "--steps", STEPS, "--save", tmp_path / "plain.npz")
    limits = tiny_tiles(smallest=128, block=128, tile=512, window=1024)
    with limits, forced("cuda"), warnings.catch_warnings(action="ignore"):
        run(name, starloom.numpy, "--steps", STEPS, "--save", tmp_path / "ours.npz")
        totals = [moved()]
        for steps in (STEPS, 2 * STEPS):
            run(name, starloom.numpy, "--steps", steps)
            totals.append(moved())
    uploaded, downloaded = numpy.diff(totals, 2, axis=0)[0] / STEPS / field
    assert uploaded < 0.2 + (name == "dendrite")  # its noise comes from the host's generator
    assert downloaded < 0.2
    with numpy.load(tmp_path / "ours.npz") as ours, numpy.load(tmp_path / "plain.npz") as plain:
        for key, expected in plain.items():
            numpy.testing.assert_allclose(ours[key], expected, atol=1e-9 * abs(expected).max())
