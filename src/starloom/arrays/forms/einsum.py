"""`einsum`, as matrix products and fused sums."""

import math
import string
from typing import Any

import numpy as np

from starloom._core import arrays as native
from starloom.arrays.forms.basics import is_lazy

Term = tuple[str, Any]  # an array, with a letter for each axis


def einsum(subscripts: Any = None, /, *operands: Any, optimize: Any = False, **options: Any) -> Any:
    if options or len(operands) < 2 or not all(is_lazy(each) and each.size for each in operands):
        return NotImplemented
    dtype = operands[0].dtype
    if dtype.char not in "fdFD" or any(each.dtype != dtype for each in operands):
        return NotImplemented
    if not (parsed := _parse(subscripts, operands)):
        return NotImplemented
    inputs, output = parsed
    path = [(0, 1)]
    if len(operands) > 2:  # it keeps each partial result no larger than the operands
        outlines = [np.broadcast_to(0.0, each.shape) for each in operands]
        text = f"{','.join(inputs)}->{output}"
        path = np.einsum_path(text, *outlines, optimize=optimize or True)[0][1:]
    if any(len(pair) != 2 for pair in path):
        return NotImplemented
    terms = list(zip(inputs, operands, strict=True))
    with np.errstate(all="ignore"):  # as in NumPy's own loops
        for pair in path:
            right, left = (terms.pop(at) for at in sorted(pair, reverse=True))
            terms.append(_contract(left, right, output + "".join(letters for letters, _ in terms)))
    letters, result = terms[0]
    return native.as_owner(result.transpose([*map(letters.index, output)])) if output else result


def _parse(subscripts: object, operands: tuple[Any, ...]) -> tuple[list[str], str] | None:
    """None unless each letter has one length, and stands at most once in an operand."""
    if not isinstance(subscripts, str):
        return None
    given, arrow, output = subscripts.replace(" ", "").partition("->")
    terms = given.split(",")
    if len(terms) != len(operands):
        return None
    unused = "".join(letter for letter in string.ascii_letters if letter not in subscripts)
    counts = [
        a.ndim - len(t) + 3 if "..." in t else 0 for t, a in zip(terms, operands, strict=True)
    ]
    stack = unused[: max(counts)]
    inputs = [
        t.replace("...", stack[len(stack) - n :], 1) for t, n in zip(terms, counts, strict=True)
    ]
    if arrow and stack and "..." not in output:
        return None
    once = "".join(sorted(c for c in given if c.isalpha() and given.count(c) == 1))
    output = output.replace("...", stack, 1) if arrow else stack + once
    lengths: dict[str, int] = {}
    for letters, array in zip(inputs, operands, strict=True):
        if len({*letters} & {*string.ascii_letters}) != len(letters) or len(letters) != array.ndim:
            return None
        if any(lengths.setdefault(c, n) != n for c, n in zip(letters, array.shape, strict=True)):
            return None
    return (inputs, output) if len(lengths.keys() & {*output}) == len(output) else None


def _contract(left: Term, right: Term, needed: str) -> Term:
    """Sums over the letters that nothing else needs."""
    (first, a), (second, b) = left, right
    lengths = dict(zip(first + second, (*np.shape(a), *np.shape(b)), strict=True))
    stack = [c for c in first if c in second and c in needed]
    rows = [c for c in first if c not in second and c in needed]
    columns = [c for c in second if c not in first and c in needed]
    summed = [c for c in lengths if c not in needed]
    kept = "".join(stack + rows + columns)
    sizes = [math.prod(lengths[c] for c in group) for group in (stack, rows, summed, columns)]

    def arranged(letters: str, array: Any, order: list[str]) -> Any:
        moved = array.transpose([letters.index(c) for c in order if c in letters])
        return moved[tuple(slice(None) if c in letters else None for c in order)]

    # BLAS gains nothing on a stack of vectors or of tiny matrices.
    is_product = min(sizes[1:]) > 1 and (not stack or math.prod(sizes[1:]) >= 64)
    if is_product and all(c in first and c in second for c in summed):
        batch = sizes[:1] if stack else []
        a = arranged(first, a, stack + rows + summed).reshape(*batch, *sizes[1:3])
        b = arranged(second, b, stack + summed + columns).reshape(*batch, *sizes[2:])
        return kept, (a @ b).reshape([lengths[c] for c in kept])
    order = [*dict.fromkeys(first + second if np.size(a) >= np.size(b) else second + first)]
    terms = arranged(first, a, order) * arranged(second, b, order)
    kept = "".join(c for c in order if c in needed)
    return kept, terms.sum(tuple(map(order.index, summed))) if summed else terms
