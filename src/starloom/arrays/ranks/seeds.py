"""Makes random numbers that have no seed the same on all ranks."""
# ruff: noqa: NPY002

import random
from typing import Any

import numpy as np

from starloom._core import arrays as native
from starloom.arrays.ranks.job import job


def share() -> None:
    module: Any = np.random.bit_generator
    fresh = module.randbits  # where NumPy gets the entropy for a generator with no seed
    source = random.Random(job.comm.bcast(fresh(128)))
    module.randbits = lambda bits: (source.getrandbits if native.splits_here() else fresh)(bits)

    own = random.getstate(), np.random.get_state(legacy=False)
    random.setstate(job.comm.bcast(own[0]))
    first = job.comm.bcast(own[1])
    legacy: Any = np.random
    if legacy.get_bit_generator().seed_seq is not None:  # or else the program has seeded it
        np.random.set_state(first)
    shared = random.getstate(), _numpys_state()

    def restore() -> None:
        if random.getstate() == shared[0]:
            random.setstate(own[0])
        if _numpys_state() == shared[1]:
            np.random.set_state(own[1])

    job.on_leaving.append(restore)


def _numpys_state() -> bytes:
    state: Any = np.random.get_state(legacy=False)["state"]
    return b"".join(np.asarray(value).tobytes() for value in state.values())
