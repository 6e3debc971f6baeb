"""`search="background"`."""

from concurrent.futures import Future

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import faltung
from faltung import selection
from faltung.launch import compiler
from faltung.policy import Policy
from faltung.selection import background
from support.problems import make_problem


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(background._allowance, "is_left", lambda: True)


@pytest.fixture
def binary(world):
    """That of the fastest candidate, which is still compiling."""
    binary = Future()
    world.add("implicit_gemm:tile", 10, binary=lambda problem: binary)
    world.add("torch", 100, None)
    world.add("gemm:direct", 200)
    return binary


def later(world, problem=None, **fields):
    policy = Policy(search="background", **fields)
    return selection.plan_for(problem or world.problem, policy, earlier=background.PATIENCE)


@pytest.mark.host
def test_an_interim_candidate_serves_until_the_kernels_are_ready(world, binary):
    first = world.plan(search="background")
    assert (first.candidate.id, first.source, selection.stats().checked) == ("torch", "interim", 1)
    waiting = later(world)
    assert (waiting.source, waiting.awaited, world.timed) == ("interim", (binary,), {})
    binary.set_result(None)
    tuned = later(world)
    assert (tuned.candidate.id, tuned.source, tuned.awaited) == ("implicit_gemm:tile", "measured", ())
    world.restart()
    warm = world.plan(search="background")
    assert (warm.candidate.id, warm.source, world.timed) == ("implicit_gemm:tile", "stored", {})


@pytest.mark.host
def test_a_layer_is_tuned_though_no_size_comes_twice(world, binary):
    binary.set_result(None)
    problems = [make_problem("forward", (length,), 3, device="cpu") for length in range(20, 30)]
    ids = [world.choose(problem, search="background") for problem in problems]
    assert (ids[0], ids[-1]) == ("torch", "implicit_gemm:tile")


@pytest.mark.host
@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ({"workspace_limit": 0}, ("gemm:direct", "interim")),
        ({"deny": ["torch"]}, ("gemm:direct", "interim")),
        ({"allow": ["implicit_gemm"]}, ("implicit_gemm:tile", "measured")),
        ({"deterministic": True}, ("implicit_gemm:tile", "rules")),
    ],
)
def test_it_keeps_the_policy_and_waits_where_it_must(world, binary, policy, expected):
    plan = world.plan(search="background", **policy)
    assert (plan.candidate.id, plan.source) == expected


@pytest.mark.host
def test_a_wrong_interim_candidate_does_not_serve(world, binary):
    world.fakes["torch"].wrong = True
    assert world.choose(search="background") == "gemm:direct"


def test_repeated_calls_bring_the_search_to_its_end(device):
    x, w = torch.randn(2, 16, 13, 13, device=device), torch.randn(16, 16, 3, 3, device=device)
    expected = F.conv2d(x.double(), w.double()).float()
    with faltung.enabled(search="background", tf32=False):
        for _ in range(4 * background.PATIENCE):
            assert_close(F.conv2d(x, w), expected, rtol=1e-4, atol=1e-4)
            compiler.wait_for_all()
            assert next(iter(faltung.stats())).source == "interim"
    assert faltung.stats().timed > 1 and faltung.stats().calls == 4 * background.PATIENCE
