"""The table of results, live on a terminal and in full at the end."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from starloom.text import printable
from starloom.validate.plan import Action
from starloom.validate.results import Outcome, Report, Result
from starloom.validate.session import Listener
from starloom.validate.verdict import amount

Row = dict[str, RenderableType]

_COLUMNS = (
    *("Action", "Module", "Type", "m, n, k", "Time", "Target"),
    *("Device", "Measured", "Needs", "Speed", "Answers", "°C", "MHz", "W", "Throttled", "Verdict"),
)
_NUMBERS = ("Time", "Target", "Measured", "Needs", "°C", "MHz", "W")
_STYLES = {"passed": "green", "failed": "bold red", "skipped": "yellow", "interrupted": "yellow"}
_LIVE_ROWS = 16
_MAX_PASSED_ROWS = 64  # of one action
_REFRESHES_PER_S = 1  # drawing takes the GIL and a core from what is being measured
_UNBOUNDED = 1000


def console(stderr: bool = False) -> Console:
    made = Console(stderr=stderr, highlight=False, markup=False, emoji=False)
    if not made.is_terminal:
        made.width = _UNBOUNDED  # a row stays on one line, for grep
    return made


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def _table(rows: Sequence[Row]) -> Table:
    """A table of these rows, without the columns that are empty in all."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    names = [name for name in _COLUMNS if any(name in row for row in rows)]
    for name in names:
        table.add_column(name, justify="right" if name in _NUMBERS else "left", overflow="fold")
    for row in rows:
        table.add_row(*(row.get(name, "") for name in names))
    return table


def _result_row(action: Action, result: Result) -> Row:
    health, figure = result.health, result.figure(action)
    repeat = f" #{result.repeat + 1}" if result.repeat else ""
    watts = result.watts if action.module != "iet" else None
    cells = {
        "Action": action.name + repeat,
        "Device": result.place + " (through the host)" * (result.direct is False),
        "Measured": (figure and f"{amount(figure)} {action.unit}")
        or (result.tested_bytes and f"{result.tested_bytes / 2**20:.0f} MiB"),
        "Needs": result.threshold and f"{amount(result.threshold)} ({result.judged_by})",
        "Speed": result.status in ("passed", "failed") and figure and result.speed,
        "°C": health.temperature_c and f"{health.temperature_c:.0f}",
        "MHz": health.clock_mhz and f"{health.clock_mhz:.0f}",
        "W": watts and f"{watts:.0f}",
        "Throttled": ", ".join(health.throttle_reasons or ()),
    }
    row: Row = {name: _text(str(cell)) for name, cell in cells.items() if cell}
    if result.correct is not None:
        row["Answers"] = _answers(result.correct)
    if result.status == "running":
        return row | {"Verdict": ProgressBar(1, result.progress, width=10)}
    return row | {"Verdict": _text(result.status, _STYLES[result.status])}


def _with_parts(action: Action, result: Result) -> list[Row]:
    """Under a result come babel's kernels, and the sizes or tests that went wrong."""
    rows = [_result_row(action, result)]
    for part in result.parts if len(result.parts) > 1 else ():
        if part.wrong_checks or (action.module == "babel" and not action.family):
            rows.append({"Action": _text(f"  {part.name}")})
            if part.rate:
                rows[-1]["Measured"] = _text(f"{amount(part.rate)} {action.unit}")
            rows[-1]["Answers"] = _answers(not part.wrong_checks)
    return rows


def _answers(correct: bool) -> Text:
    return _text("right") if correct else _text("WRONG", _STYLES["failed"])


