"""Raises the failures of tasks that the program has not yet seen."""

from starloom import _core
from starloom.errors import DataLostError
from starloom.signals import shielded


def first_of(failure: BaseException | None, loss: DataLostError) -> BaseException:
    if failure is None:
        return loss
    failure.add_note(f"Also, {loss}")
    return failure


def raise_unseen_failure(session: _core.Session) -> None:
    if session.failure_count():
        _raise_first_failure(session)


@shielded  # once it is taken, a failure must be raised
def _raise_first_failure(session: _core.Session) -> None:
    if (failure := session.take_failure()) is not None:
        raise failure


def report_unseen_failures(
    session: _core.Session, loss: DataLostError | None, leaving_with: BaseException | None
) -> None:
    """Raise the earliest, unless that would hide the exception that is leaving the block."""
    first = session.take_failure()
    if loss is not None:
        first = first_of(first, loss)
    if first is None:
        return
    others = session.failure_count()
    while session.take_failure() is not None:
        pass
    if leaving_with is None:
        if others:
            first.add_note(f"{others} later task(s) failed too")
        raise first
    notes = "; ".join(getattr(first, "__notes__", ()))
    leaving_with.add_note(f"{others + 1} task(s) failed too, the first with {first!r} ({notes})")
