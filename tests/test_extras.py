"""A base install runs arrays and tasks, and says what to install for the rest."""

import subprocess
import sys

import pytest
from support import run_python

import starloom as sl

ADVICE = "pip install 'starloom[report]'"
ALL = ("pyarrow", "matplotlib", "jinja2", "markupsafe")


def without(*libraries):
    return f"import sys; sys.modules.update(dict.fromkeys({libraries}))\n"


def test_only_reading_a_trace_needs_the_extra(tmp_path):
    program = f"""
import starloom.numpy as np, starloom as sl
with sl.Runtime(2, 0, 0, trace={str(tmp_path)!r}):
    x = np.ones((400, 400)) * 2
    assert sl.task(lambda x: x.sum())(x @ x).result() == 4 * 400**3
for name in ("load", "explain", "compare", "write"):
    try:
        getattr(sl.trace, name)
    except ImportError as error:
        print(error)
"""
    launcher = without(*ALL) + "from starloom.cli import main; main()"
    command = [sys.executable, "-c", launcher, "run", "--explain", "-c", program]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100, check=True)
    assert done.stdout.count(ADVICE) == 4
    assert "The program ran for" in done.stderr
    assert sl.trace.load(tmp_path).tasks.num_rows > 0


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("lacks", "commands"),
    [
        (
            ALL,
            [
                "explain RUN",
                "simulate RUN",
                "trace summary RUN",
                "trace compare RUN RUN",
                "trace convert RUN --to dot -o out.dot",
                "models plot call -o out.svg",
            ],
        ),
        (["jinja2"], ["explain RUN -o out.html", "trace compare RUN RUN -o out.html"]),
    ],
)
def test_a_command_says_what_to_install(lacks, commands, tmp_path):
    program = f"""
from starloom.cli import main
os.chdir({str(tmp_path)!r})
with sl.Runtime(1, 0, 0, trace="RUN"):
    [call(int) for _ in range(3)]
for command in {commands}:
    sys.argv[1:] = command.split()
    try:
        main()
    except SystemExit as ended:
        assert ended.code == 2, command
"""
    lines = run_python(without(*lacks) + program).stderr.splitlines()
    assert len(lines) == len(commands)
    assert all(line.startswith("Error: this needs ") and line.endswith(ADVICE) for line in lines)
    assert not list(tmp_path.glob("out*"))
