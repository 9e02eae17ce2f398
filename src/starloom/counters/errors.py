"""Why something can't be counted, and what the user may have meant."""

import difflib
import errno
import resource
from collections.abc import Iterable


class CounterError(RuntimeError):
    """Says `why` something can't be counted, and the `remedy`.

    `cause` is "absent", "permission", "busy", "version" or "failed".
    """

    def __init__(self, why: str, remedy: str = "", cause: str = "failed") -> None:
        super().__init__(why, remedy, cause)
        self.why, self.remedy, self.cause = why, remedy, cause

    def __str__(self) -> str:
        return f"{self.why}. {self.remedy}" if self.remedy else self.why


def out_of_files(error: OSError) -> CounterError | None:
    if error.errno == errno.ENFILE:
        return CounterError("the system has too many open files", "Raise the sysctl fs.file-max")
    if error.errno != errno.EMFILE:
        return None
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return CounterError(
        f"too many files are open: each event takes one in each thread, and the limit is {limit}",
        "Raise `ulimit -n`, or ask for fewer events",
    )


def unknown(what: str, name: str, known: Iterable[str], listing: str) -> ValueError:
    by_lower = {candidate.lower(): candidate for candidate in known}
    near = [by_lower[n] for n in difflib.get_close_matches(name.lower()[:200], by_lower, 3)]
    hint = f"Did you mean {' or '.join(map(repr, near))}?" if near else f"See `{listing}`."
    return ValueError(f"there is no {what} named {name[:200]!r}. {hint}")
