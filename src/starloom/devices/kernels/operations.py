"""NumPy's loops for one element, in the C that CUDA and OpenCL share.

A text is an expression, or statements that return. Its inputs are `a`, `b` and `c`, of type `T`.
`U` is an unsigned type in which integers wrap round, and `R` is a complex number's part.
"""

import math
import platform
import re
from functools import cache
from typing import NamedTuple

import numpy as np

from starloom.devices.kernels.description import Target, Unsupported

C_TYPES = {
    "?": "u8", "b": "i8", "B": "u8", "h": "i16", "H": "u16", "i": "i32", "I": "u32", "l": "i64",
    "L": "u64", "q": "i64", "Q": "u64", "f": "f32", "d": "f64", "F": "c64", "D": "c128",
}  # fmt: skip
# These bits are the numbers of the bytes that a kernel sets.
DIVIDE, OVERFLOW, INVALID = 1, 2, 8

_COMPARISONS = {
    "equal": "a == b", "not_equal": "a != b", "less": "a < b", "less_equal": "a <= b",
    "greater": "a > b", "greater_equal": "a >= b",
}  # fmt: skip
_REAL = _COMPARISONS | {
    "logical_and": "a != 0 && b != 0",
    "logical_or": "a != 0 || b != 0",
    "logical_xor": "(a != 0) != (b != 0)",
    "logical_not": "a == 0",
    "positive": "a",
    "conjugate": "a",
}
_WHOLE = _REAL | {
    **dict.fromkeys(("floor", "ceil", "trunc"), "a"),
    **dict.fromkeys(("maximum", "fmax"), "a > b ? a : b"),
    **dict.fromkeys(("minimum", "fmin"), "a < b ? a : b"),
    "clip": "a = a > b ? a : b; return a < c ? a : c;",
    "bitwise_and": "a & b",
    "bitwise_or": "a | b",
    "bitwise_xor": "a ^ b",
    "absolute": "a",
    "isnan": "0",
    "isinf": "0",
    "isfinite": "1",
}
_BOOLEAN = _WHOLE | {"add": "a | b", "multiply": "a & b", "invert": "!a"}
_UNSIGNED = _WHOLE | {
    "add": "(U)a + (U)b",
    "subtract": "(U)a - (U)b",
    "multiply": "(U)a * (U)b",
    "square": "(U)a * (U)a",
    "negative": "0 - (U)a",
    "invert": "~a",
    "sign": "a > 0",
    "left_shift": "(u64)b < 8 * sizeof(T) ? (U)a << b : 0",
    "right_shift": "(u64)b < 8 * sizeof(T) ? a >> b : 0",
    "floor_divide": "b ? a / b : 0",
    "remainder": "b ? a % b : 0",
    "fmod": "b ? a % b : 0",
    "power": "U r = 1, x = a; for (U n = b; n; n >>= 1, x *= x) r *= n & 1 ? x : 1; return r;",
}
_SIGNED = _UNSIGNED | {
    "absolute": "a < 0 ? 0 - (U)a : (U)a",
    "sign": "(a > 0) - (a < 0)",
    "right_shift": "(u64)b < 8 * sizeof(T) ? a >> b : -(a < 0)",
    "floor_divide": "b == 0 ? 0 : b == -1 ? (T)(0 - (U)a) : a / b - (a % b && (a < 0) != (b < 0))",
    "remainder": "T r = b == 0 || b == -1 ? 0 : a % b; return r && (r < 0) != (b < 0) ? r + b : r;",
    "fmod": "b == 0 || b == -1 ? 0 : a % b",
}
_EXACT_FLOAT = _REAL | {
    **{name: f"{name}(a)" for name in ("sqrt", "floor", "ceil", "trunc", "rint", "fabs")},
    "add": "a + b",
    "subtract": "a - b",
    "multiply": "a * b",
    "divide": "a / b",
    "square": "a * a",
    "reciprocal": "1 / a",
    "negative": "-a",
    "absolute": "fabs(a)",
    "sign": "a > 0 ? 1 : a < 0 ? -1 : a == 0 ? 0 : a",
    "signbit": "copysign((T)1, a) < 0",
    "copysign": "copysign(a, b)",
    "maximum": "a > b || a != a ? a : b",
    "minimum": "a < b || a != a ? a : b",
    "clip": "a = a > b || a != a ? a : b; return a < c || a != a ? a : c;",
    "heaviside": "a != a ? a : a == 0 ? b : (T)(a > 0)",
    "isnan": "a != a",
    "isinf": "a == a && a - a != 0",
    "isfinite": "a - a == 0",
    "fmod": "fmod(a, b)",
    "remainder": """T r = fmod(a, b);
        return r == 0 ? copysign((T)0, b) : (r < 0) != (b < 0) ? r + b : r;""",
    "floor_divide": """if (b == 0) return a / b;
        const T r = fmod(a, b), q = (a - r) / b - (T)(r != 0 && (r < 0) != (b < 0));
        return q == 0 ? copysign((T)0, a / b) : floor(q) + (T)(2 * (q - floor(q)) > 1);""",
    **dict.fromkeys(("deg2rad", "radians"), "a * DEGREE"),
    **dict.fromkeys(("rad2deg", "degrees"), "a * RADIAN"),
}
_TRIGONOMETRIC = ("sin", "cos", "tan", "sinh", "cosh", "tanh")
_EXPONENTIAL = ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "cbrt")
# These come from the device's own library, or depend on the CPU in NumPy.
ROUNDED = {
    "f": {
        **{name: f"{name}(a)" for name in _TRIGONOMETRIC + _EXPONENTIAL},
        **{f"arc{name}": f"a{name}(a)" for name in _TRIGONOMETRIC},
        **dict.fromkeys(("power", "float_power"), "pow(a, b)"),
        "arctan2": "atan2(a, b)",
        "hypot": "hypot(a, b)",
    },
    "c": {
        "absolute": "hypot(a.re, a.im)",
        # NumPy fuses these too, on any CPU that can.
        "multiply": "make_T(fma(a.re, b.re, -(a.im * b.im)), fma(a.re, b.im, a.im * b.re))",
        "square": "make_T(fma(a.re, a.re, -(a.im * a.im)), fma(a.re, a.im, a.im * a.re))",
        "divide": """
        if (b.re == 0 && b.im == 0) return make_T(a.re / fabs(b.re), a.im / fabs(b.re));
        if (fabs(b.re) >= fabs(b.im)) {
            const R ratio = b.im / b.re, scale = 1 / (b.re + b.im * ratio);
            return make_T((a.re + a.im * ratio) * scale, (a.im - a.re * ratio) * scale);
        }
        const R ratio = b.re / b.im, scale = 1 / (b.im + b.re * ratio);
        return make_T((a.re * ratio + a.im) * scale, (a.im * ratio - a.re) * scale);""",
    },
}
_EXACT_COMPLEX = {
    "add": "make_T(a.re + b.re, a.im + b.im)",
    "subtract": "make_T(a.re - b.re, a.im - b.im)",
    "negative": "make_T(-a.re, -a.im)",
    "conjugate": "make_T(a.re, -a.im)",
    "positive": "a",
    "equal": "a.re == b.re && a.im == b.im",
    "not_equal": "a.re != b.re || a.im != b.im",
    "isnan": "a.re != a.re || a.im != a.im",
    "isfinite": "a.re - a.re == 0 && a.im - a.im == 0",
}
EXACT = {"b": _BOOLEAN, "u": _UNSIGNED, "i": _SIGNED, "f": _EXACT_FLOAT, "c": _EXACT_COMPLEX}

