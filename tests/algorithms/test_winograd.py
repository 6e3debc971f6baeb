import pytest
import torch

from faltung.algorithms.base import Unsupported
from faltung.algorithms.winograd import ALGORITHM
from support.harness import check_candidate
from support.problems import make_problem
from support.seeded import problem_with_post_ops, seeded_problem

KINDS = ["forward", "dgrad"]
PLAIN = {"stride": 1, "dilation": 1}


@pytest.mark.parametrize("candidate_id", ["winograd:f2-256KiB", "winograd:f4-256KiB"])
@pytest.mark.parametrize("kernel", [(3,), (3, 3), (1, 3), (3, 1, 3), (3, 3, 3)], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_any_padding_layout_and_groups(kind, kernel, candidate_id):
    for seed, dtype in enumerate([torch.float32, torch.float32, torch.float64, torch.bfloat16]):
        problem = seeded_problem(seed, kind, rank=len(kernel), kernel=kernel, dtype=dtype, **PLAIN)
        check_candidate(problem, ALGORITHM.candidate(problem, candidate_id))


@pytest.mark.parametrize("kind", KINDS)
def test_many_tiles(kind):
    problem = make_problem(kind, (23, 30), 3, channels=40, filters=33, padding=1, bias=True)
    for candidate in ALGORITHM.candidates(problem, 2**19):
        assert candidate.attributes == {"winograd", "spreads_nan", "deterministic"}
        check_candidate(problem, candidate)


@pytest.mark.parametrize("kind", KINDS)
def test_epilogues(kind):
    for seed in range(4):
        problem = problem_with_post_ops(seed, kind, torch.float32, rank=2, kernel=3, **PLAIN)
        check_candidate(problem, next(ALGORITHM.candidates(problem, None)))


@pytest.mark.parametrize(
    ("problem", "reason"),
    [
        (make_problem("wgrad", (9, 9), 3), "weight gradient"),
        (make_problem("forward", (9, 9), 5), "3 taps"),
        (make_problem("forward", (9, 9), 1), "3 taps"),
        (make_problem("forward", (9, 9), 3, stride=2), "stride"),
        (make_problem("forward", (9,), 3, dtype=torch.int8, out_dtype=torch.int32), "integer"),
    ],
)
def test_refusals_give_a_reason(problem, reason):
    with pytest.raises(Unsupported, match=reason):
        list(ALGORITHM.candidates(problem, None))
