"""Rules for random generators and iterators, which any use changes."""

import gc
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from types import ModuleType
from typing import Any

import numpy as np

from starloom import _core
from starloom.data.arguments.kinds import HANDLE, Kind, Rule
from starloom.data.arguments.registry import register, registered
from starloom.data.modes import MODES

# These functions use their library's global generator, but are not methods of it.
_OF_NUMPY = frozenset({"seed", "get_state", "set_state", "set_bit_generator", "sample", "ranf"})
_OF_TORCH = frozenset([
    "bernoulli", "dropout", "manual_seed", "multinomial", "normal", "poisson", "rand", "rand_like",
    "randint", "randint_like", "randn", "randn_like", "randperm",
])  # fmt: skip
_TENSOR_METHODS = frozenset({"bernoulli_", "exponential_", "normal_", "random_", "uniform_"})
_OF_SCIPY = frozenset([
    "basinhopping", "bootstrap", "differential_evolution", "dual_annealing", "kmeans", "kmeans2",
    "permutation_test", "random_array", "rvs",
])  # fmt: skip
SEED_KEYWORDS = frozenset({"random_state", "rng", "seed"})


class _Position:
    """How far an iterator has come."""

    def __init__(self, iterator: object) -> None:
        self.iterator = iterator


def _iterator_parts(iterator: object) -> list[object]:
    """Its position, and the arrays, generators and iterators that it takes its items from."""
    kept = gc.get_referents(iterator)
    with suppress(ValueError):  # it is closed
        kept += iterator.operands if isinstance(iterator, np.nditer) else ()
    kept += [item for each in kept if type(each) is tuple and len(each) < 16 for item in each]
    sources = [e for e in kept if isinstance(e, np.ndarray | Iterator) or state_of(e) is not None]
    return [_Position(iterator), *sources]


class _AllWritten:
    """As a rule's `modes`, it gives every part the mode InOut."""

    def __getitem__(self, part: int) -> object:
        return "an iterator's source", MODES["InOut"], True


STATEFUL = Rule(Kind.GENERATOR, lambda generator: generator)
ITERATOR = Rule(
    Kind.CUSTOM, _iterator_parts, by_reference=True, host_only=True, modes=lambda _: _AllWritten()
)

register(_Position, Rule(Kind.GENERATOR, lambda position: position.iterator))
register("numpy.random.Generator", Rule(Kind.GENERATOR, lambda source: source.bit_generator))
register("numpy.random.RandomState", Rule(Kind.GENERATOR, lambda source: source._bit_generator))
for _name in ("numpy.random.BitGenerator", "numpy.random.SeedSequence", "random.Random"):
    register(_name, STATEFUL)
register("torch.Generator", STATEFUL)
register("random.SystemRandom", HANDLE)  # it has no state


def global_of(module: str) -> Any:
    """The generator behind the functions of `random`, `numpy.random` or `torch`."""
    __import__(module)  # outside starloom
    loaded = sys.modules[module]
    if module == "numpy.random":
        return loaded.mtrand._rand
    return loaded._inst if module == "random" else loaded.default_generator


def state_of(value: object) -> object:
    """The object that keeps a generator's state, or None if the value is no generator."""
    rule = registered(type(value))
    return rule.parts(value) if rule and rule.parts and rule.kind is Kind.GENERATOR else None


def name_of_module(module: ModuleType) -> str:
    """Those of `starloom.numpy` count as NumPy's own."""
    name = str(vars(module).get("__name__"))
    return name.removeprefix("starloom.") if name.startswith("starloom.numpy") else name


def attribute_of(module: ModuleType, name: str) -> object:
    """Like `getattr`, but it loads nothing on demand, except from `numpy.random`."""
    is_lazy = f"{name_of_module(module)}.{name}.".startswith("numpy.random.")
    return getattr(module, name, None) if is_lazy else vars(module).get(name)


def used_by(value: object) -> tuple[object, ...]:
    """The generator that a library's function or module draws from, if any."""
    if isinstance(value, ModuleType):
        module = name_of_module(value)
        return (global_of(module),) if module in ("random", "numpy.random") else ()
    if type(value) is _core.arrays.Function:
        return used_by(value.__wrapped__)
    name = getattr(value, "__name__", None)
    if not callable(value) or not isinstance(name, str):
        return ()
    if state_of(owner := getattr(value, "__self__", None)) is not None:
        return (owner,)
    module = str(getattr(value, "__module__", ""))
    if module.startswith("numpy.random") and name in _OF_NUMPY:
        return (global_of("numpy.random"),)
    is_layer = module.startswith("torch.nn.modules.") and name != "Module"  # with random weights
    draws = is_layer or module == "torch.nn.init" or name in _OF_TORCH
    return (global_of("torch"),) if module.startswith("torch") and draws else ()


def used_by_libraries(mentions: Collection[str], texts: Collection[str]) -> tuple[object, ...]:
    """SciPy's and pandas' methods draw from NumPy's global generator unless they are given one."""
    names = set(mentions)
    draws = (
        not names.isdisjoint(_OF_SCIPY)
        or names >= {"gaussian_kde", "resample"}
        or ("sparse" in names and not names.isdisjoint({"rand", "random"}))
        or ("sample" in names and "pandas" in sys.modules)
    )
    found = [global_of("numpy.random")] if draws and SEED_KEYWORDS.isdisjoint(texts) else []
    if "torch" in sys.modules and not names.isdisjoint(_TENSOR_METHODS):
        found += [] if "generator" in texts else [global_of("torch")]
    return tuple(found)
