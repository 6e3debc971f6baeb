"""The layers behind the problems that a process ran."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

from faltung.workloads.layer import Layer, merge_repeats

if TYPE_CHECKING:
    from faltung.problem import Problem


def _axis(
    before: int, after: int, stride: int, dilation: int, transposed: bool
) -> tuple[tuple[int, int], int]:
    """Padding and output padding. A problem knows only the sizes, so take the plainest that gives them."""
    if transposed and 0 <= before - after < max(stride, dilation):
        return (before, before), before - after
    if not transposed:
        after = next((side for side in (before, 0) if 0 <= side - after < stride), after)
    return (before, after), 0


def layer_of(problem: Problem) -> Layer:
    source, result = (problem.y, problem.x) if problem.transposed else (problem.x, problem.y)
    axes = zip(problem.padding, problem.padding_after, problem.stride, problem.dilation, strict=True)
    padding, output_padding = zip(*(_axis(*axis, problem.transposed) for axis in axes), strict=True)
    return Layer(
        model="",
        name="",
        count=1,
        batch=problem.batch,
        in_channels=source.shape[1],
        out_channels=result.shape[1],
        size=source.shape[2:],
        kernel=problem.kernel,
        stride=problem.stride,
        padding=padding,
        dilation=problem.dilation,
        groups=problem.groups,
        transposed=problem.transposed,
        output_padding=output_padding,
        bias=problem.epilogue.bias is not None or problem.bias_grad,
    )


def recorded_layers(calls: Iterable[tuple[Problem, int]], model: str) -> list[Layer]:
    """Counts are the forward calls over their common factor: in a steady loop, the calls of one step."""
    seen = [(problem.layer_pass, replace(layer_of(problem), count=count)) for problem, count in calls]
    forward = [layer for name, layer in seen if name == "forward"]
    gradients = [layer for name, layer in seen if name != "forward"]
    known = {replace(layer.geometry, bias=False) for layer in forward}
    alone = {replace(layer.geometry, bias=False): layer for layer in gradients}
    layers = merge_repeats([*forward, *(layer for key, layer in alone.items() if key not in known)])
    steps = math.gcd(*(layer.count for layer in layers))
    return [
        replace(layer, model=model, name=f"layer{number}", count=layer.count // steps)
        for number, layer in enumerate(layers, 1)
    ]
