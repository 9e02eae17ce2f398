"""Libraries with threads of their own. `.ci/check-thread-limits` repeats this on other builds.

Each test has a process of its own, since a library reads its settings as it loads.
"""

import builtins
import importlib.util
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from outside import missing, program
from support import CHILD_ENVIRONMENT, python_command

import starloom as sl

PRELUDE = """
import ctypes
from threadpoolctl import threadpool_info

def limits(api=None):
    return {pool["num_threads"] for pool in threadpool_info() if api in (None, pool["user_api"])}

def on_both_workers(function):
    global meeting, work
    meeting, work = threading.Barrier(2), function
    futures = [meet_and_work(), meet_and_work()]
    return [future.result() for future in futures]

@sl.task(threads=1)
def meet_and_work():
    here = sys.modules["__main__"]
    here.meeting.wait(60)
    return here.work()
"""
THREE = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS"], "3")
several_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")


def run(source, first="", **variables):
    """`first` runs before Starloom is imported."""
    *python, code = python_command(PRELUDE + textwrap.dedent(source))
    environment = {**CHILD_ENVIRONMENT, **THREE, "MKL_DYNAMIC": "false", **variables}
    environment.pop("OPENBLAS_NUM_THREADS", None)
    command = [*python, f"{textwrap.dedent(first)}\n{code}"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=110, env=environment)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    """The variables with which `import team` loads an OpenMP library."""
    folder = tmp_path_factory.mktemp("team")
    source = Path(__file__).with_name("team.c")
    flags = ["-shared", "-fPIC", "-fopenmp", "-o", folder / "libteam.so"]
    subprocess.run([program(os.environ.get("CC", "cc")), source, *flags], check=True)
    (folder / "team.py").write_text(
        "import ctypes, os, time\ntime.sleep(0.05)\nsize = ctypes.CDLL(os.environ['TEAM']).size\n"
    )
    path = f"{folder}{os.pathsep}{CHILD_ENVIRONMENT['PYTHONPATH']}"
    return {"PYTHONPATH": path, "TEAM": str(folder / "libteam.so")}


@several_cores
def test_blas_starts_no_threads_in_tasks_and_is_as_it_was_afterwards():
    run("""
        a = positive_definite(8).repeat(60, 0).repeat(60, 1) + np.eye(480)
        before = limits("blas")
        assert before != {1}
        with sl.Runtime(2, 0, 0):
            threads = len(os.listdir("/proc/self/task"))
            assert on_both_workers(lambda: (a @ a).size and limits()) == [{1}, {1}]
            sl.linalg.matmul(a, a, tile=240)
            if not any(pool.get("threading_layer") == "pthreads" for pool in threadpool_info()):
                assert len(os.listdir("/proc/self/task")) == threads
        assert limits("blas") == before
    """)


@several_cores
def test_blas_has_the_cores_of_its_task_and_no_more_than_the_program_allows():
    run("""
        from threadpoolctl import threadpool_limits

        def counts(cpus):
            with sl.Runtime(cpus, 0, 0):
                asked = [call.options(threads=n)(limits, "blas").result() for n in (2, 9, 1)]
                return [*asked, sl.task(limits, cost=1)("blas").result()]

        with threadpool_limits(3):
            assert counts(4) == [{2}, {3}, {1}, {3}]
            assert counts(2) == [{2}, {2}, {1}, {2}]
            assert limits("blas") == {3}
        with threadpool_limits(1):
            assert counts(4) == [{1}] * 4
    """)


def test_openmp_has_the_cores_of_its_task_beside_other_tasks(team):
    source = """
        def work():
            import team
            return team.size()

        with sl.Runtime(5, 0, 0):
            assert call.options(threads=2)(work).result() == 2  # this one loads the library
            assert on_both_workers(work) == [1, 1]
            size = sl.task(sl.native(ctypes.CDLL(os.environ["TEAM"]).size, "int ()"), cost=1)
            assert size().result() == 3
            meeting = threading.Barrier(2)
            futures = [meet_and_work.options(threads=n)() for n in (3, 2)]
            assert [future.result() for future in futures] == [3, 2]
    """
    run(source, **team)


