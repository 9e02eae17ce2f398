"""The meetings that begin and end each stretch of pruned calls.

In a stretch, each rank sees other calls. At a meeting the ranks check that those fit together, drop
their copies, finish their reductions and tell each other what has been written. They then know the
same again. A meeting waits for the other ranks' programs, and not for their tasks.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from weakref import WeakValueDictionary

from starloom.data.modes import MODES
from starloom.data.owned import Family
from starloom.mpi._ranks import NOWHERE, Router
from starloom.mpi.errors import LEFT_WITH, PATIENCE_S, EarlyEnd, RankError, summary
from starloom.mpi.internal import program_line
from starloom.mpi.progress import ProgressThread
from starloom.mpi.transfers import Transfers


class Meetings:
    def __init__(self, router: Router, progress: ProgressThread, transfers: Transfers) -> None:
        self._router, self._progress, self._transfers = router, progress, transfers
        self._families: WeakValueDictionary[int, Family] = WeakValueDictionary()
        self._count = 0
        router.set_meeting(self._meet)

    @contextmanager
    def pruning(self, families: list[Family]) -> Iterator[None]:
        router = self._router
        new = [each for each in dict.fromkeys(families) if each.router != router.serial]
        self._meet(f"pruning() of {len(families)} arrays", detail=len(new))
        for family in new:
            self._count += 1
            family.router, family.number = router.serial, self._count
            self._families[self._count] = family
        outer, router.is_pruning = router.is_pruning, True
        try:
            yield
        except BaseException as error:
            self._leave_with(error)
            raise
        else:
            self._meet("the end of pruning()")
        finally:
            router.is_pruning = outer

    @contextmanager
    def paused(self) -> Iterator[None]:
        if was_pruning := self._router.is_pruning:
            self._meet()
        self._router.is_pruning = False
        try:
            yield
        finally:
            self._router.is_pruning = was_pruning

    def _leave_with(self, error: BaseException) -> None:
        """The run goes on only if all ranks leave with an exception."""
        if not isinstance(error, KeyboardInterrupt):
            with suppress(RankError, TimeoutError):
                return self._meet("leaving pruning()", error)
        self._progress.leave_with(error)

    def _meet(
        self, name: str = "a step of all ranks", error: BaseException | None = None, detail: int = 0
    ) -> None:
        router, progress, transfers = self._router, self._progress, self._transfers
        site = LEFT_WITH + summary(error) if error else f"{name} at {program_line()}"
        failure = EarlyEnd(progress.rank, f"rank {progress.rank} {site}") if error else None
        was_pruning, router.is_pruning = router.is_pruning, False
        try:
            count, written = router.end_stretch()
            router.perform(f"{name} {detail}", site, NOWHERE, None, MODES["In"], None)
            transfers.futures.drop_copies()
            if not router.blocks_own_calls:
                transfers.wait_for_hashes()
            news = [(family.number, place) for family, place in written]
            found, most = progress.meet(news or None, count, failure, PATIENCE_S if error else None)
        except BaseException as problem:
            progress.leave_with(error or problem)  # the others can't go on without this rank
            raise
        finally:
            router.is_pruning = was_pruning
        router.pass_stretch(most)
        for news in found.values():
            for number, place in news:
                if family := self._families.get(number):
                    family.written.add(place)
