"""Says which short tasks the program's own thread may run, in the place of a worker."""

import dis
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType

from starloom.data.arguments.code import is_own_function
from starloom.data.arguments.origins import is_own, package_of

_COMPUTING = {"numpy", "scipy", "math", "cmath", "operator", "_operator", "itertools", "starloom"}
_REACHING_OUT = {"open", "input", "exec", "eval", "__import__", "load", "loadtxt", "fromfile"}


def only_computes(bodies: list[object], variables: list[object]) -> bool:
    """Whether these bodies have no means to wait for the program, such as a pipe or a file.

    `variables` has a container, a name and a value for each variable that they use.
    """
    return all(map(_only_computes, [*bodies, *variables[2::3]]))


def _only_computes(value: object) -> bool:
    if isinstance(value, FunctionType) and is_own_function(value):
        return not any(map(_reaches_out, _all_code(value.__code__)))
    if isinstance(value, ModuleType):
        return package_of(value.__name__) in _COMPUTING or is_own(value.__name__)
    if isinstance(value, tuple):
        return all(map(_only_computes, value))
    module = getattr(value, "__module__", None) or type(value).__module__
    return not callable(value) or package_of(module) in _COMPUTING


def _all_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _all_code(constant)


def _reaches_out(code: CodeType) -> bool:
    imports = dis.opmap["IMPORT_NAME"] in code.co_code[::2]
    return imports or not _REACHING_OUT.isdisjoint(code.co_names)
