import builtins
import runpy

import pytest

import starloom as sl
from starloom.launch.redirection import redirect_numpy

OURS = "starloom.numpy"
MODULE = "import numpy as np"


def run_file(folder, text, name="own/code.py"):
    folder.write({name: text})
    return runpy.run_path(str(folder.path / name))


@pytest.mark.parametrize(
    ("statement", "name"),
    [
        ("import numpy; x = numpy", OURS),
        ("import numpy as x", OURS),
        ("import numpy.linalg as x", f"{OURS}.linalg"),
        ("import numpy.fft; x = numpy.fft", f"{OURS}.fft"),
        ("from numpy import random as x", f"{OURS}.random"),
        ("def f():\n import numpy\n return numpy\nx = f()", OURS),
        ("import numpy.lib.stride_tricks; x = numpy", OURS),
        ("import numpy.lib.stride_tricks as x", f"{OURS}.lib.stride_tricks"),
        ("import numpy.random.mtrand as x", f"{OURS}.random.mtrand"),
        ("from numpy.lib import stride_tricks as x", f"{OURS}.lib.stride_tricks"),
        ("from numpy import typing as x", f"{OURS}.typing"),
        ("import numpy._core.numeric as x", "numpy._core.numeric"),
        ("import numpy, sys; x = sys.modules['numpy']", "numpy"),
        ("import importlib; x = importlib.import_module('numpy')", "numpy"),
        ("names = {}; exec('import numpy', names); x = names['numpy']", "numpy"),
    ],
)
def test_each_form_of_import(folder, statement, name):
    with redirect_numpy([folder.path]):
        assert run_file(folder, statement)["x"].__name__ == name


def test_names_come_from_our_modules(folder):
    text = """
        from numpy import *
        from numpy import zeros as z
        from numpy.random import default_rng
        import starloom.numpy as ours
        assert (z, ones, default_rng) == (ours.zeros, ours.ones, ours.random.default_rng)
    """
    with redirect_numpy([folder.path]):
        run_file(folder, text)


def test_chosen_folders_are_redirected_even_if_installed_and_no_others(folder):
    usual = builtins.__import__
    with redirect_numpy([folder.path / "site-packages/a"]):
        assert run_file(folder, MODULE, "site-packages/a/x.py")["np"].__name__ == OURS
        assert run_file(folder, MODULE, "site-packages/ab/x.py")["np"].__name__ == "numpy"
        assert run_file(folder, MODULE)["np"].__name__ == "numpy"
    assert builtins.__import__ is usual
    with pytest.raises(TypeError, match="list of paths"):
        redirect_numpy("folder")


def test_it_may_begin_and_end_while_a_runtime_wraps_imports(folder, monkeypatch):
    monkeypatch.setattr(builtins, "__import__", builtins.__import__)
    name = run_file(folder, "def name():\n import numpy\n return numpy.__name__")["name"]
    with sl.Runtime(1, 0, 0):
        redirection = redirect_numpy([folder.path])
        assert name() == OURS
    assert name() == OURS
    with sl.Runtime(1, 0, 0):
        with redirection:
            assert sl.task(name)().result() == OURS
        assert name() == "numpy"
    assert name() == "numpy"


def test_only_the_programs_own_modules_are_redirected(folder, monkeypatch):
    own = ["app/beside.py", "app/below/inner.py", "my-packages/elsewhere.py"]
    site = "app/.venv/lib/python3/site-packages"
    installed = [f"{site}/library.py", "app/vendored/part.py", "app/single.py"]
    folder.write(dict.fromkeys(own + installed, MODULE))
    folder.write({"app/v-1.dist-info/RECORD": "vendored/part.py,,\nsingle.py,,\n"})
    text = """
        import numpy as np, beside, below.inner, elsewhere, library, vendored.part, single, sys
        for module in beside, below.inner, elsewhere, library, vendored.part, single:
            print(module.np.__name__)
        print(np.__name__, sys.modules["numpy"].__name__)
    """
    folder.write({"app/main.py": text})
    monkeypatch.setenv("PYTHONPATH", f"my-packages:{site}", prepend=":")
    status, output, errors = folder.run("app/main.py")
    assert (status, errors) == (0, "")
    assert output.split() == [*[OURS] * 3, *["numpy"] * 3, OURS, "numpy"]


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("program", "name"),
    [
        (["-c", MODULE + "; print(np.__name__)"], OURS),
        (["-m", "own"], OURS),
        (["-m", "tool"], "numpy"),
        (["site-packages/tool.py"], OURS),
    ],
)
def test_a_main_module_is_redirected_unless_it_is_an_installed_module(
    folder, monkeypatch, program, name
):
    text = MODULE + "; print(np.__name__)"
    folder.write({"own.py": text, "site-packages/tool.py": text})
    monkeypatch.setenv("PYTHONPATH", "site-packages", prepend=":")
    assert folder.run(*program) == (0, name + "\n", "")


CHILDREN = """
    import multiprocessing, sys
    from concurrent.futures import ProcessPoolExecutor
    import numpy as np

    class Point: pass

    def names(point, depth):
        import beside
        found = {np.__name__, beside.np.__name__}
        return found | in_a_child(depth - 1) if depth else found

    def in_a_child(depth):
        with ProcessPoolExecutor(1, multiprocessing.get_context(sys.argv[1])) as pool:
            return pool.submit(names, Point(), depth).result()

    if __name__ == "__main__":
        print(*in_a_child(int(sys.argv[2])))
"""


@pytest.mark.parametrize(
    "arguments",
    [
        "main.py spawn 0",
        *(
            pytest.param(f"{program} {method} 1", marks=pytest.mark.thorough)
            for program in ("main.py", "-m main")
            for method in ("fork", "spawn", "forkserver")
        ),
    ],
)
def test_children_are_redirected(folder, arguments):
    folder.write({"main.py": CHILDREN, "beside.py": MODULE})
    assert folder.run(*arguments.split())[:2] == (0, OURS + "\n")


@pytest.mark.thorough
def test_the_children_of_joblib_are_redirected(folder):
    pytest.importorskip("joblib")
    text = """
        import joblib, numpy as np
        def names():
            import beside, numpy
            return {np.__name__, numpy.__name__, beside.np.__name__}
        print(*joblib.Parallel(2)([joblib.delayed(names)()])[0])
    """
    folder.write({"main.py": text, "beside.py": MODULE})
    assert folder.run("main.py") == (0, OURS + "\n", "")
