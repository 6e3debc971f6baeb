"""Every algorithm's stated workspace, against what the allocator really hands out."""

import contextlib
import itertools

import pytest
import torch

from faltung import algorithms
from faltung.algorithms.base import Unsupported
from faltung.launch.kernel import Launch
from faltung.problem import PASSES
from support.harness import random_call
from support.hopper import HOPPER
from support.memory import peak_bytes
from support.problems import DEVICE, GPUS, make_problem
from support.seeded import problem_with_post_ops, seeded_problem

MIB = 2**20
# The interpreter's allocations are not a kernel's.
NEED_A_GPU = ("cudnn", "implicit_gemm", "sliding", "halo", "depthwise")
BOUNDED = [
    pytest.param(name, marks=[pytest.mark.gpu] * (name in NEED_A_GPU))
    for name in algorithms.NAMES
    if name != "torch"
]
LAYERS = {
    "dense": {"size": (30, 28), "kernel": 3, "padding": 1, "channels": 48, "filters": 40, "batch": 3},
    "pointwise": {"size": (20, 24), "kernel": 1, "channels": 64, "filters": 96, "batch": 4},
    "patches": {"size": (48, 64), "kernel": 4, "stride": 4, "channels": 3, "filters": 80},
    "grouped": {"size": (8, 9, 10), "kernel": 3, "channels": 24, "filters": 48, "groups": 3, "flip": True},
    "depthwise": {"size": (40, 41), "kernel": 5, "stride": 2, "channels": 32, "filters": 32, "groups": 32},
    "long": {"size": (6000,), "kernel": 256, "channels": 8, "filters": 8, "batch": 1},
    "stem": {"size": (50, 52), "kernel": 7, "stride": 2, "padding": 3, "channels": 3, "filters": 20},
}
HUGE = [
    {"size": (5, 1090, 1922), "kernel": 3, "channels": 256, "filters": 64, "batch": 1},
    {"size": (1024, 1024), "kernel": 1, "channels": 1, "filters": 1, "batch": 1024, "dtype": torch.float16},
    {"size": (32800, 32800), "kernel": 3, "padding": 1, "channels": 2, "filters": 2, "groups": 2, "batch": 1},
    {"size": (10**6,), "kernel": 300000, "channels": 2, "filters": 2, "flip": True},
    {"size": (4000, 4000), "kernel": 3, "dilation": 1500, "stride": 100},
    {"size": (4,), "kernel": 1, "channels": 100000, "filters": 100000},
]


def listed(name, problem, limit):
    with contextlib.suppress(Unsupported):
        yield from algorithms.get(name).candidates(problem, limit)


def assert_within_stated(problem, candidate):
    runner = algorithms.get(candidate.algorithm).build(problem, candidate)
    call = random_call(problem)
    result = problem.result.span * problem.result.dtype.itemsize
    used = peak_bytes(lambda: runner(*call), DEVICE) - result
    assert 0 <= used <= candidate.workspace, f"{candidate} took {used} bytes on {problem}"


def test_the_measure_sees_what_is_held_at_once():
    def call():
        held = torch.empty(1000, device=DEVICE)
        torch.empty(500, device=DEVICE)
        torch.empty(300, device=DEVICE)
        return held

    assert peak_bytes(call, DEVICE) == 6000


@pytest.mark.parametrize("kind", PASSES)
@pytest.mark.parametrize("name", BOUNDED)
def test_stated_need_covers_the_real_peak(name, kind):
    if (name, kind) == ("winograd", "wgrad"):
        pytest.skip("no such pass")
    if name in ("sliding", "halo") and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs a Hopper GPU")
    measured = 0
    wraps = name in ("per_group", "split")
    one_each = wraps or name in NEED_A_GPU  # kernels take seconds to compile
    settings = [
        ("first", torch.bfloat16, None),
        ("last", torch.float32, 2 * MIB),
        ("view", torch.float64, None),
    ]
    for index, layer in enumerate(LAYERS.values()):
        for layout, dtype, limit in [settings[index % 2]] if one_each else settings:
            problem = make_problem(kind, **layer, layout=layout, dtype=dtype, bias=layout != "view")
            for candidate in itertools.islice(listed(name, problem, limit), 2 if name == "gemm" else 1):
                assert_within_stated(problem, candidate)
                measured += 1
    assert measured


@pytest.mark.host
@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU measures the real kernels")
@pytest.mark.parametrize("kind", PASSES)
@pytest.mark.parametrize("name", ["implicit_gemm", "sliding", "halo"])
def test_stated_need_covers_what_is_allocated_around_the_kernels(name, kind, monkeypatch):
    monkeypatch.setattr(Launch, "__call__", lambda *_: None)
    measured = 0
    for layer, (layout, dtype) in itertools.product(
        LAYERS.values(), [("first", torch.bfloat16), ("last", torch.float32), ("view", torch.float16)]
    ):
        fields = {"layout": layout, "dtype": dtype, "tf32": dtype == torch.float32, "device": HOPPER}
        problem = make_problem(kind, **layer, **fields)
        for candidate in itertools.islice(listed(name, problem, None), 1):
            assert_within_stated(problem, candidate)
            measured += 1
    assert measured


@pytest.mark.parametrize("kind", PASSES)
@pytest.mark.parametrize("name", ["gemm", "fft"])
def test_stated_need_on_odd_geometries(name, kind):
    for seed in range(12):
        problem = seeded_problem(seed, kind)
        for candidate in itertools.islice(listed(name, problem, 2**18), 1):
            assert_within_stated(problem, candidate)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.uint8], ids=str)
@pytest.mark.parametrize("kind", ["forward", "dgrad"])
def test_stated_need_with_any_epilogue(kind, dtype):
    for seed in range(6):
        layer = {"size": (24, 25), "rank": 2, "channels": 36, "filters": 48}
        problem = problem_with_post_ops(seed, kind, dtype, **layer)
        assert_within_stated(problem, algorithms.get("gemm").candidate(problem, "gemm:im2col-1MiB"))


def hard_problems(kind, device):
    for layer, layout in itertools.product([*LAYERS.values(), *HUGE], ["first", "last"]):
        yield make_problem(kind, **layer, layout=layout, bias=True, device=device)
    for seed in range(20):
        yield seeded_problem(seed, kind, dtype=torch.bfloat16, device=device)
        if kind != "wgrad":
            yield problem_with_post_ops(seed, kind, (torch.float16, torch.int8)[seed % 2], device=device)


@pytest.mark.host
@pytest.mark.parametrize("kind", PASSES)
def test_a_cpu_runs_anything_repeatably_in_one_mebibyte(kind):
    wanted = {"deterministic", "batch_invariant"}
    for problem in hard_problems(kind, "cpu"):
        assert any(
            candidate.workspace <= MIB and candidate.any_alignment and wanted <= candidate.attributes
            for candidate in listed("gemm", problem, MIB)
        ), problem


@pytest.mark.host
@pytest.mark.parametrize("kind", PASSES)
def test_a_gpu_runs_anything_in_no_bytes(kind):
    for problem in hard_problems(kind, GPUS["sm_90"]):
        needs = (c.workspace for name in ("implicit_gemm", "depthwise") for c in listed(name, problem, 0))
        assert 0 in needs, problem
