"""What a prompt or a notebook shows."""

import pytest
from outside import module
from support import Gate, call, run_python

import starloom as sl


def test_a_runtime_shows_its_state_and_workers():
    rt = sl.Runtime(2, 0, 0)
    assert repr(rt) == "<starloom.Runtime not open: 2 cpu>"
    with rt:
        call(int)
        rt.wait()
        with Gate():
            assert repr(rt) == "<starloom.Runtime open: 2 cpu, 1 of 2 tasks finished>"
    assert repr(rt) == "<starloom.Runtime closed: 2 cpu, 2 of 2 tasks finished>"


@pytest.mark.thorough
def test_a_forked_child_can_show_its_parents_runtime():
    done = run_python("""
        with sl.Runtime(1, 0, 0) as rt:
            if not os.fork():
                print(rt, flush=True)
                os._exit(0)
            os.wait()
    """)
    assert done.stdout == "<starloom.Runtime open: 1 cpu>\n"


def test_a_simulated_runtime_shows_its_machine():
    link = sl.Link(0, 1e9)
    devices = [sl.MachineDevice("cuda", name, link, link) for name in "ab"]
    with sl.Runtime(simulate=sl.Machine(8, devices, nodes=4, network=link)) as rt:
        assert "open: 8 cpu + 2 cuda, simulated on 4 node(s)" in repr(rt)


@pytest.mark.thorough
def test_a_notebook_shows_arrays_the_runtime_and_an_explanation(tmp_path, monkeypatch):
    module("IPython")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    run_python(f"""
        import starloom.numpy as snp
        from IPython.core.interactiveshell import InteractiveShell
        formatter = InteractiveShell.instance().display_formatter
        shown = lambda value: formatter.format(value)[0]

        def arrays(np):
            x = np.ones((300, 300), "f4") * 2 + 1
            return [x, x[:2, :3] > 0, x.sum(), dict(nested=[x[0, :2]]), np.array(3.0)]

        with sl.Runtime(2, 0, 0, trace={str(tmp_path)!r}) as rt:
            assert list(map(shown, arrays(snp))) == list(map(shown, arrays(np)))
            call(int)
            assert shown(rt)["text/plain"].startswith("<starloom.Runtime open: 2 cpu")
        trace = sl.trace.load({str(tmp_path)!r})
        for result in (sl.trace.explain(trace), sl.trace.compare(trace, trace)):
            assert shown(result)["text/plain"] == str(result)
            assert shown(result)["text/html"].startswith("<iframe")
    """)
