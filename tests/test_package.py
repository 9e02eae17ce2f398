"""The public surface, and the code in the manual."""

import re
import subprocess
import sys
import tomllib
from functools import reduce
from importlib import import_module

import pytest
from support import ROOT, run_python
from typer.main import get_command

import starloom as sl
from starloom.cli import app

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
API = ROOT / "docs" / "reference" / "api.md"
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


def name_of(page):
    return str(page.relative_to(ROOT))


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.thorough
@pytest.mark.parametrize("page", [p for p in PAGES if python_blocks(p)], ids=name_of)
def test_the_examples_on_a_page_run(page, tmp_path):
    script = tmp_path / "page.py"
    script.write_text("\n".join(python_blocks(page)))
    subprocess.run([sys.executable, script], check=True, timeout=100, cwd=tmp_path)


@pytest.mark.thorough
@pytest.mark.parametrize("script", sorted((ROOT / "examples").glob("*.py")), ids=lambda p: p.name)
def test_an_example_runs(script):
    subprocess.run([sys.executable, script], check=True, timeout=100)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    slugs = {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
    return slugs | set(re.findall(r"^::: (.*)", prose(page), re.MULTILINE))


def links(page):
    """Each local link's file and anchor."""
    for target in re.findall(r"\]\(([^):]+)\)", re.sub(r"`[^`]*`", "", prose(page))):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_links_on_a_page_lead_somewhere(page):
    broken = [
        (path.name, anchor)
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert broken == []


def look_up(name):
    first, *rest = name.split(".")
    start = import_module(f"starloom.{first}") if first in SUBPACKAGES else getattr(sl, first)
    return reduce(getattr, rest, start)


def test_the_reference_has_exactly_the_public_names():
    public = {name for name in sl.__all__ if name not in SUBPACKAGES}
    public |= {f"{sub}.{name}" for sub in SUBPACKAGES for name in look_up(sub).__all__}
    generated = set(re.findall(r"^::: starloom\.(.*)", API.read_text(), re.MULTILINE))
    described = set(re.findall(r"`sl\.([\w.]+)`", API.read_text()))
    assert public - generated - described == set()
    assert [name for name in generated & public if not look_up(name).__doc__] == []
    # Results that a program gets but never imports go by their modules' paths.
    assert {
        name for name in generated - public if name.count(".") < 2
    } | described - public == set()


def test_the_reference_has_every_environment_variable():
    code = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    page = API.with_name("cli.md").read_text()
    assert set(re.findall(r"STARLOOM_\w+", page)) == set(re.findall(r"STARLOOM_\w+", code))


def test_the_reference_has_every_command():
    listed = re.findall(r"<!-- help: (\w+) -->", API.with_name("cli.md").read_text())
    assert set(listed) == set(get_command(app).commands)


def test_the_source_names_only_pages_that_exist():
    files = [path for folder in ("src", "native") for path in (ROOT / folder).rglob("*")]
    code = "".join(path.read_text() for path in files if path.suffix in (".py", ".hpp", ".cpp"))
    assert [
        page for page in re.findall(r"docs/[\w/-]+\.md", code) if not (ROOT / page).exists()
    ] == []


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


def test_an_array_program_loads_nothing_that_only_tasks_need():
    script = (
        "import sys, starloom as sl, starloom.numpy as np\n"
        "with sl.Runtime(cuda=0, opencl=0): (np.ones(10**7) + 1).sum()\n"
        "print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"starloom.tasks", "starloom.runtime.call_hooks"} & set(loaded)
