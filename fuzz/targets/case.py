"""One input, and what may come of it."""

import dis
import gzip
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import typer

PROJECT = Path(__file__).resolve().parents[2]
NEXT_FILE = b"\n=== next file ===\n"


@dataclass
class Case:
    data: bytes
    folder: Path  # empty at first
    quick: bool  # whether slow steps may be left to other inputs

    def one_in(self, count: int, step: str) -> bool:
        return not self.quick or random.Random(step.encode() + self.data).randrange(count) == 0

    def write(self, name: str, content: bytes | None = None) -> Path:
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(self.data if content is None else content)
        return path

    def write_each(self, encode: Callable[[bytes], bytes] = bytes) -> list[Path]:
        parts = self.data.split(NEXT_FILE)[:4]
        return [self.write(f"input_{at}", encode(part)) for at, part in enumerate(parts)]


def attempt(call: Callable[..., object], *arguments: object, **options: object) -> bool:
    """False if a command or function refuses its input as documented."""
    try:
        call(*arguments, **options)
    except typer.Exit as exit:
        if exit.exit_code not in (0, 1, 2):  # 1 says that the input holds nothing
            raise
        if exit.exit_code:
            _require_deliberate(exit.__context__ or exit)
        return not exit.exit_code
    except ValueError as error:
        if call.__module__.startswith("starloom.cli"):
            raise
        _require_deliberate(error)
        return False
    return True


def _require_deliberate(error: BaseException) -> None:
    """Commands also turn a stray ValueError into status 2, but its words don't name the cause."""
    if isinstance(error, MemoryError) and "bytes at once" in str(error):
        return  # the engine's refusal of a task that no device has room for
    last = error.__traceback__
    while last.tb_next:
        last = last.tb_next
    frame = last.tb_frame
    is_raise = dis.opname[frame.f_code.co_code[last.tb_lasti]] in ("RAISE_VARARGS", "RERAISE")
    if not (is_raise and frame.f_globals["__name__"].startswith("starloom") and str(error)):
        raise AssertionError("an accidental error stands in for a refusal") from error


def shared_files(pattern: str) -> Iterator[bytes]:
    """Real files, if they lie beside the project."""
    for path in sorted((PROJECT.parent / "shared/data").glob(pattern)):
        yield gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()


def fixture(path: str) -> bytes:
    return (PROJECT / "tests" / path).read_bytes()
