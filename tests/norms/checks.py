"""What the norms' tests share."""

import torch

from support.harness import assert_within

FORWARD = ["partial_moments", "merge_moments", "normalize"]
BACKWARD = ["partial_sums", "merge_sums", "input_gradient"]


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def laid_out(x, layout):
    if layout == "last":
        return x.movedim(1, -1).contiguous().movedim(-1, 1)
    if layout == "sliced":
        return torch.cat([x, x], -1)[..., : x.shape[-1]]
    if layout == "misaligned":
        return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)
    return x


def exactly(value):
    """A float64 copy on the CPU."""
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value.detach().to("cpu", torch.float64, copy=True, memory_format=torch.contiguous_format)
    return value


def assert_rounded(actual, exact, what="result"):
    """One rounding to its dtype, and float32's errors in the terms that make it up."""
    assert actual.shape == exact.shape, what
    bound = torch.finfo(actual.dtype).eps * exact.abs() + 2.0**-16 * exact.square().mean().sqrt().clamp(min=1)
    assert_within(actual.detach().cpu(), exact, bound, what)
