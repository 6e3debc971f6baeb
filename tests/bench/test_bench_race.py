import contextlib
from dataclasses import replace

import pytest
import torch

import faltung
from faltung import selection
from faltung.algorithms.base import Candidate
from faltung.bench import ceilings, race, schedule
from faltung.bench.contest import Contest, jobs_of, report_of, unfinished
from faltung.bench.layers import LAYOUTS, problems_of
from faltung.bench.results import Journal
from faltung.bench.rivals import Stock, compiled_sum_relu, stock_at_its_best
from faltung.calls import state
from faltung.devices import describe
from faltung.problem import PASSES
from faltung.selection.measure.operands import random_operands
from faltung.workloads import Layer, load
from support import reference
from support.harness import assert_right
from support.problems import DEVICE

LIMITS = ceilings.Ceilings(1e12, 1e11, 2.0)
PLAIN = Layer(
    "net", "a", 1, 2, 16, 16, (12, 12), (3, 3), (1, 1), ((1, 1), (1, 1)), (1, 1), 1, False, (0, 0), True
)
LINE = Layer("net", "b", 1, 2, 4, 6, (17,), (4,), (2,), ((2, 2),), (2,), 2, False, (0,), True)
GEOMETRIES = {
    "plain": PLAIN,
    "1D": LINE,
    "1D uneven": replace(LINE, padding=((1, 3),)),
    "1D transposed": replace(LINE, transposed=True, output_padding=(1,)),
    "uneven and cropped": replace(PLAIN, padding=((2, 1), (-1, 0)), stride=(2, 1)),
    "uneven transposed": replace(PLAIN, padding=((2, 1), (0, 1)), stride=(2, 3), transposed=True),
}


@pytest.fixture(autouse=True)
def fresh_selection():
    selection.reset()


def contest(dtype=torch.float32, post_ops=False, **demands):
    policy = state.resolve(faltung.Policy(**{"search": "heuristic"} | demands))
    return Contest(describe(DEVICE), dtype, "channels-last", policy, post_ops)


def run(contest, layers, passes=None, journal=None):
    jobs, journal = jobs_of(contest, layers, passes), journal or Journal(None)
    raced = list(schedule.run(unfinished(jobs, journal), journal, race.prepare, race.measure))
    return report_of(jobs, journal, LIMITS, []), raced


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", GEOMETRIES)
def test_pytorchs_side_computes_the_same_pass(name, layout):
    layer = GEOMETRIES[name]
    for problem in problems_of(layer, torch.float64, layout, describe(DEVICE), faltung.Policy()).values():
        first, second, extras = random_operands(problem)
        result, *bias_grad = Stock(layer, problem).convolution(first, second, extras)()
        expected = reference.apply_epilogue(problem, reference.convolve(problem, first, second), extras)
        torch.testing.assert_close(result, expected)
        assert len(bias_grad) == (problem.kind == "wgrad")
        if bias_grad:
            gradient = first if layer.transposed else second
            torch.testing.assert_close(bias_grad[0], gradient.transpose(0, 1).flatten(1).sum(1))


def test_pytorch_keeps_channels_last_in_1d():
    problem = contest().problem(replace(LINE, groups=1), "forward")
    (result,) = Stock(replace(LINE, groups=1), problem).convolution(*random_operands(problem))()
    assert result.stride(1) == problem.result.strides[1] == 1


def test_the_rival_is_stock_and_the_flags_come_back():
    cudnn = torch.backends.cudnn
    before = cudnn.benchmark, cudnn.conv.fp32_precision
    with faltung.enabled(search="heuristic"):
        with stock_at_its_best(tf32=False):
            assert cudnn.benchmark
            torch.conv1d(torch.ones(1, 1, 3), torch.ones(1, 1, 3))
        assert faltung.stats().calls == 0
        assert state.enabled_policy().search == "heuristic"
    assert (cudnn.benchmark, cudnn.conv.fp32_precision) == before


def test_only_a_models_first_layer_has_no_input_gradient():
    assert len(jobs_of(contest(), load("hard"))) == 3 * 6
    passes = [(job.layer.name, job.layer_pass) for job in jobs_of(contest(), load("resnet50")[:2])]
    assert passes == [("conv0", "forward"), ("conv0", "wgrad"), *(("conv1", name) for name in PASSES)]
    assert [job.layer_pass for job in jobs_of(contest(), load("resnet50")[:1], ["dgrad"])] == ["dgrad"]


def test_equal_layers_are_measured_once_and_a_rerun_resumes(tmp_path):
    layers, path = [PLAIN, replace(PLAIN, model="other", name="z", count=3)], tmp_path / "run.jsonl"
    report, raced = run(contest(), layers, ["forward"], Journal(path))
    assert len(raced) == 1
    assert [row["model"] for row in report["rows"]] == ["net", "other"]
    assert not any("wrong" in row for row in report["rows"])

    again, raced = run(contest(), layers, ["forward", "wgrad"], Journal(path))
    assert [job.layer_pass for job in raced] == ["wgrad"]
    assert again["rows"][0] == report["rows"][0]
    assert len(unfinished(jobs_of(contest(deterministic=True), layers, ["forward"]), Journal(path))) == 1


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda result: result.mul_(1.01), "element"),
        (lambda result: result[1, 5, 6, 7].add_(9), "1 of 4608 elements differ from PyTorch's"),
        (lambda result: result[1, 5, 6, 7].fill_(float("nan")), "NaN"),
    ],
    ids=["slightly off", "one unsampled element", "one NaN"],
)
def test_a_wrong_result_is_caught(monkeypatch, spoil, words):
    call = selection.Plan.__call__

    def spoilt(plan, *operands):
        result = call(plan, *operands)
        spoil(result)
        return result

    monkeypatch.setattr(selection.Plan, "__call__", spoilt)
    report, _ = run(contest(tf32=False), [PLAIN], ["forward"])
    assert words in report["rows"][0]["wrong"]


