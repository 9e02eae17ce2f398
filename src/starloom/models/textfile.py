"""Reading and writing the small text files that describe models and machines."""

import gzip
import os
import re
import zlib
from contextlib import suppress
from pathlib import Path

MAX_BYTES = 64 << 20


class FormatError(ValueError):
    """A file is not what it should be. The message has the file, the line or key, and the cause."""

    def __init__(self, path: object, cause: str, line: int | None = None) -> None:
        super().__init__(path, cause, line)
        self.line = line

    def __str__(self) -> str:
        path, cause, line = self.args
        return f"{path}: {cause}" if line is None else f"{path}, line {line}: {cause}"


def read_bytes(path: Path, limit: int) -> bytes:
    """The content of a file, gzipped or not, of at most `limit` bytes."""
    with path.open("rb") as file:
        try:
            source = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            data = source.read(limit + 1)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise FormatError(path, f"the gzip data is damaged ({error})") from None
    if len(data) > limit:
        raise FormatError(path, f"it is over the limit of {limit >> 20} MiB")
    return data


def read_text(path: Path) -> str:
    """UTF-8, gzipped or not, with any line ends."""
    data = read_bytes(path, MAX_BYTES)
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise FormatError(path, "this is not UTF-8 text", line) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def write_text(path: Path, text: str) -> None:
    """A failure leaves any earlier file as it was."""
    data = text.encode(errors="replace")
    if path.exists() and not path.is_file():  # such as a pipe
        path.write_bytes(data)
        return
    target = path.resolve()
    draft = target.with_name(f".starloom-{os.urandom(6).hex()}")
    try:
        draft.write_bytes(data)
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with suppress(OSError):  # as a rule it is gone
            draft.unlink()


def file_name(text: str) -> str:
    """A name that is safe in any folder: no separator, dot or leading dash."""
    return re.sub(r"[^A-Za-z0-9_-]|^-", "_", text)[:100] or "_"
