"""Hold a function that is compiled under Faltung against the same one in stock eager mode."""

import torch
from torch.testing import assert_close

import faltung


def live_strides(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def step(function, tensors, seed=1):
    """The outputs, then the gradients, then the inputs as the function leaves them."""
    tensors = [t.detach().clone().requires_grad_(t.requires_grad) for t in tensors]
    outputs = function(*tensors)
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
    learned, gradients = [t for t in tensors if t.requires_grad], []
    if learned:
        generator = torch.Generator().manual_seed(seed)
        dys = [torch.empty_like(y).copy_(torch.randn(y.shape, generator=generator)) for y in outputs]
        gradients = torch.autograd.grad(outputs, learned, dys, allow_unused=True)
    return [*outputs, *(gradient for gradient in gradients if gradient is not None), *tensors]


def check(function, *tensors, compiled=None, **fields):
    """Values and strides. In float64 the default tolerance leaves no room for a wrong rewrite."""
    expected = step(function, tensors)
    with faltung.enabled(**fields):
        actual = step(compiled or torch.compile(function), tensors)
    assert_close(actual, expected)
    assert_close(list(map(live_strides, actual)), list(map(live_strides, expected)))


def targets(graph):
    return [str(node.target) for node in graph.nodes if node.op == "call_function"]


def maker(device, dtype=torch.float64, grad=False):
    return lambda *shape: torch.randn(shape).to(device, dtype).requires_grad_(grad)
