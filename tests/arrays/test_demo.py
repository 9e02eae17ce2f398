import json

import numpy
import pytest
from typer.testing import CliRunner

from starloom.arrays import demo
from starloom.cli.commands import app


@pytest.mark.parametrize("name", ["heat", "waves", "fractal"])
def test_a_demo_agrees_with_numpy(name, quiet):
    done = CliRunner().invoke(app, ["demo", name, "--n", "80", "--steps", "5", "--json"])
    assert done.exit_code == 0, done.output
    assert json.loads(done.stdout)["passed"] is True


def test_a_difference_is_noticed():
    outcome = demo.compare(lambda np, n, steps: numpy.full(n, np is numpy), object(), 3, 1)
    assert not outcome.is_identical
