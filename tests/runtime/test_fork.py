"""A forked child opens a runtime of its own, whatever its parent's other threads were doing."""

import pytest
from outside import GIL_IS_OFF
from support import STRESS, run_python

PRELUDE = """
    import faulthandler, warnings
    warnings.simplefilter("ignore", DeprecationWarning)

    def fork_and_run(**options):
        if pid := os.fork():
            assert os.waitpid(pid, 0)[1] == 0
            return
        faulthandler.dump_traceback_later(PATIENCE_S, exit=True)
        x = np.zeros(2)
        with sl.Runtime(1, 0, 0, **options):
            sl.task(lambda x: x.fill(3), modes={0: sl.InOut})(x)
            assert total(x).result() == 6
        os._exit(0)
"""


@pytest.mark.parametrize("ends_in_time", [True, False])
@pytest.mark.parametrize("name", ["starloom.api.extensions", "sqlite3.dbapi2"])
def test_while_another_thread_imports_what_the_child_needs(name, ends_in_time):
    run_python(f"""{PRELUDE}
    from starloom import forks
    forks._LONGEST_WAIT_S = {20 if ends_in_time else 0}
    importing, forked = threading.Event(), threading.Event()

    def dawdle(frame, *_):
        if frame.f_globals.get("__name__") == {name!r} and not importing.is_set():
            importing.set()
            forked.wait({0.1 if ends_in_time else 20})

    thread = threading.Thread(target=lambda: (sys.setprofile(dawdle), __import__({name!r})))
    thread.start()
    assert importing.wait(PATIENCE_S)
    fork_and_run()
    forked.set()
    """)


def test_a_program_that_runs_inside_its_own_import_is_left_alone(tmp_path):
    (tmp_path / "program.py").write_text("import __main__; __main__.main()")
    run_python(f"""{PRELUDE}
    from starloom import forks

    def look():
        assert not forks._imports_of_other_threads()
        if not (pid := os.fork()):
            os._exit("program" not in sys.modules)
        assert os.waitpid(pid, 0)[1] == 0

    def main():
        together(look)

    sys.path.append({str(tmp_path)!r})
    import program
    """)


def test_while_another_thread_looks_through_the_loaded_libraries():
    run_python(f"""{PRELUDE}
    import ctypes
    from starloom.runtime.library_threads import limits
    looking = threading.Event()

    def scan():
        def dawdle(*_):
            looking.set(), time.sleep(0.2)
            return 1
        if not looking.is_set():
            ctypes.CDLL(None).dl_iterate_phdr(ctypes.CFUNCTYPE(ctypes.c_int)(dawdle), None)
        del limits._scan

    limits._scan = scan
    threading.Thread(target=lambda: sl.Runtime(1, 0, 0).open().close()).start()
    assert looking.wait(PATIENCE_S)
    fork_and_run()
    """)


@pytest.mark.skipif(GIL_IS_OFF, reason="CPython itself can then leave a dict's lock held")
@pytest.mark.parametrize("forks", [4, pytest.param(30, marks=pytest.mark.thorough)])
def test_while_other_threads_use_everything(forks, tmp_path):
    run_python(f"""{PRELUDE}
    from starloom.models import Footprint, Store
    sys.setswitchinterval(1e-5)
    stopped = threading.Event()

    def new_tasks():
        with sl.Runtime(1, 0, 0) as rt:
            for size in range(1, 9):
                sl.task(lambda x: x.sum())(np.ones(size))
            rt.executor().submit(int).result()

    def checked_and_traced():
        with sl.Runtime(1, 0, 0, check=True, trace={str(tmp_path)!r}):
            fill(np.zeros(2), 1)

    def scans_of_libraries():
        from starloom.runtime.library_threads import limits
        limits.acquire(stopped)
        limits._at_scan = None
        limits.apply(on_worker=False)
        limits.release(stopped)

    def models():
        Store().models()
        [Footprint.of_size(n).size_bytes for n in range(100)]

    def repeat(work):
        while not stopped.is_set():
            work()

    def fork():
        try:
            for turn in range({forks * STRESS}):
                fork_and_run(check=bool(turn % 2), trace={str(tmp_path)!r} if turn % 3 else None)
        finally:
            stopped.set()

    works = new_tasks, checked_and_traced, scans_of_libraries, models
    together(fork, *(lambda work=work: repeat(work) for work in works))
    """)
