"""Runs a script, a module or a string as this process's main program, as `python` does.

`runpy.run_path` won't do: it restores `__main__` and `sys.argv` while threads and exit handlers
still need them.
"""

import builtins
import os
import pkgutil
import runpy
import sys
import textwrap
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from importlib.machinery import BuiltinImporter, SourceFileLoader, SourcelessFileLoader
from importlib.util import MAGIC_NUMBER
from types import CodeType, ModuleType, TracebackType

# The interpreter itself calls this for `-m`, folders and zip files.
_run_module_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]
_launchers: list[ModuleType] = []  # the interpreter uses its own `__main__` without a reference


class Program:
    """What `python` would run, given `-m MODULE`, `-c CODE`, `-` or a path, and then arguments."""

    def __init__(self, option: str | None, target: str, arguments: Sequence[str]) -> None:
        """`option` is `-m`, `-c` or None. Raises OSError if the script can't be read."""
        self._argv = [option or target, *arguments]
        self._main = ModuleType("__main__")
        self._names = vars(self._main)
        self._names.update(__builtins__=builtins, __loader__=BuiltinImporter)
        if sys.version_info < (3, 14):
            self._names["__annotations__"] = {}
        self._start: Callable[[], object]
        self._folder = ""
        self._source: str | bytes = ""
        self._needs_folder = False
        if option == "-m":
            self._folder = os.getcwd()
            self._start = partial(_run_module_as_main, target)
        elif option == "-c":
            code = textwrap.dedent(target) if sys.version_info >= (3, 14) else target
            self._use_source(code + "\n", "<string>")
        elif target == "-":
            self._names.update(__file__="<stdin>", __cached__=None)
            self._use_source(sys.stdin.buffer.read(), "<stdin>")
        else:
            self._open(target)

    def _open(self, path: str) -> None:
        if not os.path.isabs(path):  # `python` does not normalise it
            path = os.getcwd() if path in ("", ".") else os.path.join(os.getcwd(), path)
        if pkgutil.get_importer(path) is not None:
            self._folder, self._needs_folder = path, True
            self._start = partial(_run_module_as_main, "__main__", False)
            return
        with open(path, "rb") as file:
            content = file.read()
        self._folder = os.path.dirname(os.path.realpath(path))
        self._names.update(__file__=path, __cached__=None)
        if path.endswith(".pyc") or content.startswith(MAGIC_NUMBER):
            loader = self._names["__loader__"] = SourcelessFileLoader("__main__", path)
            self._start = lambda: exec(loader.get_code("__main__") or "", self._names)
        else:
            self._names["__loader__"] = SourceFileLoader("__main__", path)
            self._use_source(content, path)

    def _use_source(self, source: str | bytes, name: str) -> None:
        self._source, self._start = source, partial(self._execute, source, name)

    def preview(self) -> CodeType | None:
        """The code of a script or a string, to look at. Running it reports what is wrong."""
        with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
            return compile(self._source, "", "exec", dont_inherit=True)
        return None

    def _execute(self, source: str | bytes, name: str) -> None:
        exec(compile(source, name, "exec", dont_inherit=True), self._names)

    def run(self) -> None:
        """Let what this raises reach the interpreter, which then ends as it would for `python`."""
        sys.argv = self._argv
        if not sys.flags.safe_path:
            sys.path[:1] = [self._folder]  # in place of the launcher's
        elif self._needs_folder:
            sys.path.insert(0, self._folder)
        _launchers.append(sys.modules["__main__"])
        sys.modules["__main__"] = self._main
        try:
            self._start()
        except SystemExit:
            raise
        except BaseException as error:
            _report_without_our_frames(error)
            raise
        finally:
            for stream in ("stderr", "stdout"):  # so that the output comes before a traceback
                with suppress(Exception):
                    getattr(sys, stream).flush()


def _report_without_our_frames(error: BaseException) -> None:
    """The traceback still grows on its way up, so it is cut when the interpreter shows it."""
    theirs = error.__traceback__
    while theirs and theirs.tb_frame.f_globals is globals():
        theirs = theirs.tb_next
    usual = getattr(sys, "excepthook", sys.__excepthook__)

    def hook(kind: type[BaseException], value: BaseException, trace: TracebackType | None) -> None:
        sys.excepthook = usual
        if value is error:
            trace = sys.last_traceback = error.__traceback__ = theirs
        try:
            usual(kind, value, trace)
        except BaseException as failure:
            failure.__traceback__ = failure.__traceback__ and failure.__traceback__.tb_next
            raise

    sys.excepthook = hook
