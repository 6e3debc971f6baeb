import random
from dataclasses import replace

import pytest
import torch
from support.harness import check_candidate
from support.problems import make_problem, random_problem, spec

from faltung.algorithms import depthwise_runners
from faltung.algorithms.base import Unsupported
from faltung.algorithms.depthwise import ALGORITHM
from faltung.algorithms.depthwise_geometry import Tile
from faltung.problem import PASSES

FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def random_case(seed, kind, **fixed):
    """A depthwise problem, and a tile drawn from all that fit it."""
    rng = random.Random(f"depthwise{seed}{kind}")
    channels = rng.choice([1, 3, 4, 6, 8])
    shape = {"groups": channels, "channels": channels, "filters": channels * rng.choice([1, 1, 1, 2, 3])}
    problem = random_problem(
        seed, kind, **{"dtype": FLOATS[seed % 3], "rank": (2, 3, 2, 1)[seed % 4]} | shape | fixed
    )
    while True:
        tile = Tile(
            rng.choice([1, 2]),
            rng.randint(1, 4),
            rng.choice([0, 1, 1, 2]),
            rng.choice([3, 8]),
            rng.choice([1, 2]),
        )
        if kind == "wgrad":
            tile = replace(tile, lanes=rng.choice([1, 4, 8]), programs=rng.choice([0, 20]))
        tile = replace(tile, packed=rng.random() < 0.3, staged=rng.random() < 0.15)
        try:
            return problem, ALGORITHM.candidate(problem, tile.id)
        except Unsupported:
            continue


@pytest.mark.parametrize("kind", PASSES)
@pytest.mark.parametrize("seed", range(10))
def test_any_geometry_and_tile(kind, seed):
    check_candidate(*random_case(seed, kind))
