"""From the command line's choices to a plan that every rank agrees on."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from starloom.devices.launchers import warn_if_bound
from starloom.validate import config, plan
from starloom.validate.cluster import Cluster, host_of, share
from starloom.validate.engines import discovery
from starloom.validate.engines.base import Engine
from starloom.validate.errors import BadInput
from starloom.validate.history import History
from starloom.validate.measure import Stop
from starloom.validate.results import Outcome, Report
from starloom.validate.session import Session
from starloom.validate.suite import Traits, default_suite
from starloom.validate.verdict import Rules


@dataclass(frozen=True)
class Choices:
    config: Path | None = None
    kinds: Sequence[str] = ()
    devices: Sequence[int] = ()  # ids or indexes
    actions: Sequence[str] = ()
    duration_s: float | None = None
    parallel: bool | None = None
    dry_run: bool = False
    new_history: bool = False
    rules: Rules = field(default_factory=Rules)
    strict: bool = False


def prepare(choices: Choices, cluster: Cluster, stop: Stop) -> tuple[Session, Report]:
    """Finds the devices and checks the plan. Nothing is allocated until the session runs."""
    path = choices.config
    loaded = cluster.everywhere(lambda: config.load(path) if path and not cluster.rank else None)
    actions, warnings = cluster.exchange(loaded)[0] or ([], [])

    # A file can be checked where its devices are not, such as on a login node.
    needs_devices = not (choices.dry_run and path and not choices.kinds)
    find = partial(discovery.find, choices.kinds, cpu_beside_gpus=path is None)
    visible = cluster.everywhere(find) if needs_devices else []
    chosen = [e for e in visible if not choices.devices or _is_named(e, visible, choices.devices)]
    own = share(cluster, chosen)
    if any(engine.kind == "cpu" for engine in own.engines):
        warn_if_bound(None)
    traits = [t for part in cluster.exchange(list(map(Traits.of, own.engines))) for t in part]
    if needs_devices:
        _require_named(choices.devices, visible, cluster)

    actions = plan.select(actions or default_suite(traits), choices.actions)
    changes = choices.duration_s, choices.parallel, bool(choices.devices)
    actions = [plan.override(action, *changes) for action in actions]
    history = History(cluster.host, own.ranks_on_host, choices.new_history)
    host = host_of(cluster, visible)
    session = Session(cluster, own, chosen, host, history, choices.rules, stop)
    outcomes = [Outcome(a, [], a.unsupported, choices.rules.rvs) for a in actions]
    if needs_devices and not choices.kinds:
        outcomes += _untested_gpus(visible, cluster)
    report = Report(
        outcomes, warnings + own.warnings, cluster.size, choices.dry_run, choices.strict
    )

    for outcome in outcomes:
        action = outcome.action
        try:
            cluster.everywhere(partial(session.check_memory, action))
        except BadInput as error:
            if not choices.dry_run:
                raise
            report.warnings.append(str(error))
        if choices.dry_run and needs_devices:
            cluster.everywhere(partial(session.require_devices, action))
        if choices.dry_run and not outcome.skipped:
            outcome.skipped = session.why_skipped_here(action)
    report.drop_what_devices_lack()
    return session, report


def _untested_gpus(visible: Sequence[Engine], cluster: Cluster) -> list[Outcome]:
    """A skip for each host whose GPUs can't be used, so that it can't pass on its CPU alone."""
    causes = dict(cluster.exchange((cluster.host, discovery.unreachable_gpus(visible))))
    return [
        Outcome(plan.Action(f"GPUs of {host}", "devices", unsupported=why), skipped=why)
        for host, why in causes.items()
        if why
    ]


def _is_named(engine: Engine, visible: Sequence[Engine], numbers: Sequence[int]) -> bool:
    ids = {other.gpu_id for other in visible}
    return any(n == (engine.gpu_id if n in ids else engine.index) for n in numbers)


def _require_named(numbers: Sequence[int], visible: Sequence[Engine], cluster: Cluster) -> None:
    known = cluster.exchange({n for engine in visible for n in (engine.index, engine.gpu_id)})
    for number in numbers:
        if not any(number in numbers_of_rank for numbers_of_rank in known):
            raise BadInput(f"no device has the index or id {number}; --listGpus shows them")
