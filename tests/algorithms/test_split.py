import pytest
import torch

from faltung import algorithms
from faltung.algorithms.base import Unsupported
from faltung.algorithms.split import ALGORITHM
from faltung.problem import PASSES, TensorSpec
from support.harness import check_candidate
from support.problems import GPUS, make_problem
from support.seeded import problem_with_post_ops, seeded_problem

CUTS = ["batch2", "space2", "space4"]


def check_most(problems, cut):
    ran = 0
    for problem in problems:
        try:
            candidate = ALGORITHM.candidate(problem, f"split:{cut}:gemm:im2col-1MiB")
        except Unsupported as refusal:
            assert "wholly in the padding" in str(refusal)
            continue
        check_candidate(problem, candidate)
        ran += 1
    assert 2 * ran >= len(problems)


@pytest.mark.host
@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("kind", PASSES)
def test_any_geometry(kind, cut):
    check_most([seeded_problem(seed, kind, batch=3) for seed in range(14)], cut)


@pytest.mark.host
@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("kind", ["forward", "dgrad"])
def test_summed_tensors_are_cut_too(kind, cut):
    dtypes = [torch.float32, torch.int8] * 4
    check_most([problem_with_post_ops(seed, kind, dtype, batch=3) for seed, dtype in enumerate(dtypes)], cut)


def test_parts_of_a_weight_gradient_are_not_rounded():
    problem = make_problem("wgrad", (40,), 3, batch=16, dtype=torch.bfloat16, bias=True)
    check_most([problem], "space4")


@pytest.mark.parametrize("kind", PASSES)
@pytest.mark.parametrize(("batch", "along"), [(21, "batch"), (1, "space")])
def test_parts_are_sized_to_the_limit(batch, along, kind):
    size = (336 // batch, 32)
    problem = make_problem(kind, size, 3, batch=batch, channels=16, filters=16, padding=1, layout="first")
    limit = next(algorithms.get("gemm").candidates(problem, None)).workspace // 5
    best = {}
    for candidate in ALGORITHM.candidates(problem, limit):
        assert candidate.workspace <= limit
        assert "batch_invariant" not in candidate.attributes
        best.setdefault(candidate.inner.algorithm, candidate)
    assert best["gemm"].id == f"split:{along}8:{best['gemm'].inner.id}"
    for candidate in best.values():
        check_candidate(problem, candidate)


@pytest.mark.parametrize("kind", PASSES)
def test_parts_stay_under_2_to_the_31_elements(kind):
    problem = make_problem(kind, (32800, 32800), 3, batch=1, channels=5, filters=5, padding=1, device="cpu")
    assert next(ALGORITHM.candidates(problem, None)).id.startswith("split:space4:")


def test_parts_know_their_alignment(monkeypatch):
    gemm, seen = algorithms.get("gemm"), []
    original = gemm.candidate
    monkeypatch.setattr(
        gemm, "candidate", lambda problem, name: seen.append(problem.x) or original(problem, name)
    )
    problem = make_problem("forward", (5, 5), 3, batch=5, channels=3, layout="first", device=GPUS["sm_90"])
    ALGORITHM.candidate(problem, "split:batch4:gemm:im2col-1MiB")
    parts = [(2, True), (2, False), (1, True)]
    assert seen == [TensorSpec((n, 3, 5, 5), (75, 25, 5, 1), torch.float32, aligned) for n, aligned in parts]


@pytest.mark.parametrize(
    ("candidate_id", "reason"),
    [
        ("split:batch2:gemm:im2col-1MiB", "makes 1 parts"),
        ("split:space2:torch", "not to 'torch'"),
        ("split", "not like"),
    ],
)
def test_refusals_give_a_reason(candidate_id, reason):
    with pytest.raises(Unsupported, match=reason):
        ALGORITHM.candidate(make_problem("forward", (9,), 3, batch=1), candidate_id)
