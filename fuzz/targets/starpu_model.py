"""StarPU's model files, which are also what `starloom models` exports and imports."""

from collections.abc import Iterator
from pathlib import Path

from starloom.cli import models
from starloom.models import Footprint, Store
from starloom.models.starpu.model_file import read_model
from targets.case import Case, attempt, fixture, shared_files

MUTATE_AS_TEXT = True
_REAL = ["run-2009/vec_r*", "run-v43/vec_linear.node0", "run-1.4.12/*[re].node0", "*/*_22.mirage"]


def check(case: Case) -> bool:
    path = case.write("task.host")
    if not attempt(models.show, str(path), as_json=True):
        return False
    assert attempt(models.show, str(path))
    if case.one_in(100, "plot"):
        attempt(models.plot, str(path), case.folder / "plot.svg")
    if attempt(models.import_, [path], local=case.quick and case.one_in(2, "local")):
        check_stored(case, "task")
    return True


def check_stored(case: Case, task: str) -> None:
    store = Store()
    for key, *_ in store.models(task):
        model = store.load(key)
        for footprint in [*map(Footprint.of_size, (0, 5000, 2**40)), *model.entries]:
            if estimate := model.predict(footprint):
                assert 0 <= estimate.mean < float("inf"), estimate
                assert 0 <= estimate.std < float("inf"), estimate
    attempt(models.show, task, as_json=case.one_in(2, "json"))
    if attempt(models.export, task, str(case.folder / "exported")):
        read_model(case.folder / "exported")


def seeds(folder: Path) -> Iterator[bytes]:
    yield fixture("models/samples/axpy.box")
    for pattern in _REAL:
        yield from shared_files(f"starpu/perfmodels/{pattern}")
