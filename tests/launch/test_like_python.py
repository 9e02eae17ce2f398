"""The oracle is `python` itself, on the same program."""

import py_compile
import signal
import sys
import zipapp

import pytest

thorough = pytest.mark.thorough

SHOW = """\
'Its text.'
import pickle, sys
class Point: pass
print(sys.argv, sys.path, __name__, __doc__, __package__, __spec__ and __spec__.name)
print(sorted(globals()), globals().get("__file__"), type(__builtins__))
print(getattr(__loader__, "__name__", type(__loader__)), repr(sys.stdin.read()))
print(vars(sys.modules["__main__"]) is globals(), pickle.loads(pickle.dumps(Point)) is Point)
"""


def slow(*values):
    return pytest.param(*values, marks=thorough)


@pytest.mark.parametrize(
    "program",
    [
        "app/show.py",
        "-m app.show",
        "app",
        "-c",
        *map(slow, ["./app/../app/show.py", "-- link", "-mapp", "app/", ".", "app.zip", "-"]),
        *map(slow, ["show.pyc", "-m nothing", "-m app.nothing", "hollow"]),
    ],
)
def test_each_kind_of_program_sees_the_same(folder, program):
    folder.write(dict.fromkeys(["app/show.py", "app/__main__.py", "__main__.py"], SHOW))
    folder.write({"hollow/other.py": ""})
    (folder.path / "link").symlink_to("app/show.py")
    zipapp.create_archive(folder.path / "app", folder.path / "app.zip")
    py_compile.compile(folder.path / "app/show.py", folder.path / "show.pyc")
    words = ["-c", SHOW] if program == "-c" else program.split()
    words += ["--cpus", "x", "--help", "--", "-m", "", "é"]
    stdin = SHOW if program == "-" else "input"
    ours, theirs = folder.run(*words, stdin=stdin), folder.python(*words, stdin=stdin)
    assert ours[:2] == theirs[:2]
    assert ours[2].partition(": ")[2] == theirs[2].partition(": ")[2]  # after the executable


LATE = """
    import atexit, pickle, sys, threading
    class Point: pass
    def show(who): print(who, sys.argv, type(pickle.loads(pickle.dumps(Point()))))
    atexit.register(show, "handler")
    threading.Thread(target=lambda: (threading.main_thread().join(), show("thread"))).start()
"""
ENDINGS = {
    "error in an import": """
    import traceback
    try:
        import old
    except ZeroDivisionError:
        traceback.print_exc()
    import nothing
    """,
    "syntax": "print(1)\nx = (\n",
    "Ctrl-C": LATE + "    import signal; signal.raise_signal(signal.SIGINT)",
    "exit with text": LATE + "    sys.exit('enough')",
    "encoding": b"# coding: latin-1\nprint(ascii('\xe9'))\nraise SystemExit(7)",
}
RARE_ENDINGS = {
    "plain": LATE,
    "empty": "",
    "byte order mark": b"\xef\xbb\xbfprint(ascii('\xc3\xa9'))\r\n1 / 0",
    "syntax in an import": "import broken",
    "exit with None": "import sys; sys.exit()",
    "exit with 256": "import sys; sys.exit(256)",
    "exit with a list": "import sys; sys.exit([1])",
    "chain": "try:\n    1 / 0\nexcept Exception as e:\n    raise ExceptionGroup('x', [e]) from e",
    "own kind of interrupt": "class Stop(KeyboardInterrupt): pass\nraise Stop",
    "end of input": "input()",
    "hook": """
    import sys, traceback
    sys.excepthook = lambda kind, error, trace: traceback.print_tb(trace)
    1 / 0
    """,
    "failing hook": "import sys\nsys.excepthook = lambda *_: [][0]\n1 / 0",
    "closed output": "import sys\nsys.stdout.close()\n1 / 0",
    "no such submodule": "import numpy.nothing",
}


@pytest.mark.parametrize("ending", [*ENDINGS, *map(slow, RARE_ENDINGS)])
def test_a_script_ends_the_same(folder, ending):
    old = "import warnings\nwarnings.warn('old', DeprecationWarning, stacklevel=2)\n1 / 0"
    folder.write({"main.py": (ENDINGS | RARE_ENDINGS)[ending], "old.py": old, "broken.py": "("})
    ours = folder.run("main.py")
    assert ours == folder.python("main.py")
    assert ending != "Ctrl-C" or ours[0] == -signal.SIGINT


@thorough
@pytest.mark.parametrize("program", ["main.py", "-m main", "."])
@pytest.mark.parametrize("flags", [[], ["-P"], ["-O"]])
def test_it_is_the_same_through_the_interpreter(folder, flags, program):
    text = "import sys\nprint(sys.path, __debug__)\nraise KeyboardInterrupt"
    folder.write({"main.py": text, "__main__.py": text})
    ours = folder.python(*flags, "-m", "starloom", "run", *program.split())
    assert ours == folder.python(*flags, *program.split())


@thorough
def test_output_comes_before_the_traceback(folder):
    folder.write({"main.py": "print('first')\n1 / 0"})
    merged = ["sh", "-c", '"$@" main.py 2>&1', "sh"]
    assert folder.call(*merged, *folder.command, "run") == folder.call(*merged, sys.executable)
