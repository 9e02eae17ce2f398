"""Sets of addresses, against Python's sets."""

import random

import numpy as np
from support import random_view

from starloom.checking.byte_sets import bytes_of
from starloom.data.host_view import address_of


def test_sets_of_bytes_equal_those_of_python():
    def addresses(byte_set):
        return {
            at for run in zip(byte_set.starts, byte_set.ends, strict=True) for at in range(*run)
        }

    rng, base = random.Random(0), np.zeros((7, 8, 9), np.uint8)
    labels = np.arange(base.size).reshape(base.shape) + address_of(base)
    for _ in range(200):
        seeds = rng.random(), rng.random()
        a, b = (random_view(random.Random(seed), base) for seed in seeds)
        in_a, in_b = (set(random_view(random.Random(seed), labels).flat) for seed in seeds)
        rest = bytes_of(a).minus(bytes_of(b))
        assert addresses(rest) == in_a - in_b
        before, at = rest.checksum(), rng.choice(sorted(in_a | in_b) or [address_of(base)])
        base.flat[at - address_of(base)] += 1
        assert (rest.checksum() != before) == (at in in_a - in_b)