def test_a_layer_too_big_for_the_device_is_reported_and_the_rest_go_on():
    huge = replace(PLAIN, name="huge", batch=2**20, size=(2**12, 2**12))
    report, _ = run(contest(), [huge, PLAIN], ["forward"])
    assert report["rows"][0]["failure"] == "it is too big for the device's memory"
    assert report["summaries"]["PyTorch"]["models"]["net"]["left_out"] == 1


@pytest.mark.host
def test_pytorch_is_not_raced_where_it_would_corrupt_the_heap(monkeypatch):
    monkeypatch.setattr(Stock, "convolution", lambda *_: pytest.fail("PyTorch's kernel was called"))
    narrow = replace(PLAIN, in_channels=4, kernel=(1, 1), stride=(2, 2), padding=((0, 0), (0, 0)))
    (row,) = run(replace(contest(), device=describe("cpu")), [narrow], ["wgrad"])[0]["rows"]
    assert "corrupts the heap" in row["failure"]


def test_each_policy_gets_its_own_choice_and_equal_choices_one_time():
    free = contest(force="torch")
    demands = {"same": {}, "gemm": {"force": "gemm"}, "impossible": {"workspace_limit": 0}}
    variants = tuple((name, replace(free.policy, **fields)) for name, fields in demands.items())
    (row,) = run(replace(free, variants=variants), [PLAIN], ["forward"])[0]["rows"]
    same, gemm, impossible = row["variants"].values()
    assert (same["winner"], same["us"]) == ("torch", row["us"])
    assert gemm["winner"].startswith("gemm") and "wrong" not in gemm
    assert impossible["failure"].startswith("NoCandidateError")
    if DEVICE == "cuda":
        assert 0 <= gemm["peak"] <= gemm["workspace"]


def test_post_ops_race_the_fused_forward_pass():
    raced = contest(post_ops=True, dtype=torch.bfloat16 if DEVICE == "cuda" else torch.float32)
    (row,) = run(raced, [PLAIN])[0]["rows"]
    assert row["layer_pass"] == "forward" and "wrong" not in row
    assert list(row["rivals"]) == ["eager PyTorch", "fused PyTorch"][: 1 + (DEVICE == "cuda")]

    problem = raced.problem(PLAIN, "forward")
    x, w, extras = operands = random_operands(problem)
    stock = Stock(PLAIN, problem)
    results = [stock.eager_sum_relu(*operands)(), stock.sum_relu(x, w, extras.bias, extras.sums[0])]
    if DEVICE == "cuda":
        results.append(compiled_sum_relu(PLAIN, problem)(x, w, extras.bias, extras.sums[0]))
        results.append(stock.cudnn_sum_relu(*operands)())
        assert row["rivals"]["fused PyTorch"] == min(row["fused"].values())
    unfused = Candidate("rival", None, frozenset({"rounds_twice"}))
    for (result,) in results:
        assert result.min() == 0
        assert_right(problem, unfused, x, w, extras, result)


@pytest.mark.parametrize("name", ["plain", "1D transposed"])
def test_int8_goes_in_and_comes_out(name):
    raced = contest(torch.int8)
    problem = raced.problem(GEOMETRIES[name], "forward")
    assert {spec.dtype for spec in (problem.x, problem.w, problem.y)} == {torch.int8}
    (row,) = run(raced, [GEOMETRIES[name]])[0]["rows"]
    assert "wrong" not in row
    assert list(row["rivals"]) == ["Faltung in bfloat16" if DEVICE == "cuda" else "Faltung in float32"]


def test_only_measuring_happens_in_a_turn():
    events = []

    @contextlib.contextmanager
    def turn(job, watch):
        events.append("take")
        yield
        events.append("give")

    def measure(job, watch):
        events.append("measure")
        return {}

    jobs = jobs_of(contest(), [PLAIN], ["forward", "wgrad"])
    list(schedule.run(jobs, Journal(None), lambda job: events.append("prepare"), measure, turn))
    assert events == ["prepare"] * 2 + ["take", "measure", "give"] * 2


def test_the_floor_counts_only_what_a_strided_layer_reads():
    layer = replace(PLAIN, kernel=(1, 1), stride=(2, 2), padding=((0, 0), (0, 0)))
    small, weights, full = 2 * 16 * 6 * 6 * 4, 16 * 16 * 4, 2 * 16 * 12 * 12 * 4
    assert ceilings.least_bytes(contest().problem(layer, "forward")) == 2 * small + weights
    assert ceilings.least_bytes(contest().problem(layer, "dgrad")) == small + weights + full
    floors = [LIMITS.floor_us(*work) for work in ((10, 10), (5 * 10**6, 10), (10, 10**6))]
    assert floors == pytest.approx([2, 5, 10])