def test_openmp_starts_no_team_on_cores_that_its_task_has_given_back(team):
    source = """
        import team

        def borrow(started, go_on):
            before = team.size()
            started.set()
            assert go_on.wait(60)
            return before, team.size(), sys.gettrace()

        with sl.Runtime(2, 0, 0):
            started, go_on = threading.Event(), threading.Event()
            future = sl.task(borrow)(started, go_on)
            assert started.wait(60)
            call.options(threads=1)(go_on.set)
            assert future.result() == (2, 1, None), future.result()
            assert call.options(threads=2)(team.size).result() == 2
    """
    run(source, **team)


@several_cores
def test_blas_threads_of_all_running_tasks_never_exceed_the_cores():
    run("""
        from threadpoolctl import ThreadpoolController, threadpool_limits

        blas = ThreadpoolController().select(user_api="blas").lib_controllers[0]
        is_shared = blas.internal_api == "openblas" and blas.threading_layer == "pthreads"
        running, sums, lock = {}, [], threading.Lock()

        def work():
            with lock:
                running[threading.get_ident()] = own = blas.num_threads
                sums.append(own * len(running) if is_shared else sum(running.values()))
            time.sleep(0.002)
            with lock:
                del running[threading.get_ident()]
            return own

        work = sl.opaque(work)
        with threadpool_limits(4), sl.Runtime(4, 0, 0):
            asked = np.random.default_rng(0).choice([1, 1, 2, 2, 3, 4], 100)
            futures = [call.options(threads=n)(work) for n in asked]
        got = np.array([future.result() for future in futures])
        assert max(sums) == 4 and (got <= asked).all()
        assert (got == asked)[(asked == 4) | (not is_shared)].all()
    """)


def test_libraries_that_tasks_import_are_limited_in_those_tasks(team):
    source = """
        def work():
            import scipy.linalg
            blas = limits()
            import team  # one worker loads it, and the other waits for that
            return blas, team.size()

        with sl.Runtime(2, 0, 0):
            assert on_both_workers(work) == [({1}, 1)] * 2
        import team
        assert team.size() == 3
    """
    run(source, **team)


def test_a_native_body_from_a_library_loaded_later_is_limited(team):
    source = """
        with sl.Runtime(1, 0, 0):
            ready = sl.task(sl.native(ctypes.CDLL(None).getpid, "int ()"))
            for _ in range(2):
                ready().result()
            size = sl.task(sl.native(ctypes.CDLL(os.environ["TEAM"]).size, "int ()"))
            assert size().result() == 1
    """
    run(source, **team)


def test_a_limit_that_a_task_sets_outlasts_its_imports(team):
    source = """
        import team

        def work():
            ctypes.CDLL(os.environ["TEAM"]).omp_set_num_threads(2)
            import colorsys
            return team.size()

        with sl.Runtime(1, 0, 0):
            assert call(work).result() == 2
    """
    run(source, **team)


def test_imports_behave_as_ever_while_a_runtime_is_open(tmp_path, monkeypatch):
    (tmp_path / "outdated.py").write_text("import warnings\nwarnings.warn('old', stacklevel=2)\n")
    monkeypatch.syspath_prepend(tmp_path)
    usual = builtins.__import__
    with sl.Runtime(1, 0, 0):
        with pytest.warns(UserWarning, match="old") as warned:
            import outdated  # noqa: F401
        with pytest.raises(ModuleNotFoundError) as raised:
            import not_a_module  # noqa: F401
        assert __import__("os.path", fromlist=["sep"]) is os.path
    assert (warned[0].filename, len(raised.traceback)) == (__file__, 1)
    assert builtins.__import__ is usual


@several_cores
@pytest.mark.parametrize(
    ("binding", "loaded_by"),
    [
        ("OMP_PROC_BIND=true", "program"),
        ("OMP_PROC_BIND=true", "task"),
        pytest.param("OMP_PLACES=threads", "program", marks=pytest.mark.thorough),
    ],
)
def test_workers_keep_the_cores_that_openmp_took_from_a_thread(team, binding, loaded_by):
    cores = os.sched_getaffinity(0)
    source = f"""
        from starloom.devices import cpu

        def work():
            import team
            return team.size(), os.sched_getaffinity(0)

        if {loaded_by == "program"}:
            assert work()[1] != {cores}
        assert cpu.affinity() == {cores}
        with sl.Runtime(2, 0, 0):
            for _ in range(2):
                assert on_both_workers(work) == [(1, {cores})] * 2
    """
    run(source, **team, **dict([binding.split("=")]))


