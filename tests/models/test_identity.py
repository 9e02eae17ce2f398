import ctypes
import functools
import operator
import os
import subprocess
import sys
import types

import numpy as np
import pytest
from device_tasks import require
from outside import module, program

from starloom.devices import discovery
from starloom.models import code_hash, cpu_hardware, device_hardware, identity

SOURCE = '''
import functools, numpy as np
STEPS = 3
label = "run 1"
calls = 0
KERNEL = """kernel void k() {
}"""

def helper(x):
    return helper(x - 1) if x > 100 else x * 2

@functools.cache
def cached(x):
    return x + 17

class Scaler:
    def __init__(self, factor):
        self.factor, self.used = factor, 0
    def __call__(self, x):
        self.used += 1
        return self.scale(x)
    def scale(self, x):
        return x * self.factor

def make(offset, log, scaler):
    runs = 0
    def body(x, power=2, *, sign=1):
        """Words."""
        global calls
        nonlocal runs
        calls, runs = calls + 1, runs + 1
        log.append((label, KERNEL))
        if x in {"a", "b", "c", None}:
            return [y + 5 for y in range(STEPS)]
        return sign * np.sqrt(helper(x)) ** power + offset + scaler(x) + cached(x)
    return body

body = make(0.25, [], Scaler(7))
'''


def body_of(source, file="first.py"):
    names = {"__name__": file.removesuffix(".py")}
    exec(compile(source, file, "exec"), names)
    return names["body"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("** power +", "** power -"),
        ("y + 5", "y + 6"),
        ("y + 5", "y + 5.0"),
        ('"c"', '"d"'),
        ("np.sqrt", "np.cbrt"),
        ("power=2", "power=3"),
        ("sign=1", "sign=-1"),
        ("0.25", "0.5"),
        ("x * 2", "x * 3"),
        ("x + 17", "x + 18"),
        ("STEPS = 3", "STEPS = 4"),
        ("void k", "void j"),
        ("Scaler(7)", "Scaler(8)"),
        ("x * self.factor", "x / self.factor"),
    ],
)
def test_an_edit_changes_the_hash(old, new):
    assert code_hash(body_of(SOURCE.replace(old, new))) != code_hash(body_of(SOURCE))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("import functools", "\n\n# a comment\nimport functools"),
        ("        log.append", "        # a comment\n\n        log.append"),
        ("Words.", "Other words."),
        ("run 1", "run 2"),
        ("0.25, []", "0.25, [1]"),
    ],
)
def test_the_rest_does_not(old, new):
    assert code_hash(body_of(SOURCE.replace(old, new), "second.py")) == code_hash(body_of(SOURCE))


def test_running_a_body_does_not_change_its_hash():
    body = body_of(SOURCE)
    before = code_hash(body)
    for x in range(200):
        body(x)
    assert code_hash(body) == before


def test_a_helper_is_followed_through_its_module():
    def with_helper(text):
        tools = types.ModuleType("tools")
        tools.__file__ = "tools.py"
        exec(f"def helper(x): return {text}", vars(tools))
        return code_hash(lambda x: tools.helper(x))

    assert with_helper("x") == with_helper("x") != with_helper("-x")


CALLABLES = f"""
import ctypes, functools, operator, numpy as np
from scipy.linalg import cython_blas
from starloom.models import code_hash
exec({SOURCE!r})
library, capsules = ctypes.CDLL(None), cython_blas.__pyx_capi__
callback = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)
print(*map(code_hash, [
    body, lambda x: x, lambda x: -x, len, abs, int, np.add, np.multiply, np.add.reduce,
    np.multiply.reduce, np.dot, np.linalg.inv, np.linalg.det, operator.itemgetter(0),
    operator.itemgetter(1), functools.partial(helper, 1), functools.partial(helper, 2),
    functools.partial(helper, x=np.ones(3)), Scaler(1), Scaler(2), Scaler(2).scale, Scaler(3).scale,
    library.abs, library.getpid, capsules["dgemm"], capsules["dsymm"], callback(helper),
    callback(abs), ctypes.cast(library.getuid, ctypes.c_void_p).value,
]))
"""


@pytest.mark.thorough
def test_every_kind_of_callable_has_its_own_hash_in_every_process():
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", CALLABLES], env={**os.environ, "PYTHONHASHSEED": seed}
        ).split()
        for seed in ("1", "2")
    )
    assert first == second
    assert len(set(first)) == len(first) == 29


@pytest.mark.thorough
def test_numba_functions_go_by_their_source():
    numba = module("numba")
    for wrap in (numba.njit, numba.cfunc("float64(float64)")):
        one, same, other = (wrap(eval(f"lambda x: x + {n}")) for n in (1, 1, 2))
        assert one(1.0) == 2
        assert code_hash(one) == code_hash(same) != code_hash(other)
    assert code_hash(numba.njit(lambda x: x)) != code_hash(numba.njit(fastmath=True)(lambda x: x))


def test_a_rebuilt_library_changes_the_hash_and_a_moved_one_does_not(tmp_path):
    def built(name, value):
        command = [program("cc"), "-shared", "-o", tmp_path / name, "-xc", "-"]
        subprocess.run(command, input=f"int f(void) {{ return {value}; }}", text=True, check=True)
        return code_hash(ctypes.CDLL(tmp_path / name).f)

    assert built("a.so", 1) == built("b.so", 1) != built("c.so", 2)


def test_awkward_values_do_not_raise():
    class Proxy:
        def __getattr__(self, name):
            raise RuntimeError(name)

        def __call__(self):
            return self.anything

    deep = functools.reduce(lambda inner, _: (inner,), range(5000), ())
    chain = functools.reduce(lambda f, _: lambda: f(), range(5000), operator.neg)
    values = [Proxy(), deep, chain, 10**5000, np.ones(3), "\udcff"]
    assert len({code_hash(lambda value=value: value) for value in values}) == len(values)


@pytest.mark.parametrize(
    ("text", "start"),
    [
        ("processor : 0\nmodel : 1\nmodel name : A  B\n\nmodel name : C\n", "A B ("),
        ("processor : 0\nCPU implementer : 0x41\nCPU part : 0xd0c\n", "CPU ("),
    ],
)
def test_a_cpu_is_named_by_its_model(text, start, tmp_path, monkeypatch):
    (tmp_path / "cpuinfo").write_text(text)
    monkeypatch.setattr(identity, "_CPU_INFO", tmp_path / "cpuinfo")
    name = cpu_hardware.__wrapped__()
    assert name.startswith(start)
    assert name.endswith((" 1)", " 0x41/0xd0c)"))


def test_identical_devices_share_their_hardware():
    require("opencl")
    first, second = discovery.find("opencl")[:2]
    assert device_hardware(first) == device_hardware(second) != cpu_hardware()
