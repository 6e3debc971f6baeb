"""`faltung::conv` and `faltung::conv_backward`: the passes as Dynamo and saved exports have them.

Each one only hands its arguments on to its twin in `packed`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from faltung import compat
from faltung.api import batching, fallback, packed
from faltung.calls.convolution import Convolution, Gradients, MaybeTensor, Tail
from faltung.calls.geometry import Geometry
from faltung.compat import hidden_from_dynamo

# Saved exports hold these schemas.
_LAYER = (
    "SymInt[] x_shape, SymInt[] w_shape, SymInt[] y_shape, SymInt[] stride, SymInt[] padding, "
    "SymInt[] dilation, SymInt groups, bool transposed, bool flip, bool channels_last, str policy"
)
_FORWARD = (
    "Tensor x, Tensor w, Tensor? bias, Tensor? scales, Tensor? zero_points, Tensor[] sums, "
    "ScalarType out_dtype, str steps, float[] step_numbers, float scale, SymInt[] scalar_zero_points, "
    f"{_LAYER}"
)
_BACKWARD = f"Tensor dy, Tensor? x, Tensor? w, bool bias_grad, {_LAYER}"


def _flat_layer(layer: Convolution) -> tuple[Any, ...]:
    return (*layer.geometry, layer.channels_last, packed.policy_text(layer.policy))


def _layer_of(a: Any) -> Convolution:
    lists = map(tuple, (a.x_shape, a.w_shape, a.y_shape, a.stride, a.padding, a.dilation))
    geometry = Geometry._make([*lists, a.groups, a.transposed, a.flip])
    return Convolution(geometry, a.channels_last, packed.read_policy(a.policy))


def forward_operator(layer: Convolution, tail: Tail, *tensors: MaybeTensor) -> Tensor:
    x, w, bias, scales, zero_points, *sums = tensors
    steps = " ".join([name for name, _ in tail.steps]), [number for _, number in tail.steps]
    scalars = tail.scale, [tail.input_zero_point, tail.weight_zero_point, tail.output_zero_point]
    return torch.ops.faltung.conv.default(
        x, w, bias, scales, zero_points, sums, tail.out_dtype, *steps, *scalars, *_flat_layer(layer)
    )


def backward_operator(
    layer: Convolution, bias_grad: bool, dy: Tensor, x: MaybeTensor, w: MaybeTensor
) -> Gradients:
    results = torch.ops.faltung.conv_backward.default(dy, x, w, bias_grad, *_flat_layer(layer))
    return packed.spread(results, bias_grad, x, w)


def _forward(a: Any) -> Tensor:
    steps = tuple(zip(a.steps.split(), a.step_numbers, strict=True))
    tail = Tail(a.out_dtype, steps, a.scale, *a.scalar_zero_points)
    run = fallback.convolve if compat.lacking("torch") else packed.forward_operator
    return run(_layer_of(a), tail, a.x, a.w, a.bias, a.scales, a.zero_points, *a.sums)


def _backward(a: Any) -> Sequence[Tensor]:
    run = fallback.gradients if compat.lacking("torch") else packed.backward_operator
    return packed.gathered(run(_layer_of(a), a.bias_grad, a.dy, a.x, a.w))


def _define(name: str, parameters: str, result: str, run: Callable[[Any], Any]) -> None:
    library, named = packed.library, packed.named(parameters)
    library.define(f"{name}({parameters}) -> {result}", tags=packed.TAGS)
    for key in ("CompositeImplicitAutograd", batching.KEY):
        library.impl(name, hidden_from_dynamo(lambda *values: run(named._make(values))), key)
    rule = functools.partial(packed.one_at_a_time, getattr(torch.ops.faltung, name).default)
    torch.library.register_vmap(f"faltung::{name}", rule, lib=library)


_define("conv", _FORWARD, "Tensor", _forward)
_define("conv_backward", _BACKWARD, "Tensor[]", _backward)