KERNELS = """
import numba, numpy as np

@numba.njit(parallel=True)
def threads_used(n):
    used = np.zeros(n, np.int64)
    for i in numba.prange(n):
        used[i] = numba.get_thread_id() + 1
    return used.min(), used.max()
"""
WARM_UP = "threads_used(9)\n"
# Otherwise Numba imports an installed Starloom before it compiles anything.
NO_PLUGINS = "import numba.core.entrypoints as plugins; plugins.init_all = lambda: None\n"


@pytest.mark.parametrize(
    ("layer", "compiled"),
    [
        pytest.param(layer, compiled, marks=() if quick else pytest.mark.thorough)
        for layer in ("workqueue", "omp", "tbb")
        for compiled in ("in a task", "before opening", "before importing")
        for quick in [(layer, compiled) == ("workqueue", "in a task")]
    ],
)
def test_numba_kernels_run_side_by_side_on_one_thread_each(layer, compiled):
    if importlib.util.find_spec("numba") is None:
        missing("the Python package numba")
    if layer == "tbb" and not Path(sys.prefix, "lib", "libtbb.so.12").exists():
        pytest.skip("TBB is not installed")
    first = NO_PLUGINS + KERNELS + WARM_UP if compiled == "before importing" else ""
    source = {"in a task": KERNELS, "before opening": KERNELS + WARM_UP}.get(compiled, "")
    takes_turns = first and layer == "workqueue"
    source += textwrap.dedent(f"""
        if {layer == "omp"}:
            import numba.np.ufunc.omppool  # starting it must not undo the workers' OpenMP limit

        def work():
            used = {{threads_used(200_000) for _ in range(100)}}
            return used, numba.get_num_threads(), limits("openmp") - {{1}}

        with sl.Runtime(2, 0, 0):
            expected = {({(1, 3)}, 3, set()) if takes_turns else ({(1, 1)}, 1, set())}
            assert (found := on_both_workers(work)) == [expected] * 2, found
            if {layer != "workqueue"}:
                wide = call.options(threads=2)(lambda: (numba.get_num_threads(), threads_used(9)))
                assert wide.result() == (2, (1, 2)) or {layer == "tbb"} and wide.result()[0] == 2
                started, go_on = threading.Event(), threading.Event()
                borrower = sl.task(lambda: (started.set(), go_on.wait(60), threads_used(9))[2])()
                assert started.wait(60)
                call.options(threads=1)(go_on.set)
                assert borrower.result() == (1, 1)
        assert (numba.threading_layer(), numba.get_num_threads()) == ({layer!r}, 3)
        assert {layer == "tbb"} or threads_used(9) == (1, 3)
    """)
    run(source, first, NUMBA_THREADING_LAYER=layer)


@pytest.mark.thorough
def test_a_parallel_ufunc_runs_in_tasks_and_in_the_program_at_once():
    source = """
        import numba
        double = numba.vectorize(["float64(float64)"], target="parallel")(lambda x: 2 * x)
        x = np.arange(100_000.0)
        work = lambda: all((double(x) == 2 * x).all() for _ in range(300))
        with sl.Runtime(2, 0, 0):
            futures = [call(work), call(work)]
            assert work() and all(future.result() for future in futures)
    """
    run(source, NUMBA_THREADING_LAYER="workqueue")


def test_a_worker_that_saw_a_module_half_imported_still_limits_its_library(team):
    source = """
        import ctypes, time
        real_init, turns = ctypes.CDLL.__init__, iter(range(2))

        def slow_init(self, name, *rest, **options):
            if name == os.environ["TEAM"] and not rest and not options:
                time.sleep(0.3)
            real_init(self, name, *rest, **options)

        ctypes.CDLL.__init__ = slow_init

        def work():
            if next(turns):
                time.sleep(0.1)
                import colorsys
            import team
            return team.size()

        with sl.Runtime(2, 0, 0):
            assert on_both_workers(work) == [1, 1]
    """
    run(source, **team)
