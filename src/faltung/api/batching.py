"""The operators under the older vmap, which `is_grads_batched` and `jacobian(vectorize=True)` use.

It loops over the batch by itself, but only for an operator that neither takes nor returns a list of tensors.
So each operator hands its arguments to a twin of that form.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from faltung.api.packed import BACKWARD, FORWARD, PACKED, library
from faltung.compat import hidden_from_dynamo

KEY = "Batched"
_operators = torch.ops.faltung


def _forward(*values: Any) -> Tensor:
    a = FORWARD.arguments._make(values)
    if a.sums:  # only gradients are batched, and no derivative sums a tensor
        raise NotImplementedError("to batch faltung.conv with a Sum, use torch.vmap")
    tensors = a.x, a.w, a.bias, a.scales, a.zero_points
    return _operators.looped_conv(*tensors, a.scale, a.constants, a.symbols, a.policy)


def _one_forward(x: Tensor, w: Tensor, bias: Any, scales: Any, zero_points: Any, *rest: Any) -> Tensor:
    return _operators.packed_conv(x, w, bias, scales, zero_points, [], *rest)


def _backward(*values: Any) -> list[Tensor]:
    a = BACKWARD.arguments._make(values)
    each = ((a.w is not None, None, a.w), (a.x is not None, a.x, None), (a.bias_grad, None, None))
    return [
        _operators.looped_gradient(a.dy, x, w, a.constants, a.symbols, a.policy)
        for is_wanted, x, w in each
        if is_wanted
    ]


def _one_gradient(dy: Tensor, x: Tensor | None, w: Tensor | None, *rest: Any) -> Tensor:
    """The input's if given w, the weight's if given x, and otherwise the bias's."""
    return _operators.packed_conv_backward(dy, x, w, x is None and w is None, *rest)[0]


def _define(name: str, parameters: str, run: Callable[..., Tensor]) -> None:
    library.define(f"{name}({parameters}, {PACKED}) -> Tensor")
    library.impl(name, hidden_from_dynamo(run), "CompositeImplicitAutograd")


_define(
    "looped_conv",
    "Tensor x, Tensor w, Tensor? bias, Tensor? scales, Tensor? zero_points, float scale",
    _one_forward,
)
_define("looped_gradient", "Tensor dy, Tensor? x, Tensor? w", _one_gradient)
library.impl("packed_conv", hidden_from_dynamo(_forward), KEY)
library.impl("packed_conv_backward", hidden_from_dynamo(_backward), KEY)
