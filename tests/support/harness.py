"""Run one candidate between guard bands, and compare every element with the float64 reference."""

import torch

from faltung import algorithms
from faltung.algorithms.base import Extras
from faltung.problem import TensorSpec
from support import reference

GUARD = 256


def place(spec, device, fill):
    """A tensor laid out as `spec`, and the buffer around it, all set to `fill`."""
    buffer = torch.full((spec.span + 2 * GUARD + 1,), fill, dtype=spec.dtype, device=device)
    return buffer.as_strided(spec.shape, spec.strides, GUARD + (not spec.aligned)), buffer


def random_tensor(spec, device, generator):
    """Random values, with NaN all round where the dtype has one, so that a stray read shows."""
    distinct = tuple(size if stride else 1 for size, stride in zip(spec.shape, spec.strides, strict=True))
    if spec.dtype.is_floating_point:
        values, fill = torch.randn(distinct, generator=generator, dtype=torch.float64), float("nan")
    else:
        info = torch.iinfo(spec.dtype)
        values = torch.randint(max(info.min, -999), min(info.max, 999) + 1, distinct, generator=generator)
        fill = 77
    tensor, _ = place(spec, device, fill)
    tensor.as_strided(distinct, spec.strides).copy_(values)
    return tensor


def random_call(problem, seed=0):
    """The operands and extras of one call."""
    generator = torch.Generator().manual_seed(seed)
    device, epilogue = problem.device.to_torch(), problem.epilogue

    def draw(spec):
        return random_tensor(spec, device, generator)

    def per_channel(dtype):
        return draw(TensorSpec(problem.result.shape[1:2], (1,), dtype, aligned=False))

    scale = 2.0**-9 * 0.75 if problem.is_integer else 0.75
    extras = {
        "sums": tuple(draw(step.tensor) for step in epilogue.sums),
        "sum_scales": tuple(-0.5 if step.scaled else 1.0 for step in epilogue.sums),
        "input_zero_point": 11 * epilogue.input_zero_point,
        "output_zero_point": 5 * epilogue.output_zero_point,
    }
    if epilogue.bias:
        extras["bias"] = per_channel(epilogue.bias)
    if epilogue.scale:
        wide = torch.promote_types(problem.dtype, torch.float32)
        extras["scale"] = per_channel(wide).mul_(scale) if epilogue.scale == "channel" else scale
    if epilogue.weight_zero_point:
        by_channel = epilogue.weight_zero_point == "channel"
        extras["weight_zero_point"] = per_channel(torch.int32).remainder_(100) if by_channel else 3
    if problem.bias_grad:
        channels = problem.output_gradient.shape[1]
        extras["bias_grad"] = torch.full((channels,), float("nan"), dtype=problem.w.dtype, device=device)
    return draw(problem.first), draw(problem.second), Extras(**extras)


def assert_within(actual, expected, bound, what):
    wrong = ~((actual.double() - expected).abs() <= bound)
    if wrong.any():
        at = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(
            f"{what}: {int(wrong.sum())} of {wrong.numel()} wrong; at {at} {actual[at]}, not {expected[at]}"
        )


def assert_right(problem, candidate, first, second, extras, result):
    """Each element may differ by one rounding of the result, plus the error of sums in float32."""
    what = f"{candidate.id} on {problem}"
    left, right = reference.without_zero_points(problem, first, second, extras)
    raw = reference.convolve(problem, left, right)
    expected = reference.apply_epilogue(problem, raw, extras)
    sum_eps = torch.finfo(torch.promote_types(problem.dtype, torch.float32)).eps
    error = torch.zeros_like(raw)
    if not problem.is_integer:
        # The root of the summed squares of an element's products is the scale of its rounding errors.
        scale = reference.convolve(problem, left.square(), right.square()).sqrt()
        if "direct" not in candidate.attributes | candidate.unknown:
            scale = 8 * scale.max()  # transforms mix the errors of a whole tile
        error += scale * (2.0**-7 if problem.tf32 else 64 * sum_eps)
        if "rounds_twice" in candidate.attributes:
            error += torch.finfo(problem.dtype).eps * (raw.abs() + (0 if extras.bias is None else 5))
    if not problem.epilogue.at_most_bias or (extras.bias is not None and extras.bias.is_floating_point()):
        gain = 2 * abs(reference.per_channel(problem, extras.scale))  # no activation here is steeper than 2
        error = gain * error + 16 * sum_eps * (gain * raw.abs() + expected.abs() + 1)
    if result.is_floating_point():
        info = torch.finfo(result.dtype)
        assert_within(result, expected, error + info.eps * (expected.abs() + info.tiny), what)
    else:
        info = torch.iinfo(result.dtype)
        low, high = (
            (value.round() + extras.output_zero_point).clamp(info.min, info.max)
            for value in (expected - error, expected + error)
        )
        assert_within(result, (low + high) / 2, (high - low) / 2, what)
    if problem.bias_grad:
        gradient = (first if problem.transposed else second).double().transpose(0, 1).flatten(1)
        expected = gradient.sum(1)
        bound = 64 * sum_eps * gradient.norm(dim=1) + torch.finfo(result.dtype).eps * expected.abs()
        assert_within(extras.bias_grad, expected, bound, f"bias gradient of {what}")


def check_candidate(problem, candidate, seed=0):
    """Build it from its id alone, as another process would, and return its checked result."""
    algorithm = algorithms.get(candidate.algorithm)
    assert algorithm.candidate(problem, candidate.id) == candidate
    first, second, extras = random_call(problem, seed)
    result, buffer = place(problem.result, first.device, 77)
    result.fill_(float("nan") if result.is_floating_point() else 99)
    algorithm.build(problem, candidate).write(first, second, result, extras)
    assert_right(problem, candidate, first, second, extras, result)
    written = result.clone()
    result.fill_(77)
    assert (buffer == 77).all(), f"{candidate.id} wrote outside its result on {problem}"
    return written
