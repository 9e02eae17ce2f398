"""A blocked matrix update and a reduction. CI also checks this file with `mypy --strict`."""

import numpy as np
from numpy.typing import NDArray

import starloom as sl

Matrix = NDArray[np.float64]


@sl.task
def update(a: sl.In[Matrix], b: sl.In[Matrix], c: sl.InOut[Matrix]) -> None:
    c -= a @ b.T


@sl.task(name="sum of squares")
def add_squares(tile: sl.In, total: sl.Reduce) -> None:
    total += np.square(tile).sum()


@sl.task
def root(total: sl.In[Matrix]) -> float:
    return float(np.sqrt(total))


def main() -> None:
    a, c = np.random.default_rng(0).random((1024, 128)), np.zeros((1024, 1024))
    squares = np.zeros(())
    blocks = [slice(i, i + 256) for i in range(0, 1024, 256)]
    with sl.Runtime():
        for i in blocks:
            for j in blocks:
                update(a[i], a[j], c[i, j])
                add_squares(c[i, j], squares)
        norm: float = root(squares).result()
    assert np.isclose(norm, np.linalg.norm(a @ a.T))
    print(f"Frobenius norm: {norm:.3f}")


if __name__ == "__main__":
    main()
