import pytest
import torch

from faltung.algorithms.base import Unsupported
from faltung.algorithms.fft import ALGORITHM
from faltung.problem import PASSES
from support.harness import check_candidate
from support.problems import make_problem
from support.seeded import problem_with_post_ops, seeded_problem


def check_best(problem):
    check_candidate(problem, next(ALGORITHM.candidates(problem, None)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", PASSES)
def test_any_geometry(kind, dtype):
    ran = 0
    for seed in range(16):
        problem = seeded_problem(seed, kind, dtype=dtype)
        try:
            check_best(problem)
            ran += 1
        except Unsupported as refusal:
            assert "one tap" in str(refusal)
    assert ran >= 10


@pytest.mark.parametrize("kind", PASSES)
@pytest.mark.parametrize(
    "layer",
    [
        {"size": (3000,), "kernel": 200, "channels": 10, "filters": 6, "groups": 2, "padding": 7},
        {
            "size": (2000,),
            "kernel": 33,
            "channels": 9,
            "filters": 7,
            "stride": 3,
            "dilation": 2,
            "flip": True,
        },
        {"size": (70, 61), "kernel": (9, 7), "channels": 3, "filters": 3, "groups": 3, "padding": 4},
        {"size": (20, 5, 31), "kernel": (5, 1, 4), "channels": 2, "filters": 3, "stride": (1, 2, 1)},
    ],
    ids=["long", "strided", "depthwise", "3d"],
)
def test_many_blocks_and_tiles(layer, kind):
    problem = make_problem(kind, **layer, bias=True)
    for candidate_id in ("fft:x2-256KiB", "fft:x4-16MiB"):
        check_candidate(problem, ALGORITHM.candidate(problem, candidate_id))


@pytest.mark.parametrize("kind", ["forward", "dgrad"])
def test_epilogues(kind):
    for seed in range(6):
        check_best(problem_with_post_ops(seed, kind, torch.float16, kernel=4, rank=1))


def test_attributes():
    candidate = next(ALGORITHM.candidates(make_problem("forward", (99,), 9), None))
    assert candidate.attributes == {"fft", "spreads_nan", "deterministic"}


@pytest.mark.parametrize(
    ("problem", "reason"),
    [
        (make_problem("forward", (9,), 3, dtype=torch.int8, out_dtype=torch.int32), "integer"),
        (make_problem("forward", (9, 9), 1), "one tap"),
        (make_problem("forward", (10**6,), 10**5), "smallest tile"),
    ],
)
def test_refusals_give_a_reason(problem, reason):
    with pytest.raises(Unsupported, match=reason):
        list(ALGORITHM.candidates(problem, 2**20))
