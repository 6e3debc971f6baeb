import json

import pytest
import torch

from faltung import selection
from faltung.algorithms.base import Candidate
from faltung.errors import FaltungError, NoCandidateError
from faltung.policy import Policy
from faltung.problem import ALIGNMENT
from faltung.selection import filtering
from faltung.selection.measure.verification import random_operands
from support import reference
from support.problems import GPUS, make_problem

pytestmark = pytest.mark.host


def batched(batch, kind="forward"):
    return make_problem(kind, (8,), 3, batch=batch, device="cpu")


def test_stored_times_do_not_choose(rivals):
    assert rivals.choose(search="exhaustive") == "gemm:third"
    assert rivals.choose(deterministic=True, search="exhaustive") == "gemm:first"


def test_a_stored_wrong_verdict_is_checked_again(rivals):
    rivals.fakes["gemm:first"].wrong = True
    assert rivals.choose(search="heuristic") == "gemm:second"
    with pytest.raises(FaltungError, match=r"gemm:first failed.*wrong"):
        rivals.choose(deterministic=True)
    rivals.fakes["gemm:first"].wrong = False
    assert rivals.choose(deterministic=True) == "gemm:first"


def test_a_choice_that_fails_raises(rivals):
    rivals.fakes["gemm:first"].error = RuntimeError("the compiler crashed")
    with pytest.raises(FaltungError, match=r"gemm:first failed.*compiler crashed"):
        rivals.choose(deterministic=True)
    rivals.fakes["gemm:first"].error = torch.OutOfMemoryError()
    with pytest.raises(torch.OutOfMemoryError):
        rivals.plan(deterministic=True)(*random_operands(rivals.problem))
    assert set(rivals.built) == {"gemm:first"}


def test_stored_mode_needs_the_rules_choice_on_record(rivals):
    with pytest.raises(NoCandidateError, match="not stored"):
        rivals.choose(deterministic=True, search="stored")
    rivals.choose(deterministic=True)
    assert rivals.choose(deterministic=True, search="stored") == "gemm:first"


def test_the_stock_kernel_is_out_on_a_gpu_even_inside_a_wrapper():
    problem, claims = make_problem("forward", (8,), 3, device=GPUS["sm_90"]), frozenset({"deterministic"})
    wrapper = Candidate("split:torch", 0, claims, inner=Candidate("torch", 0, claims))
    assert "PyTorch" in filtering.refusal(wrapper, problem, Policy(deterministic=True))


@pytest.mark.parametrize("any_alignment", [True, False])
def test_unaligned_tensors_get_the_same_candidate(world, unaligned, any_alignment):
    world.add("gemm:aligned", any_alignment=any_alignment, suits=lambda problem: problem.x.aligned)
    world.add("gemm:other")
    problem = unaligned(world.problem)
    plan, operands = world.plan(problem, deterministic=True), random_operands(problem)
    result = plan(*operands)
    assert plan.candidate.id == "gemm:aligned"
    assert torch.equal(result, reference.convolve(problem, *operands[:2]).float())
    seen = world.operands[0]
    assert (seen.data_ptr() % ALIGNMENT != 0, seen.stride()) == (any_alignment, problem.x.strides)


def test_aligned_copies_count_whether_or_not_they_are_made(world, unaligned):
    world.add("gemm:copies", any_alignment=False)
    world.add("gemm:other")
    copies = world.problem.x.nbytes + world.problem.w.nbytes
    for problem in (world.problem, unaligned(world.problem)):
        assert world.choose(problem, deterministic=True, workspace_limit=copies) == "gemm:copies"
        assert world.choose(problem, deterministic=True, workspace_limit=copies - 1) == "gemm:other"


def test_the_rules_do_not_see_the_batch(world):
    world.add("gemm:dependent", attributes={"deterministic"})
    world.add("gemm:small", suits=lambda problem: problem.batch < 3)
    world.add("gemm:large")
    assert len({world.choose(batched(batch), batch_invariant=True) for batch in (1, 2, 3, 500)}) == 1
    assert world.choose(batched(2), batch_invariant=True) != "gemm:dependent"
    assert world.choose(batched(2, "wgrad"), batch_invariant=True) == "gemm:dependent"


def test_a_need_that_grows_with_the_batch_is_out_under_a_limit(world):
    world.add("gemm:grows", workspace=lambda problem: 10 * problem.batch)
    world.add("gemm:tiled", workspace=lambda problem: min(10 * problem.batch, 1000))
    chosen = {world.choose(batched(batch), batch_invariant=True, workspace_limit=1000) for batch in (1, 500)}
    assert chosen == {"gemm:tiled"}
    assert world.choose(batched(1), batch_invariant=True) == "gemm:grows"


def test_changing_sizes_write_one_record(rivals, cache_dir):
    for size in range(40, 60):
        rivals.choose(make_problem("forward", (size,), 3, device="cpu"), deterministic=True)
    (path,) = cache_dir.rglob("*.json")
    assert json.loads(path.read_text())["entries"][0]["right"] is True
    assert selection.stats().checked == 1
