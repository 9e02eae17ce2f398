"""The exceptions of a run on several ranks, and how any exception travels between them."""

import pickle
import traceback
from contextlib import suppress
from typing import NamedTuple, Self

_LONGEST_TEXT = 4000
_LARGEST_PICKLE = 1 << 20
LEFT_WITH = "left the block with "  # how the journal describes a rank's exception
PATIENCE_S = 5.0  # how long a rank that leaves with an exception waits to see whether all do


class RankError(RuntimeError):
    """Something on another rank has ended this run."""


class DivergenceError(RankError):
    """The ranks did not make the same calls, or the plain data of a call differs between them."""


class RemoteResultError(RuntimeError):
    """A future's task ran on another rank, so its value is not here."""


def summary(error: BaseException) -> str:
    """Its type, message and notes, on one line."""
    lines = (line.strip() for line in traceback.format_exception_only(error))
    return "; ".join(lines)[:_LONGEST_TEXT]


class Report(NamedTuple):
    """An exception, in a form that can always be sent."""

    rank: int
    summary: str
    traceback: str
    pickled: bytes | None

    @classmethod
    def of(cls, error: BaseException, rank: int) -> Self:
        pickled = None
        with suppress(Exception):
            pickled = pickle.dumps(error)
        if pickled and len(pickled) > _LARGEST_PICKLE:
            pickled = None
        text = "".join(traceback.format_exception(error))[-4 * _LONGEST_TEXT :]
        return cls(rank, summary(error), text, pickled)

    def exception(self) -> BaseException:
        """Of the original type where possible, so that every rank takes the same `except`."""
        try:
            error: BaseException = pickle.loads(self.pickled or b"")
        except Exception:
            error = RankError(f"on rank {self.rank}: {self.summary}")
        else:
            notes = getattr(error, "__notes__", ())
            sites = [note for note in notes if note.startswith("Raised by task")]
            where = ", ".join(
                [f"on rank {self.rank}", *(s.removeprefix("Raised by ") for s in sites)]
            )
            if error.args == (str(error),):
                error.args = (f"{error} ({where})",)
            else:
                error.add_note(f"Raised on rank {self.rank}")
        error.__cause__ = RankError(f"on rank {self.rank}:\n{self.traceback}")
        return error


class EarlyEnd(NamedTuple):
    """Why a run stops early on all ranks."""

    rank: int | None  # the one to blame; None if they diverged
    text: str

    def exception(self) -> RankError:
        return DivergenceError(self.text) if self.rank is None else RankError(self.text)
