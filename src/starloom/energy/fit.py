"""Least squares that says which of its columns the data can't tell apart."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_FLAT = 0.005**2  # columns that agree to within 0.5% count as the same
_MODEL_ERROR = 0.002  # power is never quite linear in the load, and weak contrasts magnify that
_INVOLVED = 0.05**2
_SPARE_ROWS = 3
_STRETCHES = 16
_EDGE_SHARES = (0.0, 1.0, 10.0, 100.0)
_ROWS_TO_CHOOSE = 10


class Fit(NamedTuple):
    values: Array
    margins: Array  # half of a 95% interval
    groups: list[list[int]]  # only each group's joint effect is known


def fit(x: Array, y: Array, lengths: Array, uncertainties: Array) -> Fit | None:
    """Rows are consecutive windows, whose edges are dated to within `uncertainties`.

    None if there are too few rows. No column may be all zeros.
    """
    weights = lengths**-0.5
    norms = np.linalg.norm(x * weights[:, None], axis=0)
    x = x / norms
    strengths, directions = np.linalg.eigh((x.T / lengths) @ x)
    # Nearly flat directions are fitted too: leaving them out would bias the other columns.
    kept = strengths > 1e-10
    spare = len(y) - int(kept.sum())
    if spare < _SPARE_ROWS:
        return None
    basis = directions[:, kept] / np.sqrt(strengths[kept])
    table = np.column_stack([x @ basis, y])
    shares = _EDGE_SHARES if spare >= _ROWS_TO_CHOOSE else (0.0,)
    trials = [_weighted_fit(table, lengths, uncertainties, share, spare) for share in shares]
    _, values, rows, inverse, residuals = min(trials, key=lambda trial: trial[0])

    variances = np.einsum("ij,jk,ik->i", basis, inverse, basis) * (residuals @ residuals) / spare
    margins = _student(spare) * np.sqrt(variances)
    # Other programs and heat make neighbouring errors alike, so also compare whole stretches.
    count = min(_STRETCHES, len(y))
    pulls = np.array([part.sum(0) for part in np.array_split(rows * residuals[:, None], count)])
    spread = np.linalg.norm(pulls @ inverse @ basis.T, axis=0) * np.sqrt(len(y) / spare)
    margins = np.maximum(margins, _student(count - 1) * spread)
    margins += _MODEL_ERROR * np.linalg.norm(y * weights) * np.linalg.norm(basis, axis=1)
    return Fit(basis @ values / norms, margins / norms, _groups(directions[:, strengths < _FLAT]))


def _weighted_fit(
    table: Array, lengths: Array, uncertainties: Array, edge_share: float, spare: int
) -> tuple[float, Array, Array, Array, Array]:
    """Generalised least squares, and its restricted deviance.

    There are two errors. One grows with a window's length. The other comes from a misdated edge,
    and enters its two windows with opposite signs, so it cancels over longer spans. Their
    covariance is tridiagonal, and the loop divides by its Cholesky factor.
    """
    edges = (edge_share * (uncertainties / (uncertainties.mean() or 1)) ** 2).tolist()
    rows, pivots = table.copy(), (lengths / lengths.mean() + edges[:-1] + edges[1:]).tolist()
    for i in range(1, len(rows) if edge_share else 0):
        carried = edges[i] / pivots[i - 1]
        pivots[i] -= carried * edges[i]
        rows[i] += carried * rows[i - 1]
    rows /= np.sqrt(pivots)[:, None]
    x, y = rows[:, :-1], rows[:, -1]
    inverse = np.linalg.inv(x.T @ x)
    values = inverse @ (x.T @ y)
    residuals = y - x @ values
    misfit = spare * np.log(residuals @ residuals + 1e-300)
    deviance = misfit + np.log(pivots).sum() - np.linalg.slogdet(inverse)[1]
    return deviance, values, x, inverse, residuals


def _student(degrees: int) -> float:
    """The 97.5% point of the t distribution, to 3% from three degrees of freedom on."""
    return 1.96 + 2.4 / degrees + 3.0 / degrees**2


def _groups(flat_directions: Array) -> list[list[int]]:
    links = np.abs(flat_directions @ flat_directions.T)
    groups: list[set[int]] = []
    for column in np.flatnonzero(np.diag(links) > _INVOLVED):
        members = {int(column), *map(int, np.flatnonzero(links[column] > 10 * _INVOLVED))}
        members.add(int(np.argmax(np.where(np.arange(len(links)) == column, 0, links[column]))))
        joined = [group for group in groups if group & members]
        groups = [group for group in groups if not group & members] + [members.union(*joined)]
    return sorted(map(sorted, groups))
