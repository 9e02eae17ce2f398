"""The public surface, and the code in the manual."""

import inspect
import re
import subprocess
import sys
import tomllib
from functools import reduce
from importlib import import_module

import pytest
from support import ROOT, run_python

import starloom as sl

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
API = ROOT / "docs" / "api.md"
SUBPACKAGES = (
    "counters",
    "dask",
    "devices",
    "energy",
    "linalg",
    "models",
    "mpi",
    "sparse",
    "trace",
)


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


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Each local link's file and anchor."""
    for target in re.findall(r"\]\(([^):]+)\)", re.sub(r"`[^`]*`", "", prose(page))):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_the_links_on_a_page_lead_somewhere(page):
    broken = [
        (path.name, anchor)
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert broken == []


def reference():
    """Each name in the first column of the API reference, and its signature or ''."""
    cells = re.findall(r"^\| (`sl\..*?`) \|", API.read_text(), re.MULTILINE)
    return dict(re.findall(r"`sl\.([\w.]+)([^`]*)`", " ".join(cells)))


def look_up(name):
    first, *rest = name.split(".")
    start = import_module(f"starloom.{first}") if first in SUBPACKAGES else getattr(sl, first)
    return reduce(getattr, rest, start)


def signature_text(function):
    class Shown(str):
        __repr__ = str.__str__

    def plain(parameter):
        default = parameter.default
        if default is not parameter.empty:
            text = default.__name__ if isinstance(default, type) else repr(default)
            default = Shown("..." if text.startswith("<") or len(text) > 40 else text)
        return parameter.replace(annotation=parameter.empty, default=default)

    # The last two only collect keywords that are refused or ignored.
    hidden = ("self", "unknown", "ignored")
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([plain(p) for p in parameters if p.name not in hidden]))


def test_the_reference_has_exactly_the_public_names():
    public = {name for name in sl.__all__ if name not in SUBPACKAGES}
    public |= {f"{sub}.{name}" for sub in SUBPACKAGES for name in look_up(sub).__all__}
    for owner in ("Runtime", "Task", "Future"):
        public |= {f"{owner}.{name}" for name in dir(getattr(sl, owner)) if name[0] != "_"}
    listed = set(reference())
    assert public - listed == set()
    assert {name for name in listed - public if name.rpartition(".")[0] not in public} == set()


def test_the_reference_has_the_true_signatures():
    for name, documented in reference().items():
        value = look_up(name)
        if inspect.ismethoddescriptor(value) and "=" not in documented:
            continue  # before Python 3.13, the simplest methods in C have no signature
        if documented or inspect.isroutine(value):
            assert name + documented == name + signature_text(value)


def test_the_reference_has_every_environment_variable():
    code = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    assert set(re.findall(r"STARLOOM_\w+", API.read_text())) == set(
        re.findall(r"STARLOOM_\w+", code)
    )


def test_the_version_is_the_one_in_pyproject():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert sl.__version__ == project["version"]


def test_a_runtime_loads_no_heavy_library():
    loaded = run_python("""
        with sl.Runtime(cuda=0, opencl=0):
            call(int)
        print(*sys.modules)
    """).stdout.split()
    assert not {"scipy", "rich", "typer", "asyncio", "pyopencl", "cupy"} & set(loaded)
