"""Linear algebra, transforms and conjugate gradients, against NumPy and SciPy with their threads.

Each case runs with `sl.linalg` on plain arrays, if it has the function, and with `starloom.numpy`.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from harness import Targets, interleaved, medians_of, options, require

import starloom as sl
import starloom.numpy as snp

LEAST_TIMED_S = 0.05


class Case(NamedTuple):
    name: str
    function: str | Callable[..., Any]  # its name in `linalg`, or code that takes the namespace
    operands: Callable[[], list[Any]]
    target: float | None
    flops: float | None = None


def random(*shape: int, is_complex: bool = False) -> Any:
    values = np.random.default_rng(shape).standard_normal((1 + is_complex, *shape))
    return values[0] + 1j * values[1] if is_complex else values[0]


def matrices(*shapes: tuple[int, ...], is_complex: bool = False) -> Callable[[], list[Any]]:
    return lambda: [random(*shape, is_complex=is_complex) + at for at, shape in enumerate(shapes)]


def positive_definite(n: int) -> list[Any]:
    a = random(n, n)
    return [a + a.T + 4 * n**0.5 * np.eye(n)]


def poisson(side: int) -> list[Any]:
    line = scipy.sparse.diags([-1.0, 2.0, -1.0], [-1, 0, 1], shape=(side, side))
    return [scipy.sparse.csr_array(scipy.sparse.kronsum(line, line)), random(side * side)]


def conjugate_gradients(np: Any, a: Any, b: Any) -> Any:
    x, r, p = np.zeros_like(b), b.copy(), b.copy()
    old = r @ r
    for _ in range(50):
        q = a @ p
        step = old / (p @ q)
        x += step * p
        r -= step * q
        new = r @ r
        p = r + new / old * p
        old = new
    return x


def cases(scale: int) -> Iterator[Case]:
    """The flops are those of LAPACK's algorithms."""
    for full in (100, 150, 200, 300, 500, 700, 1000, 1500, 2500, 4096):
        n = max(full // scale, 2)
        target = 0.95 if full >= 2500 else 0.9
        yield Case(f"matmul, {full}", "matmul", matrices((n, n), (n, n)), target, 2 * n**3)
    n, z, q, tall, side = (full // scale for full in (4096, 2000, 3000, 100_000, 2048))
    yield Case("solve, 4096", "solve", matrices((n, n), (n,)), 1.25, 2 / 3 * n**3)
    both = matrices((z, z), (z,), is_complex=True)
    yield Case("solve, complex, 2000", "solve", both, 1.0, 8 / 3 * z**3)
    yield Case("cholesky, 4096", "cholesky", partial(positive_definite, n), None, n**3 / 3)
    yield Case("inv, 2000", "inv", matrices((z, z)), None, 8 / 3 * z**3)
    yield Case("qr, 3000", "qr", matrices((q, q)), 1.4, 8 / 3 * q**3)
    yield Case("qr, 100,000 x 128", "qr", matrices((tall, 128)), None, 4 * tall * 128**2)
    yield Case(
        "lstsq, 100,000 x 128", "lstsq", matrices((tall, 128), (tall,)), 4, 2 * tall * 128**2
    )
    yield Case("100,000 solves of 8 x 8", "solve", matrices((tall, 8, 8), (tall, 8, 1)), 1.5)
    yield Case("fft2, 2048", lambda np, a: np.fft.fft2(a), matrices((side, side)), 1.5)
    for name, side, target in [("a million", 1000, 1.5), ("ten thousand", 100, 0.8)]:
        operands = partial(poisson, side // scale)
        yield Case(f"conjugate gradients, {name}", conjugate_gradients, operands, target)


def contenders(case: Case) -> dict[str, Callable[[], Any]]:
    plain = case.operands()
    ours = [sl.sparse.csr_array(a) if scipy.sparse.issparse(a) else snp.array(a) for a in plain]
    sl.wait()
    if callable(case.function):
        calls = {"NumPy": partial(case.function, np, *plain)}
        return calls | {"starloom.numpy": partial(case.function, snp, *ours)}
    return {
        "NumPy": partial(getattr(np.linalg, case.function), *plain),
        "sl.linalg": partial(getattr(sl.linalg, case.function), *plain),
        "starloom.numpy": partial(getattr(snp.linalg, case.function), *ours),
    } | ({"NumPy": partial(np.matmul, *plain)} if case.function == "matmul" else {})


def seconds(call: Callable[[], Any], is_lazy: bool) -> float:
    start, count = time.perf_counter(), 0
    while not count or time.perf_counter() - start < LEAST_TIMED_S:
        result = call()
        if is_lazy:
            sl.wait()
        del result
        count += 1
    return (time.perf_counter() - start) / count


def agree(ours: Any, numpys: Any) -> bool:
    if isinstance(numpys, tuple):
        return all(map(agree, ours, numpys))
    return bool(np.linalg.norm(np.asarray(ours) - numpys) <= 1e-8 * np.linalg.norm(numpys))


def main() -> None:
    chosen = options(__doc__, rounds=7, selects=True)
    targets, dgemm = Targets(enforced=not chosen.smoke), None
    print(f"\n{'':<36}{'NumPy, ms':>10}{'sl.linalg':>11}{'starloom.numpy':>16}{'of dgemm':>10}")
    for case in cases(scale=16 if chosen.smoke else 1):
        if not any(word in case.name for word in chosen.only):
            continue
        calls = contenders(case)
        expected = calls["NumPy"]()
        require(all(agree(call(), expected) for call in calls.values()), case.name)
        timed = {
            name: partial(seconds, call, name == "starloom.numpy") for name, call in calls.items()
        }
        if case.flops and case.function != "matmul":
            dgemm = random(n := 128 if chosen.smoke else 2048, n)
            timed["dgemm"] = partial(seconds, partial(np.matmul, dgemm, dgemm + 1), False)
        taken = medians_of(interleaved(timed, chosen.rounds))
        speeds = {name: taken["NumPy"] / taken[name] for name in calls if name != "NumPy"}
        plain = f"{speeds['sl.linalg']:.2f}" if "sl.linalg" in speeds else "-"
        share = "-"
        if case.flops and "dgemm" in taken:
            share = f"{case.flops / taken['sl.linalg'] / (2 * n**3 / taken['dgemm']):.2f}"
        print(
            f"{case.name:<36}{taken['NumPy'] * 1e3:>10.2f}{plain:>11}"
            f"{speeds['starloom.numpy']:>16.2f}{share:>10}",
            flush=True,
        )
        if case.target:
            targets.at_least(case.name, min(speeds.values()), case.target)
    targets.report()


if __name__ == "__main__":
    main()
