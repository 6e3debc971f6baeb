from dataclasses import replace

import pytest
import torch

from faltung.activations import ACTIVATIONS
from faltung.algorithms.base import Candidate
from faltung.problem import PASSES, ActivationStep, Epilogue, SumStep, TensorSpec
from faltung.selection.measure import sampling
from faltung.selection.measure.operands import empty
from faltung.selection.measure.verification import Reference, random_operands
from support import reference
from support.problems import make_problem, random_problem

DIRECT = Candidate("gemm:direct", 0, frozenset({"direct"}))
FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


def right_result(problem, operands):
    first, second, extras = operands
    value = reference.convolve(problem, *reference.without_zero_points(problem, first, second, extras))
    value = reference.apply_epilogue(problem, value, extras)
    if problem.bias_grad:
        extras.bias_grad.copy_(
            (first if problem.transposed else second).double().transpose(0, 1).flatten(1).sum(1)
        )
    if not problem.result.dtype.is_floating_point:
        info = torch.iinfo(problem.result.dtype)
        value = (value.round() + extras.output_zero_point).clamp(info.min, info.max)
    return empty(problem.result, first.device).copy_(value)


def checker(problem):
    """A right result, the operands, and a function that says whether a result passes."""
    operands = random_operands(problem)
    expected = Reference(problem, operands)
    return right_result(problem, operands), operands, lambda result: expected.check(result, DIRECT).right


@pytest.mark.parametrize("kind", PASSES)
@pytest.mark.parametrize("chunk", [2**21, 2**9])
def test_right_results_pass_in_any_geometry(kind, chunk, monkeypatch):
    monkeypatch.setattr(sampling, "_CHUNK", chunk)
    for seed in range(40 if chunk > 2**9 else 6):
        problem = random_problem(seed, kind, dtype=FLOATS[seed % 4])
        result, _, passes = checker(problem)
        assert passes(result), problem
        assert not passes(result * 1.5 + 1), problem


@pytest.mark.parametrize("kind", ["forward", "dgrad"])
@pytest.mark.parametrize("dtype", FLOATS[1:])
def test_a_wrong_border_or_far_end_shows(kind, dtype):
    problem = make_problem(kind, (40, 50), 3, batch=5, channels=24, filters=24, padding=1, dtype=dtype)
    result, operands, passes = checker(problem)
    for border in [(..., 0), (..., -1), (..., 0, slice(None)), (..., -1, slice(None))]:
        first = operands.first.clone()
        first[border] = 0
        assert not passes(right_result(problem, operands._replace(first=first)))
    result[-1, -1, -1, -1] += 1
    assert not passes(result)


@pytest.mark.parametrize("position", [0, -1])
def test_one_position_lost_from_a_long_weight_gradient_shows(position):
    problem = make_problem("wgrad", (200, 200), 3, batch=4, padding=1, dtype=torch.bfloat16)
    _, operands, passes = checker(problem)
    second = operands.second.clone()
    second[position, :, position, position] = 0
    assert not passes(right_result(problem, operands._replace(second=second)))


@pytest.mark.parametrize("kind", PASSES)
def test_a_forgotten_flip_shows(kind):
    problem = make_problem(kind, (9,), 3, flip=True)
    _, operands, passes = checker(problem)
    assert not passes(right_result(replace(problem, flip=False), operands))


@pytest.mark.parametrize("transposed", [False, True])
def test_a_wrong_bias_gradient_shows(transposed):
    result, operands, passes = checker(
        make_problem("wgrad", (9,), 3, filters=6, bias=True, transposed=transposed)
    )
    assert passes(result)
    operands.extras.bias_grad[-1] += 1
    assert not passes(result)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_each_part_of_an_epilogue_counts(name):
    summed = SumStep(TensorSpec((2, 4, 30), (0, 1, 4), torch.float16), scaled=True)
    epilogue = Epilogue(torch.float16, "channel", (ActivationStep(name, 0.5), summed))
    problem = make_problem("forward", (32,), 3, dtype=torch.float16, epilogue=epilogue)
    result, operands, passes = checker(problem)
    assert passes(result)
    for fault in ({"bias": None}, {"scale": 1.0}, {"sum_scales": (1.0,)}):
        assert not passes(right_result(problem, operands._replace(extras=operands.extras._replace(**fault))))
    assert not passes(right_result(replace(problem, epilogue=replace(epilogue, steps=(summed,))), operands))


