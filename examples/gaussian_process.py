"""Fits a Gaussian process by maximum likelihood. Only the import says that Starloom runs it."""

import sys
from typing import Any

from scipy.optimize import minimize

import starloom.numpy as np

Array = Any


def covariance(distances: Array, length: float, height: float) -> Array:
    return height**2 * np.exp(-0.5 * distances / length**2)


def squared_distances(a: Array, b: Array) -> Array:
    return ((a[:, None, :] - b[None, :, :]) ** 2).sum(axis=-1)


def negative_log_likelihood(logarithms: Array, distances: Array, y: Array) -> tuple[float, Array]:
    """And its gradient by the logarithms of the length, the height and the noise."""
    length, height, noise = np.exp(logarithms)
    signal = covariance(distances, length, height)
    k = signal + noise**2 * np.eye(len(y))
    half_log_det = np.log(np.diag(np.linalg.cholesky(k))).sum()
    inverse = np.linalg.inv(k)
    weights = inverse @ y
    slope = inverse - np.outer(weights, weights)
    gradient = [
        0.5 * (slope * signal * distances).sum() / length**2,
        (slope * signal).sum(),
        noise**2 * np.trace(slope),
    ]
    return 0.5 * y @ weights + half_log_det, np.array(gradient)


def truth(x: Array) -> Array:
    return np.sin(3 * x[:, 0]) * np.cos(2 * x[:, 1])


def main(points: int = 500) -> None:
    rng = np.random.default_rng(0)
    x, unseen = rng.uniform(-1, 1, (points, 2)), rng.uniform(-1, 1, (200, 2))
    y = truth(x) + 0.1 * rng.standard_normal(points)
    distances = squared_distances(x, x)

    bounds = [(-4, 2)] * 3
    fit = minimize(negative_log_likelihood, [0, 0, -1], (distances, y), jac=True, bounds=bounds)
    length, height, noise = np.exp(fit.x)
    k = covariance(distances, length, height) + noise**2 * np.eye(points)
    mean = covariance(squared_distances(unseen, x), length, height) @ np.linalg.solve(k, y)
    error = np.sqrt(np.mean((mean - truth(unseen)) ** 2))
    print(f"length {length:.3f}, height {height:.3f}, noise {noise:.3f}; error {error:.3f}")
    assert abs(noise - 0.1) < 0.02
    assert error < 0.05


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
