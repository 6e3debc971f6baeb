import random
import time
from collections import Counter
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import faltung
from faltung import selection
from faltung.policy import Policy
from faltung.problem import PASSES
from faltung.selection.measure.verification import random_operands
from faltung.selection.store import plan_files
from support.problems import make_problem, random_problem


@pytest.fixture
def randn(device):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(device)


def global_state():
    states = [torch.get_rng_state(), *torch.cuda.get_rng_state_all()]
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    flags = (cudnn.benchmark, cudnn.deterministic, cudnn.conv.fp32_precision, matmul.fp32_precision)
    modes = (torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda"))
    return [state.tolist() for state in states], random.getstate(), flags, modes, torch.get_num_threads()


def test_tuning_leaves_no_trace_and_a_second_process_does_none(randn, device, new_process):
    x, w = randn(2, 8, 9, 9).requires_grad_(), randn(8, 8, 3, 3).requires_grad_()
    copies = x.detach().clone(), w.detach().clone()

    def step():
        with torch.autocast(device, torch.bfloat16):
            before = global_state()
            faltung.conv(x, w).sum().backward()
            assert global_state() == before
        return faltung.stats()

    cold = step()
    assert torch.equal(x, copies[0]) and torch.equal(w, copies[1])
    assert cold.timed >= 6 and cold.checked == 3
    new_process()
    warm = step()
    assert (warm.timed, warm.checked) == (0, 0)
    assert [replace(row, source="stored") for row in cold] == list(warm)


@pytest.mark.host
def test_tuning_works_under_vmap(randn):
    x, w = randn(3, 2, 4, 9), randn(4, 4, 3)
    with faltung.enabled():
        result = torch.vmap(lambda sample: F.conv1d(sample, w))(x)
    torch.testing.assert_close(result.flatten(0, 1), F.conv1d(x.flatten(0, 1), w))
    assert faltung.stats().checked == 1 and faltung.stats().timed


@pytest.mark.host
def test_any_choice_that_a_random_clock_makes_is_right(randn, monkeypatch, new_process, tmp_path):
    monkeypatch.setattr(time, "perf_counter", random.Random(0).random)
    x, w, chosen = randn(2, 4, 90), randn(4, 4, 3), set()
    for attempt in range(4):
        policy = Policy(
            search="exhaustive", deny="split", cache_dir=tmp_path / str(attempt), tune_budget=None
        )
        torch.testing.assert_close(faltung.conv(x, w, policy=policy), F.conv1d(x, w), atol=1e-4, rtol=0)
        chosen.add(faltung.stats().rows[0].candidate)
        new_process()
    assert len(chosen) > 1


@pytest.mark.host
@pytest.mark.parametrize("kind", PASSES)
def test_no_real_candidate_is_called_wrong(kind, caplog):
    for seed, dtype in enumerate((torch.float64, torch.float32, torch.float16, torch.bfloat16)):
        problem = random_problem(seed, kind, dtype=dtype, device="cpu", rank=1 + seed % 2)
        rows = selection.explain_problem(problem, Policy(search="exhaustive", deny=["split"])).rows
        assert sum(row.error is not None for row in rows) >= 3
    assert not caplog.records


@pytest.mark.parametrize("limit", [None, "1MiB"])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_sample_alone_has_the_same_bits(randn, limit, layout):
    x, w = (t.to(memory_format=layout) for t in (randn(3, 128, 8, 8), randn(128, 128, 3, 3)))
    policy = Policy(batch_invariant=True, workspace_limit=limit)

    def first_sample(batch):
        batch = batch.detach().requires_grad_()
        y = faltung.conv(batch, w, padding=1, policy=policy)
        return y[0], torch.autograd.grad(y, batch, y.detach())[0][0]

    for alone, among_others in zip(first_sample(x[:1]), first_sample(x), strict=True):
        assert torch.equal(alone, among_others)
    assert len({(row.layer_pass, row.candidate) for row in faltung.stats()}) == 2


def test_changing_sizes_take_no_search_each(device, cache_dir):
    rng, policy = random.Random(0), Policy()
    sources = Counter()
    for index in range(500 if device == "cpu" else 100):
        size = (rng.randint(400, 600), rng.randint(400, 600))
        stem = {"batch": 1, "channels": 3, "filters": 8, "stride": 2, "padding": 3}
        problem = make_problem("forward", size, 7, **stem)
        plan = selection.plan_for(problem, policy)
        sources[plan.source] += 1
        if index % 100 == 99:
            x, w, _ = operands = random_operands(problem)
            expected = F.conv2d(x.double(), w.double(), stride=2, padding=3)
            torch.testing.assert_close(plan(*operands), expected.float(), atol=1e-4, rtol=0)
    # A cuDNN plan may refuse some sizes, which then need a choice of their own.
    assert sources.total() - sources["nearby"] <= (1 if device == "cpu" else 4)
    assert len(list(cache_dir.rglob("*.json"))) == sources["measured"]
    # On a GPU an own kernel stands in for cuDNN's plan, and each of its few binaries has a check.
    assert faltung.stats().checked <= sources["measured"] * (1 if device == "cpu" else 6)


def test_an_exported_file_serves_an_empty_store(randn, tmp_path, new_process):
    x, w = randn(2, 8, 40), randn(8, 8, 3)
    expected = faltung.conv(x, w, policy=Policy(force="gemm"))
    assert plan_files.export_plans(tmp_path / "plans.json", Policy()) == 1
    new_process()
    policy = Policy(plans=tmp_path / "plans.json", search="stored", cache_dir=tmp_path / "empty")
    assert torch.equal(faltung.conv(x, w, policy=policy), expected)
    assert [(row.algorithm, row.source) for row in faltung.stats()] == [("gemm", "plan file")]


@pytest.mark.gpu
def test_a_choice_under_capture_is_untimed_and_provisional():
    problem, policy = make_problem("forward", (9, 9), 3, channels=8, filters=8, dtype=torch.float16), Policy()
    x, w, _ = operands = random_operands(problem)
    # Libraries can't start up during a capture, so another layer goes first.
    selection.plan_for(make_problem("forward", (9, 9), 3, channels=16, filters=8, dtype=x.dtype), policy)
    selection.reset()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = selection.plan_for(problem, policy)
        result = captured(*operands)
    assert captured.provisional and (faltung.stats().timed, faltung.stats().checked) == (0, 0)
    assert selection.plan_for(problem, policy).source == "measured"
    graph.replay()
    torch.testing.assert_close(result, F.conv2d(x.double(), w.double()).half(), atol=5e-3, rtol=2e-3)
