"""`explain`: every candidate of each pass of a layer."""

import inspect
from typing import Any

import torch
from torch import Tensor

from faltung import compat, selection
from faltung.api.arguments import Arguments, prepare
from faltung.api.functions import conv
from faltung.api.packed import resolved
from faltung.calls.convolution import ForwardTensors, expected_gradients, forward_problem
from faltung.calls.state import settings_for
from faltung.errors import FaltungError
from faltung.problem import Pass, Problem


class LayerExplanation(dict[Pass, selection.Explanation]):
    """An explanation for each pass. It prints as their tables."""

    def __repr__(self) -> str:
        return "\n\n".join(map(str, self.values()))


def explain(x: Tensor, w: Tensor, *args: Any, **kwargs: Any) -> LayerExplanation:
    """Every candidate of each pass of `conv` with these arguments: time, workspace and why it lost."""
    call = inspect.signature(conv).bind(x, w, *args, **kwargs)
    call.apply_defaults()
    with torch.no_grad():
        layer, tail, flat = prepare(Arguments(**call.arguments))
    if x.numel() == 0 or x.is_meta:
        raise ValueError(f"nothing runs for an empty or meta x, and x is {tuple(x.shape)} on {x.device}")
    if reason := compat.lacking("torch"):
        raise FaltungError(reason)
    tensors = ForwardTensors.of(flat)
    layer = resolved(layer, settings_for(tensors.x.dtype, x.is_cuda))
    assert layer.policy is not None
    forward = forward_problem(layer, tail, tensors)
    problems: dict[Pass, Problem] = {"forward": forward}
    if not forward.is_integer and tail.out_dtype.is_floating_point:
        problems |= expected_gradients(layer, forward, (True, True, tensors.bias is not None))
    return LayerExplanation(
        {name: selection.explain_problem(p, layer.policy) for name, p in problems.items()}
    )
