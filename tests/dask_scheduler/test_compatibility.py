import importlib
import sys
import tomllib

import pytest
from outside import module
from support import ROOT

dask = module("dask")
compatibility = module("starloom.dask.compatibility")


@pytest.fixture
def import_again(monkeypatch):
    monkeypatch.setattr(sys.modules["starloom"], "dask", sys.modules["starloom.dask"])
    for name in ("starloom.dask", "starloom.dask.scheduler"):
        monkeypatch.delitem(sys.modules, name)
    return lambda: importlib.import_module("starloom.dask")


def test_without_dask_the_extra_is_named(import_again, monkeypatch):
    monkeypatch.setitem(sys.modules, "dask", None)
    with pytest.raises(ModuleNotFoundError, match=r"starloom\[dask\]"):
        import_again()


@pytest.mark.parametrize("version", ["2025.3.0", "2024.12.1+3.g1f2e", "2.30.0"])
def test_an_old_dask_is_refused(import_again, monkeypatch, version):
    monkeypatch.setattr(dask, "__version__", version)
    with pytest.raises(ImportError, match=f"2025.4 or later, and this is Dask {version[:7]}"):
        import_again()


@pytest.mark.parametrize("version", ["2025.4.0", "2025.10.0", "2031.1.0rc1", "0+untagged.1"])
def test_other_versions_are_tried(import_again, monkeypatch, version):
    monkeypatch.setattr(dask, "__version__", version)
    assert import_again().get({"a": (abs, -1)}, "a") == 1


def test_a_dask_whose_private_parts_have_moved_is_named(import_again, monkeypatch):
    monkeypatch.delattr(dask._task_spec, "convert_legacy_graph")
    with pytest.raises(ImportError, match=f"not work with Dask {dask.__version__}.*convert_legacy"):
        import_again()


def test_the_extra_asks_for_the_oldest_version_that_works():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert "dask>={}.{}".format(*compatibility.OLDEST) in project["optional-dependencies"]["dask"]
