"""From a workload's layers to the problems that a model made of them would pose."""

from typing import Literal

import torch

from faltung.calls.problems import layer_problems
from faltung.calls.state import resolve
from faltung.policy import Policy
from faltung.problem import PASSES, Device, Pass, Problem, TensorSpec
from faltung.workloads import Layer
from faltung.workloads.placed import PlacedLayer, refitted

Layout = Literal["channels-last", "channels-first"]
LAYOUTS: tuple[Layout, ...] = ("channels-last", "channels-first")
FIRST_LAYER = "conv0"


def passes_of(layer: Layer) -> tuple[Pass, ...]:
    """The passes of a training step: nobody asks for the gradient of a model's input."""
    return ("forward", "wgrad") if layer.name == FIRST_LAYER else PASSES


def problems_of(
    layer: Layer, dtype: torch.dtype, layout: Layout, device: Device, policy: Policy
) -> dict[Pass, Problem]:
    """The problems that `enable` would build, by the names that the layer's user gives the passes.

    A layer that knows its tensors' strides keeps them, whatever `layout` says.
    """
    if layout not in LAYOUTS:
        raise ValueError(f"layout must be one of {', '.join(LAYOUTS)}, not {layout!r}")
    last = layout == "channels-last"
    # PyTorch has no integers, uneven padding, cropping or channels-last in 1D: those are `conv`'s problems.
    evenly_padded = all(before == after >= 0 for before, after in layer.padding)
    as_stock = dtype.is_floating_point and evenly_padded and not (last and layer.rank == 1)
    x, w = (TensorSpec.dense(shape, dtype, last) for shape in (layer.input_shape, layer.weight_shape))
    dy = None
    if isinstance(layer, PlacedLayer):
        x, w = refitted(layer.x, x.shape, dtype), refitted(layer.w, w.shape, dtype)
        as_stock = dtype.is_floating_point
        # Unless there is a limit, `enable` copies a broadcast gradient into the output's layout.
        if layer.dy and (layer.dy.span >= layer.dy.numel or policy.limit is not None):
            dy = refitted(layer.dy, layer.output_shape, dtype)
    problems = layer_problems(
        x,
        w,
        device,
        bias=layer.bias,
        stride=layer.stride,
        padding=layer.padding,
        dilation=layer.dilation,
        groups=layer.groups,
        transposed=layer.transposed,
        output_padding=layer.output_padding,
        tf32=bool(resolve(policy).tf32),
        as_stock=as_stock,
    )
    return {
        name: problem.with_specs({"x" if layer.transposed else "y": dy})
        if dy and name != "forward"
        else problem
        for name, problem in problems.items()
    }
