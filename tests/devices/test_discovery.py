import json
from unittest import mock

import pytest
from device_tasks import first_cl_device, hide_device_libraries, require
from outside import module
from support import call
from typer.testing import CliRunner

import starloom as sl
from starloom.cli import app
from starloom.devices import built_in, discovery


def test_a_missing_library_names_the_extra(monkeypatch):
    hide_device_libraries(monkeypatch)
    with pytest.raises(RuntimeError, match=r"PyOpenCL is not installed.*\[opencl\]"):
        sl.Runtime(opencl=1)
    missing = json.loads(CliRunner().invoke(app, ["info", "--json"]).stdout)["missing"]
    assert "[cuda]" in next(entry["remedy"] for entry in missing if entry["what"] == "cuda")


def test_an_opencl_device_that_is_the_cpu_is_used_only_on_request(monkeypatch):
    count = require("opencl")
    monkeypatch.setattr(built_in, "_has_driver", lambda: True)
    gpus = sum(not device.is_cpu for device in sl.devices.find("opencl"))
    for asked, used in ((None, gpus), (count, count)):
        with sl.Runtime(1, cuda=0, opencl=asked) as rt:
            assert ("opencl" in rt.stats().tasks_by_device) == bool(used)
    with pytest.raises(RuntimeError, match=f"more than the {count}"):
        sl.Runtime(opencl=count + 1)
    listed = json.loads(CliRunner().invoke(app, ["info", "--json"]).stdout)["devices"]
    assert sum(device["kind"] == "opencl" for device in listed) == count


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cpus": 0, "cuda": 0, "opencl": 0}, "cpus must be"),
        ({"opencl": -1}, "opencl must be"),
        ({"device_memory": 0}, "device_memory must be"),
        ({"devices": {"toy": -1}}, "toy must be"),
        ({"devices": {"tpu": 0}}, "unknown device kind 'tpu'; choose from .*'toy'"),
        ({"devices": {"cpu": 1}}, "not a kind of accelerator"),
        ({"devices": {"cuda": 1}, "cuda": 0}, "given twice"),
        ({"devices": ["toy"]}, "must be a dict"),
    ],
)
def test_bad_counts_are_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sl.Runtime(**options)


@pytest.mark.parametrize(
    ("extensions", "refused"), [("cl_khr_fp16 cl_khr_fp64", ""), ("cl_khr_fp16", "dD")]
)
def test_an_opencl_device_with_no_double_precision_says_so(extensions, refused):
    require("opencl")
    from starloom.devices.opencl import OpenCLDevice

    class WithExtensions:
        def __getattr__(self, name):
            return extensions if name == "extensions" else getattr(first_cl_device(), name)

    assert OpenCLDevice(WithExtensions()).refused_dtypes == refused


def test_a_device_that_does_not_open_is_an_error_only_if_it_was_asked_for(monkeypatch):
    require("opencl")
    device = sl.devices.find("opencl")[0]
    monkeypatch.setattr(built_in, "_has_driver", lambda: True)
    monkeypatch.setattr(discovery, "_already_said", set())
    monkeypatch.setattr(device, "is_cpu", False)
    monkeypatch.setattr(device, "_process", 0)  # as in a forked child
    with pytest.warns(RuntimeWarning, match="opencl:0 .* can't be opened.*forked"):
        sl.Runtime(1, cuda=0).open().close()
    with sl.Runtime(1, cuda=0):  # a second warning would be an error here
        assert call(int, "7").result() == 7
    with pytest.raises(RuntimeError, match=r"opencl=1 asks for a device, but .*forked"):
        sl.Runtime(1, 0, 1).open()


def test_a_pocl_that_does_not_know_the_cpu_is_named_and_not_used():
    module("pyopencl")
    from starloom.devices import opencl

    old = mock.MagicMock(version="OpenCL 3.0 PoCL HSTR: pthread-x86_64-unknown-linux-gnu-generic")
    platform = mock.Mock(get_devices=lambda: [old])
    with (
        mock.patch.object(opencl.cl, "get_platforms", return_value=[platform]),
        pytest.raises(sl.devices.Unavailable, match="too old to compile for this CPU"),
    ):
        opencl.devices.__wrapped__()
