"""`faltung::conv` and `faltung::conv_backward`: the passes, for whatever traces or wraps tensors.

Their arguments are the flat form of `run_forward`'s and `run_backward`'s.
"""

import ast
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from faltung.api.post_ops import Tail
from faltung.api.running import Gradients, empty_gradients, empty_output, run_backward, run_forward
from faltung.calls.convolution import Layer, MaybeTensor
from faltung.calls.geometry import Geometry
from faltung.compat import hidden_from_dynamo
from faltung.policy import Policy

_LAYER = (
    "SymInt[] x_shape, SymInt[] w_shape, SymInt[] y_shape, SymInt[] stride, SymInt[] padding, "
    "SymInt[] dilation, SymInt groups, bool transposed, bool flip, bool channels_last, str policy"
)
_POLICY_FIELDS = tuple(field.name for field in dataclasses.fields(Policy))

library = torch.library.Library("faltung", "FRAGMENT")
library.define(
    "conv(Tensor x, Tensor w, Tensor? bias, Tensor? scales, Tensor? zero_points, Tensor[] sums, "
    "ScalarType out_dtype, str steps, float[] step_numbers, float scale, SymInt[] scalar_zero_points, "
    f"{_LAYER}) -> Tensor",
    tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag),
)
library.define(
    f"conv_backward(Tensor dy, Tensor? x, Tensor? w, bool bias_grad, {_LAYER}) -> Tensor[]",
    tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag),
)


def _flat_layer(layer: Layer) -> tuple[Any, ...]:
    """The policy travels as text, so that it is part of the graph and of the compile cache's key."""
    text = ""
    if layer.policy is not None:
        fields = [getattr(layer.policy, name) for name in _POLICY_FIELDS]
        # An infinite budget has no literal, and a policy reads numbers from text.
        text = repr(tuple([repr(field) if isinstance(field, float) else field for field in fields]))
    return (*layer.geometry, layer.channels_last, text)


@functools.lru_cache(maxsize=64)
def _read_policy(text: str) -> Policy | None:
    return Policy(*ast.literal_eval(text)) if text else None


def _read_layer(flat: Sequence[Any]) -> Layer:
    geometry = Geometry._make([*map(tuple, flat[:6]), *flat[6:9]])
    return Layer(geometry, flat[9], _read_policy(flat[10]))


def forward_operator(layer: Layer, tail: Tail, *tensors: MaybeTensor) -> Tensor:
    names, numbers = " ".join([step[0] for step in tail.steps]), [step[1] for step in tail.steps]
    zero_points = [tail.input_zero_point, tail.weight_zero_point, tail.output_zero_point]
    return torch.ops.faltung.conv.default(
        *tensors[:5],
        list(tensors[5:]),
        tail.out_dtype,
        names,
        numbers,
        tail.scale,
        zero_points,
        *_flat_layer(layer),
    )


def backward_operator(layer: Layer, bias_grad: bool, dy: Tensor, x: MaybeTensor, w: MaybeTensor) -> Gradients:
    results = torch.ops.faltung.conv_backward.default(dy, x, w, bias_grad, *_flat_layer(layer))
    return (
        None if w is None else results[0],
        None if x is None else results[0 if w is None else 1],
        results[-1] if bias_grad else None,
    )


def forward_kernel(run: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @hidden_from_dynamo
    def kernel(*flat: Any) -> Tensor:
        sums, out_dtype, names, numbers, scale, zero_points = flat[5:11]
        tail = Tail(out_dtype, tuple(zip(names.split(), numbers, strict=True)), scale, *zero_points)
        return run(_read_layer(flat[11:]), tail, *flat[:5], *sums)

    return kernel


def backward_kernel(run: Callable[..., Gradients]) -> Callable[..., list[Tensor]]:
    @hidden_from_dynamo
    def kernel(dy: Tensor, x: MaybeTensor, w: MaybeTensor, bias_grad: bool, *layer: Any) -> list[Tensor]:
        return [result for result in run(_read_layer(layer), bias_grad, dy, x, w) if result is not None]

    return kernel


def _one_at_a_time(operator: Any, info: Any, in_dims: Any, *arguments: Any) -> tuple[Any, int]:
    """The rule for vmap."""

    def pick(value: Any, dim: Any, index: int) -> Any:
        if isinstance(dim, list | tuple):
            return [pick(*pair, index) for pair in zip(value, dim, strict=True)]
        return value if dim is None else value.select(dim, index)

    results = [operator(*pick(arguments, in_dims, index)) for index in range(info.batch_size)]
    return tree_map(lambda *parts: torch.stack(parts), *results), 0


for _name, _kernel, _fake in (
    ("conv", forward_kernel(run_forward), forward_kernel(empty_output)),
    ("conv_backward", backward_kernel(run_backward), backward_kernel(empty_gradients)),
):
    library.impl(_name, _kernel, "CPU")
    library.impl(_name, _kernel, "CUDA")
    torch.library.register_fake(f"faltung::{_name}", _fake, lib=library)
    _rule = functools.partial(_one_at_a_time, getattr(torch.ops.faltung, _name).default)
    torch.library.register_vmap(f"faltung::{_name}", _rule, lib=library)
