"""Run a function and its backward pass through the kernels, and compare them with float64."""

import contextlib

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import faltung

# For the sums, as a share of a result's largest value. A result's own rounding comes on top.
SLACK = {torch.float64: 2.0**-44, torch.float32: 2.0**-18, torch.float16: 2.0**-18, torch.bfloat16: 2.0**-18}


def randn(*shape, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, dtype=torch.float64, generator=generator).to(dtype)


def leaf(*shape, **settings):
    return randn(*shape, **settings).requires_grad_()


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


@contextlib.contextmanager
def pytorchs_switch():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@contextlib.contextmanager
def deterministic():
    """With PyTorch's switch, under which its own GPU kernels would raise."""
    with pytorchs_switch(), faltung.enabled():
        yield


def results_of(function, arguments, device, dtype=None, dy=None):
    """The result and the gradients. By default dy is exact in every dtype."""

    def placed(tensor):
        moved = tensor.detach().to(device, dtype if tensor.is_floating_point() else None)
        return moved.requires_grad_(tensor.requires_grad)

    arguments = tree_map_only(torch.Tensor, placed, arguments)
    y = function(*arguments)
    inputs = [
        each for each in tree_leaves(arguments) if isinstance(each, torch.Tensor) and each.requires_grad
    ]
    dy = randn(*y.shape, dtype=torch.bfloat16, seed=1) if dy is None else dy
    return y.detach(), *torch.autograd.grad(y, inputs, dy.to(y))


def assert_rounded(actual, exact):
    finite = exact.nan_to_num(0, 0, 0).abs()
    slack = SLACK[actual.dtype] * float(finite.max()) if finite.numel() else 0
    rounding = torch.finfo(actual.dtype).eps
    torch.testing.assert_close(actual.cpu().double(), exact, rtol=rounding, atol=slack, equal_nan=True)


def check(function, arguments, device, kernels, kernel, dy=None, parts=slice(1, None)):
    """Compares the gradients, or other parts of the results. Gives Faltung's results."""
    exact = results_of(function, arguments, "cpu", torch.float64, dy)
    kernels.clear()
    with deterministic():
        ours = results_of(function, arguments, device, dy=dy)
    assert kernel in kernels
    for actual, wanted in zip(ours[parts], exact[parts], strict=True):
        assert_rounded(actual, wanted)
    if device == "cuda":
        stock = results_of(function, arguments, device, dy=dy)
        for actual, theirs in zip(ours[parts], stock[parts], strict=True):
            assert actual.dtype == theirs.dtype and live_strides(actual) == live_strides(theirs)
    return ours


def live_strides(tensor):
    return [
        stride
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
        if size > 1 and tensor.numel()
    ]
