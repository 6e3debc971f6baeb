"""The layers behind the problems that a process ran."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from faltung.workloads.layer import Layer, plainest_padding
from faltung.workloads.layouts import FIRST, LAST, Layout
from faltung.workloads.recorded_layer import PASS_NAMES, RecordedLayer

if TYPE_CHECKING:
    from faltung.problem import Problem, TensorSpec

Facts = dict[str, Any]  # some of a `RecordedLayer`'s fields


def layer_of(problem: Problem) -> Layer:
    source, result = (problem.y, problem.x) if problem.transposed else (problem.x, problem.y)
    axes = zip(problem.padding, problem.padding_after, problem.stride, problem.dilation, strict=True)
    padding, output_padding = zip(
        *(plainest_padding(*axis, problem.transposed) for axis in axes), strict=True
    )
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


def is_recorded_whole(problem: Problem) -> bool:
    """A record has no columns for post-ops, a flipped kernel, integers or a result of another dtype."""
    epilogue = problem.epilogue
    has_one_dtype = {problem.result.dtype, epilogue.bias or problem.dtype} == {problem.dtype}
    return epilogue.at_most_bias and has_one_dtype and not (problem.flip or problem.is_integer)


def _layout(spec: TensorSpec) -> Layout:
    return Layout.of(spec.shape, spec.strides, spec.aligned)


def _facts(problem: Problem) -> Facts:
    """What one pass shows of its layer. It says nothing of a tensor that it doesn't touch."""
    name, result, facts = problem.layer_pass, problem.result, vars(layer_of(problem)).copy()
    source, gradient = (problem.y, problem.x) if problem.transposed else (problem.x, problem.y)
    if name == "dgrad":
        del facts["bias"]
    else:
        facts["input_layout"] = _layout(source)
    if name != "wgrad":
        facts["weight_layout"] = _layout(problem.w)
    if name != "forward":
        facts["gradient_layout"] = _layout(gradient)
    orders = [order for order in (FIRST, LAST) if Layout(order).strides(result.shape) == result.strides]
    if len(orders) == 1:
        facts["output_layout"] = Layout(orders[0])
    if not problem.is_integer:
        facts["dtype"] = str(problem.dtype).removeprefix("torch.")
        facts["tf32"] = problem.tf32 if problem.device.is_gpu and facts["dtype"] == "float32" else None
    return facts


class _Row:
    def __init__(self, facts: Facts, name: str, calls: int) -> None:
        self.facts, self.calls = facts, Counter({name: calls})

    def agrees_with(self, other: _Row) -> bool:
        return all(other.facts.get(name, value) == value for name, value in self.facts.items())

    def absorb(self, other: _Row) -> None:
        self.facts |= other.facts
        self.calls += other.calls

    @property
    def count(self) -> int:
        return self.calls["forward"] or max(self.calls.values())


def _merged(rows: Iterable[_Row]) -> list[_Row]:
    kept: list[_Row] = []
    for row in rows:
        if known := next(filter(row.agrees_with, kept), None):
            known.absorb(row)
        else:
            kept.append(row)
    return kept


def _rows_of_one_shape(passes: list[_Row]) -> list[_Row]:
    """A forward pass whose gradients came in several layouts keeps its own row, so that counts add up."""
    forwards = _merged(row for row in passes if "forward" in row.calls)
    gradients = _merged(row for row in passes if "forward" not in row.calls)
    for forward in forwards:
        if len(own := list(filter(forward.agrees_with, gradients))) == 1:
            forward.absorb(own[0])
            gradients.remove(own[0])
    return forwards + gradients


def recorded_layers(calls: Iterable[tuple[Problem, int]], model: str) -> list[Layer]:
    """Counts are the forward calls over their common factor: in a steady loop, the calls of one step."""
    by_shape: dict[Layer, list[_Row]] = {}
    for problem, count in calls:
        row = _Row(_facts(problem), problem.layer_pass, count)
        by_shape.setdefault(replace(layer_of(problem), bias=False), []).append(row)
    rows = [row for passes in by_shape.values() for row in _rows_of_one_shape(passes)]
    steps = math.gcd(*(row.count for row in rows))
    layers: list[Layer] = []
    for number, row in enumerate(rows, 1):
        facts: Facts = {"bias": False, **row.facts, "model": model, "name": f"layer{number}"}
        facts["count"] = row.count // steps
        passes = tuple(name for name in PASS_NAMES if name in row.calls)
        layers.append(RecordedLayer(**facts, passes=passes))
    return layers
