"""Imports point one way, and each package keeps to the others' public names."""

import shutil
import subprocess

import pytest
from structure import faults
from support import ROOT


@pytest.mark.thorough
def test_the_source_has_no_fault():
    assert faults(ROOT) == []


SOUND = {
    "src/starloom/__init__.py": "",
    "src/starloom/_core/__init__.py": "from starloom._core.native import *",
    "src/starloom/_core/native.pyi": "",
    "src/starloom/mpi/__init__.py": "",
    "src/starloom/runtime/__init__.py": "from starloom import _core",
    "src/starloom/a/__init__.py": "",
    "src/starloom/a/_hidden.pyi": "",
    "src/starloom/a/low.py": "def _helper(): ...\nclass C:\n def f(self): self._field = 1",
    "src/starloom/a/high.py": "from starloom.a import _hidden, low\nlow.C()._field",
    "src/starloom/b.py": "import sys\nfrom starloom.a import high\nsys._getframe()",
    "native/x.cpp": 'nb::module_::import_("numpy");',
    "CMakeLists.txt": "add_extension(_hidden starloom/a native/a/*.cpp)",
    "pyproject.toml": '[project.entry-points.plugins]\nhigh = "starloom.a.high:Plugin"',
}
LOW, B = "src/starloom/a/low.py", "src/starloom/b.py"
CIRCLE = "circle: starloom.a.high -> starloom.a.low -> starloom.a.high"


def plant(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def test_a_sound_tree_passes(tmp_path):
    assert faults(plant(tmp_path, SOUND)) == []


@pytest.mark.parametrize(
    ("file", "text", "fault"),
    [
        (LOW, "import starloom.a.high", CIRCLE),
        (LOW, "def f():\n from . import high", CIRCLE),
        (LOW, "if TYPE_CHECKING:\n from starloom.a.high import T", CIRCLE),
        (LOW + "i", "from .high import T", CIRCLE),
        (LOW, "importlib.import_module('starloom.a.high')", CIRCLE),
        (LOW, "for name in ['high']: import_module(f'{__package__}.{name}')", CIRCLE),
        (LOW, "PLUGIN = 'starloom.a.high:Plugin'", CIRCLE),
        (LOW, "entry_points(group='plugins')", CIRCLE),
        ("src/starloom/a/__init__.py", "import starloom.b", "circle: starloom.a -> starloom.b"),
        (LOW, "import_module(name)", "can't be worked out"),
        (LOW, "import_module(f'starloom.a.{name}')", "can't be worked out"),
        ("native/a/x.cpp", 'import_("starloom.a.high");', "circle: starloom.a._hidden ->"),
        ("native/x.cpp", 'import_("starloom.runtime");', "circle: starloom._core ->"),
        ("native/x.cpp", "PyImport_ImportModule(name);", "can't be worked out"),
        (B, "from starloom.a import _hidden", "imports the private starloom.a._hidden"),
        (B, "from starloom.a.low import _helper", "imports the private starloom.a.low._helper"),
        (B, "low._helper()", "private _helper"),
        (B, "low.C()._field = 2", "private _field"),
        (B, "getattr(c, '_field', None)", "private _field"),
        (B, "class D(low.C):\n def g(self): return self._field", "private _field"),
        (B, "from starloom.a.low import C\nclass D(C):\n def _field(self): ...", "private _field"),
        ("src/starloom/runtime/x.py", "import starloom.mpi", "names the extension mpi"),
        ("src/starloom/runtime/x.py", "run._checking.stop()", "names the extension checking"),
        ("src/starloom/runtime/x.py", "extensions['memory']", "names the extension memory"),
    ],
)
def test_a_planted_fault_is_found(tmp_path, file, text, fault):
    (found,) = faults(plant(tmp_path, SOUND | {file: text}))
    assert fault in found


@pytest.mark.parametrize(("included", "status"), [("<vector>", 0), ('"a.hpp"', 1)])
def test_a_circle_of_headers_is_found(tmp_path, included, status):
    files = {f"native/{layer}/empty.hpp": "" for layer in ("sched", "exec", "sim", "kernels")}
    files["native/engine/a.hpp"] = '#include "engine/b.hpp"\n'
    files["native/engine/b.hpp"] = f"#include {included}\n"
    (plant(tmp_path, files) / ".ci").mkdir()
    script = shutil.copy(ROOT / ".ci" / "check-native-layers", tmp_path / ".ci")
    assert subprocess.run([script], capture_output=True).returncode == status
