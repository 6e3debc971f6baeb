"""From a workload's layers to the problems that a model made of them would pose."""

from typing import Literal, cast

import torch

from faltung.calls.problems import layer_problems
from faltung.calls.state import resolve
from faltung.policy import Policy
from faltung.problem import PASSES, ROLES, Device, Ints, Pass, Problem, TensorSpec
from faltung.workloads import Layer, layouts
from faltung.workloads.placed import PlacedLayer, refitted
from faltung.workloads.recorded_layer import RecordedLayer

Layout = Literal["channels-last", "channels-first"]
LAYOUTS: tuple[Layout, ...] = ("channels-last", "channels-first")
FIRST_LAYER = "conv0"


def passes_of(layer: Layer) -> tuple[Pass, ...]:
    """Those recorded, or else a training step's: nobody asks for the gradient of a model's input."""
    if isinstance(layer, RecordedLayer) and layer.passes:
        return cast(tuple[Pass, ...], layer.passes)
    return ("forward", "wgrad") if layer.name == FIRST_LAYER else PASSES


def dtype_of(layer: Layer, default: torch.dtype) -> torch.dtype:
    return getattr(torch, layer.dtype) if isinstance(layer, RecordedLayer) and layer.dtype else default


def _laid_out(layout: layouts.Layout, shape: Ints, dtype: torch.dtype) -> TensorSpec:
    return TensorSpec(shape, layout.strides(shape), dtype, layout.aligned)


def _with_result_in(layout: layouts.Layout, problem: Problem) -> Problem:
    result = problem.result
    return problem.with_specs({ROLES[problem.kind][2]: _laid_out(layout, result.shape, result.dtype)})


def problems_of(
    layer: Layer, dtype: torch.dtype, layout: Layout, device: Device, policy: Policy
) -> dict[Pass, Problem]:
    """The problems that `enable` would build, by the names that the layer's user gives the passes.

    A layer that knows its dtype or its tensors' strides keeps them, whatever the arguments say.
    """
    if layout not in LAYOUTS:
        raise ValueError(f"layout must be one of {', '.join(LAYOUTS)}, not {layout!r}")
    last, dtype, tf32 = layout == "channels-last", dtype_of(layer, dtype), bool(resolve(policy).tf32)
    # PyTorch has no integers, uneven padding, cropping or channels-last in 1D: those are `conv`'s problems.
    evenly_padded = all(before == after >= 0 for before, after in layer.padding)
    as_stock = dtype.is_floating_point and evenly_padded and not (last and layer.rank == 1)
    x, w = (TensorSpec.dense(shape, dtype, last) for shape in (layer.input_shape, layer.weight_shape))
    dy = results = None
    if isinstance(layer, PlacedLayer):
        x, w = refitted(layer.x, x.shape, dtype), refitted(layer.w, w.shape, dtype)
        as_stock = dtype.is_floating_point
        # Unless there is a limit, `enable` copies a broadcast gradient into the output's layout.
        if layer.dy and (layer.dy.span >= layer.dy.numel or policy.limit is not None):
            dy = refitted(layer.dy, layer.output_shape, dtype)
    if isinstance(layer, RecordedLayer):
        x = _laid_out(layer.input_layout, x.shape, dtype) if layer.input_layout else x
        w = _laid_out(layer.weight_layout, w.shape, dtype) if layer.weight_layout else w
        results, tf32 = layer.output_layout, tf32 if layer.tf32 is None else layer.tf32
        if gradient := layer.gradient_layout or results:
            dy = _laid_out(gradient, layer.output_shape, dtype)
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
        tf32=tf32,
        as_stock=as_stock,
    )
    if results:
        problems = {name: _with_result_in(results, problem) for name, problem in problems.items()}
    return {
        name: problem.with_specs({"x" if layer.transposed else "y": dy})
        if dy and name != "forward"
        else problem
        for name, problem in problems.items()
    }
