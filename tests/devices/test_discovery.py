import json

import pytest
from device_tasks import require
from typer.testing import CliRunner

import starloom as sl
from starloom.cli import app
from starloom.devices import discovery


def test_a_missing_library_names_the_extra(monkeypatch):
    monkeypatch.setattr(discovery, "find_spec", lambda name: None)
    with pytest.raises(RuntimeError, match=r"PyOpenCL is not installed.*\[opencl\]"):
        sl.Runtime(opencl=1)
    missing = json.loads(CliRunner().invoke(app, ["info", "--json"]).stdout)["missing"]
    assert "[cuda]" in next(entry["remedy"] for entry in missing if entry["what"] == "cuda")


def test_an_opencl_device_that_is_the_cpu_is_used_only_on_request(monkeypatch):
    count = require("opencl")
    monkeypatch.setattr(discovery, "_has_driver", lambda: True)
    assert all(device.used_by_default for device in discovery.select(0, None))
    assert len(discovery.select(0, count)) == count
    with pytest.raises(RuntimeError, match=f"more than the {count}"):
        sl.Runtime(opencl=count + 1)
    listed = json.loads(CliRunner().invoke(app, ["info", "--json"]).stdout)["devices"]
    assert sum(device["kind"] == "opencl" for device in listed) == count


@pytest.mark.parametrize(
    "options", [{"cpus": 0, "cuda": 0, "opencl": 0}, {"opencl": -1}, {"device_memory": 0}]
)
def test_bad_counts_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        sl.Runtime(**options)