# Where an infinity from finite inputs is a division by zero, and not an overflow.
_POLES = {
    **dict.fromkeys(("divide", "floor_divide"), "b == 0"),
    **dict.fromkeys(("reciprocal", "power", "float_power", "log", "log2", "log10"), "a == 0"),
    **dict.fromkeys(("log1p", "arctanh"), "1"),
}


class Operation(NamedTuple):
    inputs: str  # NumPy's characters
    output: str
    text: str
    errors: str  # an expression for the bits above, given also the result `r`; or empty


def find(name: str, types: str, wanted: int, has_scalars: bool, target: Target) -> Operation:
    """`has_scalars` says that each input after the first is the same for all elements."""
    inputs, _, outputs = types.partition("->")
    if name == "divmod":
        name = ("floor_divide", "remainder")[wanted]
    codes = {*inputs, *outputs}
    if not codes <= C_TYPES.keys() or len({C_TYPES[code] for code in inputs}) > 1:
        raise Unsupported(f"{name} for {types}")
    kind, output = np.dtype(inputs[0]).kind, outputs[wanted]
    texts = EXACT[kind] | ROUNDED.get(kind, {})
    text = _cast(inputs, output) if name == "cast" else texts.get(name)
    if has_scalars and kind == "f" and text:
        text = _with_scalars().get(name, text)
    rounds_float32 = inputs[0] in "fF" and re.search(r"/|sqrt", text or "")
    if (
        text is None
        or (codes & {*"dD"} and not target.has_float64)
        or (codes & {*"fF"} and not target.has_float32)
        or (rounds_float32 and not target.divides_float32)
    ):
        raise Unsupported(f"{name} for {types}")
    errors = _errors(name, inputs, output)
    return Operation(inputs, output, *(_spelled(each, inputs[0]) for each in (text, errors)))


