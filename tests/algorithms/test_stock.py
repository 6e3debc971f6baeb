from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile

from faltung.algorithms.base import Unsupported
from faltung.algorithms.stock import ALGORITHM, inside_stock
from faltung.problem import PASSES, ActivationStep, Epilogue
from support.harness import assert_right, check_candidate, random_call
from support.problems import GPUS, make_problem
from support.seeded import seeded_problem


@pytest.fixture
def cudnn_flags():
    flags = torch.backends.cudnn.conv
    former = flags.fp32_precision
    yield flags
    flags.fp32_precision = former


def built(problem):
    return ALGORITHM.build(problem, ALGORITHM.candidate(problem, "torch"))


@pytest.mark.parametrize("kind", PASSES)
def test_any_geometry_with_exact_strides(kind):
    for seed in range(40):
        problem = seeded_problem(seed, kind, dtype=torch.float64)
        candidate = ALGORITHM.candidate(problem, "torch")
        check_candidate(problem, candidate)
        call = random_call(problem)
        result = built(problem)(*call)
        assert result.stride() == problem.result.strides
        assert_right(problem, candidate, *call, result)


@pytest.mark.parametrize("kind", PASSES)
@pytest.mark.parametrize(("padding", "after"), [(-3, 6), (6, -3), (-1, 3)])
def test_cropping_more_than_there_is(kind, padding, after):
    problem = make_problem(
        kind, (2,), 3, padding=padding, padding_after=after, bias=True, dtype=torch.float64
    )
    check_candidate(problem, ALGORITHM.candidate(problem, "torch"))


def test_post_ops_follow_the_stock_kernel():
    epilogue = Epilogue(bias=torch.float32, scale="channel", steps=(ActivationStep("relu"),))
    problem = make_problem("forward", (6, 7), 3, epilogue=epilogue)
    check_candidate(problem, ALGORITHM.candidate(problem, "torch"))


@pytest.mark.parametrize("layout", ["first", "last"])
def test_ordinary_layer_is_pytorchs_own_call(layout):
    problem = make_problem("forward", (9, 9), 3, stride=2, padding=1, bias=True, layout=layout, device="cpu")
    x, w, extras = random_call(problem)
    runner = built(problem)

    def operations(call):
        with profile(activities=[ProfilerActivity.CPU], acc_events=True) as profiler:
            result = call()
        return result, [event.name for event in profiler.events()]

    ours, our_operations = operations(lambda: runner(x, w, extras))
    theirs, their_operations = operations(lambda: F.conv2d(x, w, extras.bias, stride=2, padding=1))
    assert torch.equal(ours, theirs)
    assert their_operations == ["aten::conv2d", "aten::convolution", "aten::_convolution", *our_operations]


@pytest.mark.parametrize("kind", PASSES)
def test_cpu_bits_ignore_alignment(kind):
    problem = make_problem(kind, (7, 9), 1, batch=1, channels=67, filters=3, layout="first", device="cpu")
    first, second, extras = random_call(problem)
    runner = built(problem)
    expected = runner(first, second, extras)
    for shift in (1, 4, 8):
        moved = [torch.empty(t.numel() + shift)[shift:].view(t.shape).copy_(t) for t in (first, second)]
        assert torch.equal(runner(*moved, extras), expected)


def test_gradients_refuse_when_the_flag_would_force_tf32(cudnn_flags):
    forward, dgrad, wgrad = (make_problem(kind, (8, 8), 3, device=GPUS["sm_90"]) for kind in PASSES)
    cudnn_flags.fp32_precision = "tf32"
    assert "deterministic" in ALGORITHM.candidate(forward, "torch").unknown
    for problem in (dgrad, wgrad):
        with pytest.raises(Unsupported, match="TF32"):
            ALGORITHM.candidate(problem, "torch")
        assert ALGORITHM.candidate(replace(problem, tf32=True), "torch").workspace is None
    cudnn_flags.fp32_precision = "ieee"
    assert ALGORITHM.candidate(wgrad, "torch").id == "torch"


@pytest.mark.gpu
def test_forward_keeps_float32_while_the_flag_allows_tf32(cudnn_flags):
    cudnn_flags.fp32_precision = "tf32"
    problem = make_problem("forward", (16, 16), 1, channels=128, filters=128)
    check_candidate(problem, ALGORITHM.candidate(problem, "torch"))


def test_integers_are_refused():
    with pytest.raises(Unsupported, match="integer"):
        ALGORITHM.candidate(
            make_problem("forward", (5,), 3, dtype=torch.int8, out_dtype=torch.int32), "torch"
        )


def test_guard_nests():
    with inside_stock:
        with inside_stock:
            assert inside_stock.depth
        assert inside_stock.depth
    assert not inside_stock.depth


@pytest.mark.parametrize(
    ("change", "is_refused"),
    [
        ({}, True),
        ({"channels": 15, "dtype": torch.bfloat16}, True),
        ({"size": (8,)}, True),
        ({"size": (8,), "layout": ("last", "first", "last")}, False),
        ({"size": (4, 8, 8)}, False),
        ({"groups": 4}, False),
        ({"layout": ("first", "last", "first")}, True),
        ({"transposed": True, "stride": (1, 2)}, True),
        ({"channels": 16}, False),
        ({"stride": 1}, False),
        ({"kernel": 3}, False),
        ({"layout": "first"}, False),
        ({"kind": "dgrad"}, False),
        ({"device": GPUS["sm_90"], "tf32": True}, False),
    ],
)
def test_what_corrupts_onednns_heap_is_refused(change, is_refused):
    problem = make_problem(
        **{"kind": "wgrad", "size": (8, 8), "kernel": 1, "stride": 2, "device": "cpu"} | change
    )
    if is_refused:
        with pytest.raises(Unsupported, match="corrupts the heap"):
            ALGORITHM.candidate(problem, "torch")
    else:
        assert ALGORITHM.candidate(problem, "torch").id == "torch"
