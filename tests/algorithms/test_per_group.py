import pytest
import torch

from faltung.algorithms.base import Unsupported
from faltung.algorithms.per_group import ALGORITHM
from faltung.problem import PASSES
from support.harness import check_candidate
from support.problems import make_problem
from support.seeded import problem_with_post_ops, seeded_problem

OVER_GEMM = "per_group:gemm:im2col-1MiB"


@pytest.mark.parametrize("kind", PASSES)
def test_any_geometry(kind):
    for seed in range(12):
        problem = seeded_problem(seed, kind, groups=3)
        check_candidate(problem, ALGORITHM.candidate(problem, OVER_GEMM))


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8], ids=str)
@pytest.mark.parametrize("kind", ["forward", "dgrad"])
def test_each_group_gets_its_own_channels_of_the_epilogue(kind, dtype):
    for seed in range(10):
        problem = problem_with_post_ops(seed, kind, dtype, groups=2)
        check_candidate(problem, ALGORITHM.candidate(problem, OVER_GEMM))


@pytest.mark.parametrize("kind", PASSES)
def test_the_best_of_each_inner_algorithm(kind):
    problem = make_problem(
        kind, (9, 8), 3, channels=32, filters=16, groups=2, dtype=torch.bfloat16, bias=True
    )
    best = {}
    for candidate in ALGORITHM.candidates(problem, None):
        assert candidate.id == f"per_group:{candidate.inner.id}"
        best.setdefault(candidate.inner.algorithm, candidate)
    assert {"gemm", "fft"} <= best.keys()
    assert "spreads_nan" in best["fft"].attributes
    for candidate in best.values():
        check_candidate(problem, candidate)


def test_refusals_give_a_reason():
    with pytest.raises(Unsupported, match="one group"):
        list(ALGORITHM.candidates(make_problem("forward", (9,), 3), None))
    with pytest.raises(Unsupported, match="not to 'per_group'"):
        ALGORITHM.candidate(make_problem("forward", (9,), 3, groups=2), f"per_group:{OVER_GEMM}")