def _result_rows(outcome: Outcome) -> list[Row]:
    """A row for each result. On a large cluster, those that need no attention share one."""
    action, results = outcome.action, outcome.results
    fine = [r for r in results if r.status == "passed" and not r.reasons and not r.straggler]
    if len(fine) <= _MAX_PASSED_ROWS:
        return [row for result in results for row in _with_parts(action, result)]
    figures = [result.figure(action) or 0 for result in fine]
    together: Row = {
        "Action": _text(action.name),
        "Device": _text(f"{len(fine)} results"),
        "Measured": _text(
            f"{amount(min(figures))} to {amount(max(figures))} {action.unit}" * action.is_timed
        ),
        "Answers": _text("right"),
        "Verdict": _text("passed", _STYLES["passed"]),
    }
    shared = set(map(id, fine))
    return [together, *(_result_row(action, r) for r in results if id(r) not in shared)]


def _action_row(outcome: Outcome, planned: bool) -> Row:
    action = outcome.action
    cells = {"Action": action.name}
    if planned:
        cells["Module"] = action.module
        if gemm := action.gemm:
            batch = f" (x{gemm.batch})" if gemm.batch > 1 else ""
            cells |= {"Type": action.type or "", "m, n, k": f"{gemm.m}, {gemm.n}, {gemm.k}{batch}"}
        if action.module == "perf" and action.hot_calls:
            cells["Time"] = f"{action.hot_calls} calls"
        elif action.duration_ms:
            cells["Time"] = f"{action.duration_ms / 1000:g} s"
        if action.target:
            cells["Target"] = f"{amount(action.target)} {action.unit}"
    status = "to run" if planned and not outcome.skipped else outcome.status
    row: Row = {name: _text(cell) for name, cell in cells.items()}
    return row | {"Verdict": _text(status, _STYLES.get(status, ""))}


def show(report: Report, output: Console) -> None:
    rows, notes, devices = [], [], []
    for outcome in report.outcomes:
        action = outcome.action
        rows += _result_rows(outcome)
        if not outcome.results:
            rows.append(_action_row(outcome, report.dry_run))
        if outcome.skipped:
            notes.append(f"{action.name} skipped: {outcome.skipped}")
        for result in outcome.results:
            notes += [f"{action.name} on {result.place}: {why}" for why in result.reasons]
            if result.name:
                cores = f", {result.threads} thread(s)" if result.threads else ""
                devices.append(f"{result.device}: {result.name}{cores}")
    notes += [f"Left out: {what}" for what in report.left_out]
    notes += [
        f"Straggler: {r.place} reaches {r.of_siblings(a):.0%} of its siblings in {a.name}"
        for a, r in report.stragglers
    ]
    for line in dict.fromkeys(devices):
        output.print(_text(line), soft_wrap=True)
    with output.capture() as table:
        output.print(_table(rows))
    print(*(line.rstrip() for line in table.get().splitlines()), sep="\n", file=output.file)
    for line in dict.fromkeys(notes):
        output.print(_text(line), soft_wrap=True)
    style = "" if report.dry_run else _STYLES["passed" if report.passed else "failed"]
    output.print(_text(report.verdict, style), soft_wrap=True)


class LiveTable(Listener):
    def __init__(self, report: Report) -> None:
        self._report = report
        self._done: list[tuple[Action, Result]] = []
        self._running: list[tuple[Action, Result]] = []
        self._heading = "Starting"

    def started(self, action: Action, results: Sequence[Result]) -> None:
        outcomes = self._report.outcomes
        position = next(i for i, outcome in enumerate(outcomes) if outcome.action is action)
        self._heading = f"Action {position + 1} of {len(outcomes)}. Ctrl-C stops and reports."
        self._running = [(action, result) for result in results]

    def judged(self, action: Action, results: Sequence[Result]) -> None:
        self._running = []
        self._done = [*self._done, *((action, result) for result in results)][-_LIVE_ROWS:]

    @contextmanager
    def shown(self, output: Console) -> Iterator[None]:
        with Live(
            console=output,
            get_renderable=self._render,
            refresh_per_second=_REFRESHES_PER_S,
            transient=True,
        ):
            yield

    def _render(self) -> RenderableType:
        latest = [*self._done, *self._running][-max(_LIVE_ROWS, len(self._running)) :]
        return Group(_table([_result_row(*pair) for pair in latest]), _text(self._heading))
