import subprocess
import sys
import sysconfig
import textwrap
from pathlib import Path

import pytest
from support import PATIENCE_S


class Folder:
    """A working folder, and the commands to run in it."""

    def __init__(self, path):
        self.path = path
        script = Path(sysconfig.get_path("scripts"), "starloom")
        self.command = [script] if script.exists() else [sys.executable, "-m", "starloom"]

    def write(self, files):
        for name, text in files.items():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            content = text if isinstance(text, bytes) else textwrap.dedent(text).encode()
            (self.path / name).write_bytes(content)

    def call(self, *command, stdin=""):
        """The exit status, the standard output and the standard error."""
        done = subprocess.run(
            command, cwd=self.path, input=stdin, capture_output=True, text=True, timeout=PATIENCE_S
        )
        return done.returncode, done.stdout, done.stderr

    def run(self, *arguments, stdin=""):
        return self.call(*self.command, "run", *arguments, stdin=stdin)

    def python(self, *arguments, stdin=""):
        return self.call(sys.executable, *arguments, stdin=stdin)


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path)