@cache
def _with_scalars() -> dict[str, str]:
    """Some versions of NumPy have other code for these, which differs for zeros and infinities."""
    texts = {}
    with np.errstate(all="ignore"):
        if np.isnan(np.power(np.full(2, -np.inf), 0.5)[0]):
            texts["power"] = "b == 2 ? a * a : 2 * b == 1 ? sqrt(a) : pow(a, b)"
    if np.signbit(np.clip(np.full(2, -0.0), 0.0, 1.0)[0]):
        texts["clip"] = "a = a < b || b != b ? b : a; return a > c || c != c ? c : a;"
    return texts


def _cast(source: str, result: str) -> str | None:
    if result in "FD":
        return f"make_{C_TYPES[result]}({'a.re, a.im' if source in 'FD' else 'a, 0'})"
    if source in "FD":
        return None
    if result == "?":
        return "a != 0"
    if source not in "fd" or result in "fd":
        return "a"
    # C leaves open what a float that does not fit becomes, so NumPy gives what the CPU does.
    if platform.machine() != "x86_64" or result in "ILQ":
        return None
    bits = 64 if result in "lq" else 32
    return f"{_fits(result)} ? (i{bits})a : (i{bits})((u{bits})1 << {bits - 1})"


def _fits(result: str) -> str:
    bound = f"{2.0**63 if result in 'lq' else 2.0**31:.1f}f"
    return f"(trunc(a) >= -{bound} && a < {bound})"


def _errors(name: str, inputs: str, output: str) -> str:
    """A GPU keeps no flags, so they are worked out from the values."""
    if inputs[0] not in "fdFD":
        if name not in ("floor_divide", "remainder", "fmod"):
            return ""
        wraps = name == "floor_divide" and inputs[0].islower()
        return f"b == 0 ? {DIVIDE} : {f'b == -1 && a < 0 && r < 0 ? {OVERFLOW} : ' * wraps}0"
    if output not in "fdFD":
        return f"{_fits(output)} ? 0 : {INVALID}" if name == "cast" and output != "?" else ""

    def any_part(test: str, names: str, code: str) -> str:
        parts = [n + part for n in names for part in ((".re", ".im") if code in "FD" else ("",))]
        return f"({' || '.join(test.format(part) for part in parts)})"

    def appears(test: str, unless: str) -> str:
        before = any_part(unless, "abc"[: len(inputs)], inputs[0])
        return f"{any_part(test, 'r', output)} && !{before}"

    is_nan, is_odd = "{0} != {0}", "{0} - {0} != 0"
    pole = _POLES.get(name, "0")
    if inputs[0] in "FD" and name in _POLES:
        pole = "b.re == 0 && b.im == 0"
    infinity = appears(f"({{0}} == {{0}} && {is_odd})", is_odd)
    return (
        f"({appears(is_nan, is_nan)} ? {INVALID} : 0)"
        f" | ({infinity} ? ({pole} ? {DIVIDE} : {OVERFLOW}) : 0)"
    )


def _spelled(text: str, code: str) -> str:
    own, suffix = C_TYPES[code], "f" * (code == "f")
    half_turn, pi = (np.float32(180), np.float32(math.pi)) if code == "f" else (180, math.pi)
    words = {
        "T": own,
        "make_T": f"make_{own}",
        "U": "u64" if own.endswith("64") else "u32",
        "R": "f32" if code == "F" else "f64",
        "DEGREE": f"{float(pi / half_turn)!r}{suffix}",
        "RADIAN": f"{float(half_turn / pi)!r}{suffix}",
    }
    return re.sub(r"\w+", lambda found: words.get(found[0], found[0]), text)
