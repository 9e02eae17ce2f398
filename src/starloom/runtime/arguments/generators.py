"""Sources of random numbers. Drawing from one changes it."""

import sys
from collections.abc import Collection
from types import ModuleType
from typing import Any

from starloom.runtime.arguments.kinds import HANDLE, Kind, Rule
from starloom.runtime.arguments.registry import register, registered

_OF_NUMPY = frozenset({"seed", "get_state", "set_state", "set_bit_generator", "sample", "ranf"})
_OF_TORCH = frozenset(
    [
        "bernoulli",
        "manual_seed",
        "multinomial",
        "normal",
        "poisson",
        "rand",
        "rand_like",
        "randint",
        "randint_like",
        "randn",
        "randn_like",
        "randperm",
    ]
)


def _itself(generator: object) -> object:
    return generator


STATEFUL = Rule(Kind.GENERATOR, _itself)

register("numpy.random.Generator", Rule(Kind.GENERATOR, lambda source: source.bit_generator))
register("numpy.random.RandomState", Rule(Kind.GENERATOR, lambda source: source._bit_generator))
for _name in ("numpy.random.BitGenerator", "numpy.random.SeedSequence", "random.Random"):
    register(_name, STATEFUL)
register("torch.Generator", STATEFUL)
register("random.SystemRandom", HANDLE)  # it has no state


def global_of(module: str) -> Any:
    """The generator behind the functions of `random`, `numpy.random` or `torch`."""
    __import__(module)
    loaded = sys.modules[module]
    if module == "numpy.random":
        return loaded.mtrand._rand
    return loaded._inst if module == "random" else loaded.default_generator


def state_of(value: object) -> object:
    """What keeps the state, or None if it is no generator."""
    rule = registered(type(value))
    return rule.parts(value) if rule and rule.parts and rule.kind is Kind.GENERATOR else None


def attribute_of(module: ModuleType, name: str) -> object:
    """Without loading what a library loads on demand, except NumPy's generators."""
    is_lazy = module.__name__ == "numpy" and name == "random"
    return getattr(module, name) if is_lazy else vars(module).get(name)


def behind(value: object) -> tuple[object, ...]:
    """The generator that a library's function or module draws from, if any."""
    name = getattr(value, "__name__", None)
    if isinstance(value, ModuleType):
        return (global_of(str(name)),) if name in ("random", "numpy.random") else ()
    if not callable(value) or not isinstance(name, str):
        return ()
    if state_of(owner := getattr(value, "__self__", None)) is not None:
        return (owner,)
    module = str(getattr(value, "__module__", ""))
    if module.startswith("numpy.random") and name in _OF_NUMPY:
        return (global_of("numpy.random"),)
    return (global_of("torch"),) if module.startswith("torch") and name in _OF_TORCH else ()


def used_by_libraries(mentions: Collection[str], texts: Collection[str]) -> tuple[object, ...]:
    """SciPy's and pandas' methods draw from NumPy's global generator unless they are given one."""
    draws = "rvs" in mentions or ("sample" in mentions and "pandas" in sys.modules)
    is_given_one = "random_state" in texts
    return (global_of("numpy.random"),) if draws and not is_given_one else ()
