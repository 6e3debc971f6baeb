"""What a PyTorch user would run for a pass, on the same tensors as Faltung."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from faltung import compat
from faltung.algorithms.base import Extras
from faltung.calls import state
from faltung.problem import Problem
from faltung.selection.measure.operands import empty
from faltung.workloads import Layer

# It returns the pass's result, and then the bias gradient if there is one.
Rival = Callable[[], tuple[Tensor, ...]]


@contextlib.contextmanager
def stock_at_its_best(tf32: bool) -> Iterator[None]:
    """Faltung is not enabled, and cuDNN searches for its fastest plans, repeatable or not."""
    cudnn: Any = torch.backends.cudnn
    before = state.enabled_policy(), cudnn.benchmark, cudnn.deterministic, cudnn.conv.fp32_precision
    state.set_enabled_policy(None)
    cudnn.benchmark, cudnn.deterministic, cudnn.conv.fp32_precision = True, False, "tf32" if tf32 else "ieee"
    try:
        yield
    finally:
        policy, cudnn.benchmark, cudnn.deterministic, cudnn.conv.fp32_precision = before
        state.set_enabled_policy(policy)


class Stock:
    """A layer in PyTorch's terms. Padding that its convolutions lack takes a copy, as it would in a model."""

    def __init__(self, layer: Layer, problem: Problem) -> None:
        self._problem = problem
        self._input, self._output = ("y", "x") if layer.transposed else ("x", "y")
        # PyTorch has no channels-last in 1D, so there it runs as 2D with a height of 1.
        self._lifted = layer.rank == 1 and not (problem.x.is_channels_first and problem.y.is_channels_first)
        ones, zeros = [1] * self._lifted, [0] * self._lifted
        even = [max(min(pair), 0) for pair in layer.padding]
        self._pad = [
            side - e for pair, e in zip(layer.padding[::-1], even[::-1], strict=True) for side in pair
        ]
        self._stride, self._padding = [*ones, *layer.stride], [*zeros, *even]
        self._dilation = [*ones, *layer.dilation]
        self._geometry = (
            self._stride,
            self._padding,
            self._dilation,
            layer.transposed,
            [*zeros, *layer.output_padding],
            layer.groups,
        )

    def _inward(self, role: str, tensor: Tensor) -> Tensor:
        """Roles are the problem's, whose x is the padded side of an ordinary and a transposed layer alike."""
        if role == "x" and any(self._pad):
            tensor = F.pad(tensor, self._pad)
        return tensor.unsqueeze(2) if self._lifted else tensor

    def _outward(self, role: str, tensor: Tensor) -> Tensor:
        tensor = tensor.squeeze(2) if self._lifted else tensor
        return F.pad(tensor, [-side for side in self._pad]) if role == "x" and any(self._pad) else tensor

    def _unread(self, role: str, like: Tensor) -> Tensor:
        """The operand from which a gradient takes only its shape and layout."""
        return self._inward(role, empty(self._problem.result, like.device))

    def _forward(self, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        y = torch.convolution(self._inward(self._input, x), self._inward("w", w), bias, *self._geometry)
        return self._outward(self._output, y)

    def convolution(self, first: Tensor, second: Tensor, extras: Extras) -> Rival:
        problem, geometry, source, target = self._problem, self._geometry, self._input, self._output
        backward = torch.ops.aten.convolution_backward.default

        if problem.layer_pass == "forward":
            return lambda: (self._forward(first, second, extras.bias),)
        if problem.layer_pass == "dgrad":
            x, w = self._unread(source, first), self._inward("w", second)
            wanted = [True, False, False]
            return lambda: (
                self._outward(
                    source, backward(self._inward(target, first), x, w, None, *geometry, wanted)[0]
                ),
            )

        operands = {"x": self._inward("x", first), "y": self._inward("y", second)}
        x, dy, w = operands[source], operands[target], self._unread("w", first)

        def weight_gradient() -> tuple[Tensor, ...]:
            _, dw, db = backward(dy, x, w, [dy.shape[1]], *geometry, [False, True, problem.bias_grad])
            return (self._outward("w", dw), db)[: 1 + problem.bias_grad]

        return weight_gradient

    def eager_sum_relu(self, first: Tensor, second: Tensor, extras: Extras) -> Rival:
        return lambda: (self._forward(first, second, extras.bias).add_(extras.sums[0]).relu_(),)

    def sum_relu(self, x: Tensor, w: Tensor, bias: Tensor, summed: Tensor) -> tuple[Tensor]:
        return (torch.relu(self._forward(x, w, bias) + summed),)

    def cudnn_sum_relu(self, first: Tensor, second: Tensor, extras: Extras) -> Rival:
        x, w = self._inward("x", first), self._inward("w", second)
        summed = self._inward("y", extras.sums[0])
        geometry = (self._stride, self._padding, self._dilation, self._problem.groups)
        return lambda: (
            self._outward("y", torch.cudnn_convolution_add_relu(x, w, summed, 1.0, extras.bias, *geometry)),
        )


@functools.cache
def compiled_sum_relu(layer: Layer, problem: Problem) -> Callable[..., tuple[Tensor, ...]]:
    """`Stock.sum_relu` through `torch.compile`'s back end, with nothing run on the device yet."""
    stock = Stock(layer, problem)
    graph = torch.fx.symbolic_trace(lambda x, w, bias, summed: stock.sum_relu(x, w, bias, summed))
    x, w, y = (
        empty(spec, problem.device.to_torch()) for spec in (problem.first, problem.second, problem.result)
    )
    # For one small kernel, a pool of compiler processes takes longer to start than it saves.
    compiled = compat.inductor_compile(graph, [x, w, y.new_empty(y.shape[1]), y], {"compile_threads": 1})
    return lambda *operands: tuple(compiled(*operands))
