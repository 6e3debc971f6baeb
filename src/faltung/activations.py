"""The activations of an epilogue, as PyTorch computes them. `kernels.shared.epilogue` has them for Triton."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_aten = torch.ops.aten


class Formula(NamedTuple):
    """Each function takes alpha last."""

    value: Callable[[Tensor, float], Tensor]
    in_place: Callable[[Tensor, float], object]
    # From the output's gradient, the input and the output. It is differentiable in turn.
    gradient: Callable[[Tensor, Tensor, Tensor, float], Tensor]
    # Whether the rounded output can stand in for the input there.
    output_suffices: Callable[[float], bool] = lambda alpha: alpha >= 0
    default_alpha: float | None = None  # None if it takes none

    def gradient_at(self, gradient: Tensor, value: Tensor, alpha: float) -> Tensor:
        return self.gradient(gradient, value, self.value(value, alpha), alpha)


ACTIVATIONS = {
    "relu": Formula(
        lambda v, _: v.relu(),
        lambda v, _: v.relu_(),
        lambda g, v, out, _: _aten.threshold_backward(g, out, 0),
    ),
    "leaky_relu": Formula(
        F.leaky_relu,
        F.leaky_relu_,
        lambda g, v, out, slope: _aten.leaky_relu_backward(g, v, slope, False),
        default_alpha=0.01,
    ),
    "clipped_relu": Formula(
        lambda v, ceiling: v.clamp(0, ceiling),
        lambda v, ceiling: v.clamp_(0, ceiling),
        lambda g, v, out, ceiling: _aten.hardtanh_backward(g, out, 0, ceiling),
        lambda ceiling: ceiling <= 256 and ceiling % 1 == 0,  # else the rounded output may miss it
        default_alpha=6.0,
    ),
    "elu": Formula(
        F.elu, F.elu_, lambda g, v, out, factor: torch.where(v > 0, g, g * (out + factor)), default_alpha=1.0
    ),
    "tanh": Formula(
        lambda v, _: v.tanh(), lambda v, _: v.tanh_(), lambda g, v, out, _: _aten.tanh_backward(g, out)
    ),
    "sigmoid": Formula(
        lambda v, _: v.sigmoid(),
        lambda v, _: v.sigmoid_(),
        lambda g, v, out, _: _aten.sigmoid_backward(g, out),
    ),
    "silu": Formula(
        lambda v, _: F.silu(v),
        lambda v, _: F.silu(v, inplace=True),
        lambda g, v, out, _: g * (out + v.sigmoid() * (1 - out)),
        lambda _: False,
    ),
    "gelu": Formula(
        lambda v, _: F.gelu(v),
        lambda v, _: _aten.gelu_(v),
        lambda g, v, out, _: _aten.gelu_backward(g, v),
        lambda _: False,
    ),
}
