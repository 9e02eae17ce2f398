"""The public surface, and the code in the manual."""

import re
import subprocess
import sys

import pytest
from support import ROOT, run_python

import starloom as sl

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [p for p in PAGES if python_blocks(p)], ids=lambda p: p.name)
def test_the_examples_on_a_page_run(page, tmp_path):
    script = tmp_path / "page.py"
    script.write_text("\n".join(python_blocks(page)))
    subprocess.run([sys.executable, script], check=True, timeout=100, cwd=tmp_path)


@pytest.mark.parametrize("script", sorted((ROOT / "examples").glob("*.py")), ids=lambda p: p.name)
def test_an_example_runs(script):
    subprocess.run([sys.executable, script], check=True, timeout=100)


def test_every_public_name_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    names = [*sl.__all__, *(f"linalg.{name}" for name in sl.linalg.__all__)]
    assert [name for name in names if f"sl.{name}" not in manual] == []


def test_a_runtime_loads_no_heavy_library():
    loaded = run_python("""
        with sl.Runtime(cuda=0, opencl=0):
            call(int)
        print(*sys.modules)
    """).stdout.split()
    assert not {"scipy", "rich", "typer", "asyncio", "pyopencl", "cupy"} & set(loaded)
