"""Real ranks and a simulated cluster follow one rule for where a call runs."""

import dataclasses
import random
import types

import numpy as np
from mpi.programs import runtime
from mpi.ranks import on_ranks
from simulated_toys import LINK, MODES, machine

import starloom as sl
from starloom import _core


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: object
    constant: float = 0.5


HOLDERS = (
    lambda x: x,
    lambda x: x,
    lambda x: [x],
    lambda x: {"x": x, "count": 1},
    lambda x: types.SimpleNamespace(x=x),
    Frozen,
)


def make_random_calls(rt, seed, ran):
    """Returns each call's rank, or -1 for all. A body adds its call's number to `ran`."""
    from starloom.mpi._ranks import home_of

    def body(log, number, *arguments):
        log.append(number)

    def call(modes, arguments):
        task = sl.task(body, modes=dict(enumerate(modes, 2)), cost=1e-6)
        futures.append(task(sl.opaque(ran), len(futures), *arguments))

    rng, futures = random.Random(seed), []
    tiled = sl.TiledArray((4, 4), 2)
    data = [sl.empty(4, owner=owner) for owner in (None, *range(rt.ranks))]
    for each in [tiled, *data]:
        call([sl.Out], [each[1:] if each in data else each])
    arrays = [*data, *(each[::2] for each in data), tiled[1, 1], tiled, np.zeros(3)]
    unwritten = [Frozen(sl.empty(1, owner=rank)) for rank in range(rt.ranks)]
    for _ in range(150):
        modes, arguments = rng.choices(MODES, (5, 1, 2, 1, 1), k=rng.randint(1, 3)), []
        for mode in modes:
            if mode is sl.Reduce:
                arguments.append(rng.choice(arrays))
            elif mode is sl.In and rng.random() < 0.4:
                arguments.append(rng.choice(rng.choice([futures, unwritten])))
            else:
                arguments.append(rng.choice(HOLDERS)(rng.choice(arrays)))
        call(modes, arguments)
    return [home_of(_core.origin_of(future)) for future in futures]


@on_ranks(3)
def test_random_calls_are_placed_alike(comm):
    for seed in range(3):
        with sl.Runtime(simulate=machine(nodes=comm.size, network=LINK)) as rt:
            predicted = make_random_calls(rt, seed, [])
        assert set(predicted) == {-1, *range(comm.size)}
        with runtime(comm) as rt:
            make_random_calls(rt, seed, ran := [])
        assert sorted(ran) == [n for n, rank in enumerate(predicted) if rank in (-1, comm.rank)]