@pytest.mark.parametrize("kind", ["forward", "dgrad"])
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
@pytest.mark.parametrize("out_dtype", [torch.int32, torch.int8, torch.uint8])
def test_integers_are_exact(kind, dtype, out_dtype):
    scaled = out_dtype != torch.int32
    epilogue = Epilogue(torch.int32, "tensor" if scaled else None, (), True, "channel", scaled)
    shape = {"channels": 16, "filters": 16, "groups": 2, "padding": 1}
    problem = make_problem(kind, (9, 9), 3, dtype=dtype, out_dtype=out_dtype, epilogue=epilogue, **shape)
    result, operands, passes = checker(problem)
    assert passes(result)
    assert not passes(result ^ 1)
    for name in ("input_zero_point", "weight_zero_point"):
        assert not passes(
            right_result(problem, operands._replace(extras=operands.extras._replace(**{name: 0})))
        )


@pytest.mark.parametrize("strides", [(0, 0, 0), (1, 1, 1), (0, 1, 0)])
def test_broadcast_overlapping_and_unaligned_operands(strides):
    problem = make_problem("wgrad", (50,), 3, bias=True)
    problem = replace(problem, y=replace(problem.y, strides=strides, aligned=False))
    result, operands, passes = checker(problem)
    assert TensorSpec.of(operands.second) == problem.y
    assert passes(result)


def test_partial_sums_in_half_precision_raise_no_alarm():
    problem = make_problem("wgrad", (64,), 3, batch=32, dtype=torch.bfloat16)
    result, (x, y, _), passes = checker(problem)
    result.zero_()
    for sample in range(32):
        result += reference.convolve(problem, x[sample, None], y[sample, None]).bfloat16()
    assert passes(result)


def truncated(tensor):
    return (tensor.view(torch.int32) & ~0x1FFF).view(torch.float32)


@pytest.mark.parametrize("kind", PASSES)
@pytest.mark.parametrize("seed", range(6))
def test_own_kernels_must_round_both_operands_to_tf32(kind, seed):
    problem = random_problem(seed, kind, channels=16, filters=16, groups=1, padding=0, tf32=True)
    operands = random_operands(problem)
    expected, rounded = Reference(problem, operands), reference.rounded_to_tf32
    own = Candidate("implicit_gemm:64x32x32-w4-s3", 0)
    wrapped, foreign = Candidate(f"split:batch2:{own.id}", 0, inner=own), Candidate("cudnn:eng1", 0)

    def passes(candidate, first, second):
        changed = operands._replace(first=first(operands.first), second=second(operands.second))
        return expected.check(right_result(problem, changed), candidate).right

    assert passes(own, rounded, rounded)
    assert not passes(own, truncated, rounded)
    assert not passes(wrapped, rounded, truncated)
    assert passes(foreign, truncated, truncated)
    assert passes(foreign, torch.clone, torch.clone)


def test_a_long_tf32_sum_that_truncates_as_it_adds_raises_no_alarm():
    problem = make_problem("wgrad", (2**16,), 1, batch=1, channels=8, filters=8, tf32=True)
    operands = random_operands(problem)
    x, y = (reference.rounded_to_tf32(tensor)[0].cpu().double().view(8, -1, 8) for tensor in operands[:2])
    total = torch.zeros(8, 8, dtype=torch.float64)
    for step in torch.einsum("ksp,csp->skc", y, x):
        total = (total.add_(step).view(torch.int64) & -(2**29)).view(torch.float64)
    result = total.float().view(problem.w.shape).to(operands.first.device)
    assert Reference(problem, operands).check(result, Candidate("implicit_gemm:64x32x32-w4-s3", 0)).right


def test_truncation_to_tf32_passes_only_where_it_is_allowed():
    problem = make_problem("forward", (64,), 3, channels=64)
    operands = random_operands(problem)
    first, second = map(truncated, operands[:2])
    result = reference.convolve(problem, first, second).float()
    assert Reference(replace(problem, tf32=True), operands).check(result, DIRECT).right
    assert not Reference(problem, operands).check(result, DIRECT).right
