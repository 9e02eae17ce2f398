"""Runs one target under Atheris. It goes on after an exception, and keeps an input for each."""

import faulthandler
import hashlib
import os
import random
import re
import resource
import shutil
import signal
import sys
import tempfile
import time
import traceback
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType

import atheris
import sanitized
import targets
from mutation import mutate_text

_DEADLOCK_S = 300  # of wall time, so wide enough for a loaded machine
_INSTRUMENTED = r"starloom\.(trace|models|simulation|validate|cli|runtime\.(replay|costs))"


def _instrument_imports() -> None:
    """Atheris's own hook passes over the loaders of an editable install."""
    plain = SourceFileLoader.get_code

    def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        code = plain(loader, name)
        return atheris.patch_code(code, True) if re.match(_INSTRUMENTED, name) else code

    SourceFileLoader.get_code = get_code


class Campaign:
    def __init__(self, name: str, folder: Path, seconds: float, input_seconds: float) -> None:
        self.target = targets.find(name)
        self.scratch = Path(tempfile.mkdtemp(prefix="starloom-fuzz-"))
        self._findings = folder / "findings"
        self._seconds, self._input_seconds = seconds, input_seconds
        self._seen: set[str] = set()
        self._running = folder / "last-input"
        self._accepted: set[int] = set()
        self._parents: dict[bytes, None] = {}
        self._inputs = 0
        self._started = self._slowest = 0.0

    def run(self, data: bytes) -> None:
        before = time.process_time()
        self._started = self._started or before
        if before - self._started > self._seconds:
            self._finish(before - self._started)
        self._inputs += 1
        self._running.write_bytes(data)
        signal.setitimer(signal.ITIMER_PROF, self._input_seconds)
        try:
            if targets.check(self.target, data, self.scratch / "input", quick=True):
                self._accepted.add(hash(data))
        except Exception as error:
            self._keep(data, error)
        signal.setitimer(signal.ITIMER_PROF, 0)
        self._running.unlink()
        self._slowest = max(self._slowest, time.process_time() - before)

    def mutate(self, data: bytes, max_size: int, seed: int) -> bytes:
        """Most of a corpus is refused at once, so prefer the part that reaches the later steps."""
        chance = random.Random(seed)
        if hash(data) in self._accepted:
            self._parents[data] = None
        elif self._parents and chance.random() < 0.8:
            data = chance.choice(list(self._parents))
        if self.target.MUTATE_AS_TEXT and chance.random() < 0.85:
            return mutate_text(data, chance)[:max_size]
        return atheris.Mutate(data, max_size)

    def _keep(self, data: bytes, error: BaseException) -> None:
        cause = error.__cause__ or error
        frames = traceback.extract_tb(cause.__traceback__)
        last = [frames[0], *(f for f in frames if re.search("/(starloom|targets)/", f.filename))][
            -1
        ]
        kind = f"{type(cause).__name__} at {Path(last.filename).name}:{last.lineno}"
        if kind not in self._seen:
            self._seen.add(kind)
            self._findings.mkdir(exist_ok=True)
            path = self._findings / hashlib.sha256(data).hexdigest()[:8]
            path.write_bytes(data)
            print(f"finding: {path.name} {kind}: {str(cause)[:120]!a}", flush=True)
            traceback.print_exception(error)

    def _finish(self, seconds: float) -> None:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
        print(
            f"totals: {self._inputs} inputs ({len(self._accepted)} accepted) in {seconds:.0f} s, "
            f"slowest {self._slowest:.2f} s, peak {peak} MiB, {len(self._seen)} findings",
            flush=True,
        )
        shutil.rmtree(self.scratch)
        os._exit(bool(self._seen))  # libFuzzer can stop on wall time only


def main(name: str, work: str, seconds: str, input_seconds: str, mib: str, size: str) -> None:
    if not sanitized.install():  # ASan reserves terabytes, so it has only libFuzzer's limit
        resource.setrlimit(resource.RLIMIT_DATA, (int(mib) << 20,) * 2)
    # An input that runs out of CPU time ends the process, even from within C++.
    faulthandler.register(signal.SIGPROF, chain=True)
    _instrument_imports()
    folder = Path(work)
    campaign = Campaign(name, folder, float(seconds), float(input_seconds))
    (corpus := folder / "corpus").mkdir(exist_ok=True)
    (findings := folder / "findings").mkdir(exist_ok=True)
    for number, seed in enumerate(targets.seeds(campaign.target, campaign.scratch / "seeds")):
        targets.check(campaign.target, seed, campaign.scratch / "input")  # imports all it needs
        (corpus / f"seed{number}").write_bytes(seed)
    flags = {
        "max_len": size,
        "mutate_depth": 1,
        "rss_limit_mb": mib,
        "timeout": _DEADLOCK_S,
        "report_slow_units": _DEADLOCK_S,
        "artifact_prefix": f"{findings}/",
    }
    arguments = [name, *(f"-{flag}={value}" for flag, value in flags.items()), corpus, findings]
    atheris.Setup(list(map(str, arguments)), campaign.run, custom_mutator=campaign.mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
