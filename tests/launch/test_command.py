import textwrap

import pytest
from in_process import invoke

from starloom.cli import app


def test_help():
    assert "run " in invoke(app, "--help").stdout.partition("Commands:")[2]
    assert "Example: starloom run" in invoke(app, "run", "--cpus", "1", "--help").stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "give a script"),
        ("--explain", "give a script"),
        ("nothing.py", "can't open file 'nothing.py': No such file"),
        ("--json x.py", "no such option: --json"),
        ("--explain=no x.py", "no such option"),
        ("-m", "-m needs a value"),
        ("--cpus", "--cpus needs a value"),
        ("--cpus 0 -c pass", "above 0"),
        ("--cpus=two -c pass", "'two'"),
        ("--trace= -c pass", "--trace needs a value"),
    ],
)
def test_bad_input_exits_2_with_the_cause(arguments, cause):
    assert cause in invoke(app, "run", *arguments.split(), status=2).stderr


def test_a_program_without_numpy_loads_little(folder):
    # Unpickling imports NumPy from C, with the script's globals.
    code = "import pickle, sys; pickle.loads(b'cnumpy\\ndtype\\n.'); print(*sys.modules)"
    loaded = set(folder.run("-c", code)[1].split())
    assert "starloom.cli.run" in loaded
    assert not loaded & {"typer", "starloom.cli.commands", "starloom.numpy", "multiprocessing"}


def test_the_options_act_before_the_script_and_the_report_comes_last_and_once(folder):
    launcher = """
        from starloom.arrays import report, workers
        from starloom.cli import main
        workers.configure = lambda cpus, trace: print(cpus, trace)
        report.start = lambda: print("start", flush=True)
        report.text = lambda: "the report"
        main()
    """
    script = """
        import atexit, os, sys
        if not os.fork():
            sys.exit()
        os.wait()
        atexit.register(print, "handler", file=sys.stderr)
        1 / 0
    """
    folder.write({"main.py": script})
    options = ["--cpus", "3", "--trace=out", "--explain"]
    status, output, errors = folder.python(
        "-c", textwrap.dedent(launcher), "run", *options, "main.py"
    )
    assert (status, output) == (1, f"3 {folder.path / 'out'}\nstart\n")
    assert errors.endswith("by zero\nhandler\nthe report\n")
    assert errors.count("the report") == 1
