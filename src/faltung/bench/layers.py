"""From a workload's layers to the problems that a model made of them would pose."""

import itertools
from collections.abc import Sequence

import torch

from faltung.frontend.problems import layer_problems
from faltung.frontend.state import resolve
from faltung.policy import Policy
from faltung.problem import PASSES, Device, Pass, Problem, TensorSpec
from faltung.workloads import Layer

LAYOUTS = ("channels_last", "channels_first")
INDEPENDENT_LAYERS = "hard"  # the built-in workload that is a list of layers, not a model


def training_passes(layers: Sequence[Layer]) -> list[tuple[Layer, Pass]]:
    """Each layer's passes in a training step, where nobody asks for the gradient of a model's input."""
    pairs: list[tuple[Layer, Pass]] = []
    for model, group in itertools.groupby(layers, lambda layer: layer.model):
        first, *others = group
        is_stem = bool(others) and model != INDEPENDENT_LAYERS
        pairs += [(first, name) for name in PASSES if not (is_stem and name == "dgrad")]
        pairs += [(layer, name) for layer in others for name in PASSES]
    return pairs


def problems_of(
    layer: Layer, dtype: torch.dtype, layout: str, device: Device, policy: Policy
) -> dict[Pass, Problem]:
    """The problems that `enable` would build, by the names that the layer's user gives the passes."""
    if layout not in LAYOUTS:
        raise ValueError(f"layout must be one of {', '.join(LAYOUTS)}, not {layout!r}")
    last = layout == "channels_last"
    # PyTorch has neither integer convolutions nor channels-last in 1D, so those are `conv`'s problems.
    as_stock = dtype.is_floating_point and not (last and layer.rank == 1)
    return layer_problems(
        TensorSpec.dense(layer.input_shape, dtype, last),
        TensorSpec.dense(layer.weight_shape, dtype, last),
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
