"""Why no stored entry serves a problem: the nearest one, and how it differs."""

from __future__ import annotations

import math
from collections.abc import Sequence

from faltung.problem import Problem, SumStep, TensorSpec
from faltung.selection import shapes
from faltung.selection.text import describe_problem, dtype_name, layout_name

Traits = dict[str, str]


def _joined(values: Sequence[int]) -> str:
    return "x".join(map(str, values))


def _geometry(p: Problem) -> Traits:
    """What makes it another layer."""
    return {
        "weight": _joined(p.w.shape),
        "stride": _joined(p.stride),
        "padding": _joined(p.padding),
        "dilation": _joined(p.dilation),
        "groups": str(p.groups),
        "kind": "flipped " * p.flip + ("transposed" if p.transposed else "ordinary"),
    }


def _layout(spec: TensorSpec) -> str:
    name = layout_name(spec)
    return "unaligned " * (not spec.aligned) + (
        f"strides {_joined(spec.strides)}" if name == "view" else name
    )


def _use(p: Problem) -> Traits:
    """What a job may do differently with the same layer."""
    source, result = (p.y, p.x) if p.transposed else (p.x, p.y)
    steps = ["sum" if isinstance(step, SumStep) else step.name for step in p.epilogue.steps]
    return {
        "device": p.device.type,
        "dtype": dtype_name(p.dtype) + " with TF32" * p.tf32,
        "input layout": _layout(source),
        "weight layout": _layout(p.w),
        "output layout": _layout(result),
        "bias": "yes" if p.epilogue.bias or p.bias_grad else "no",
        "post-ops": " ".join(["scale"] * bool(p.epilogue.scale) + steps) or "none",
    }


def _differences(theirs: Traits, ours: Traits) -> list[str]:
    return [f"{name} {theirs[name]} (here {value})" for name, value in ours.items() if theirs[name] != value]


def nearest_entry(problem: Problem, entries: Sequence[Problem], place: str) -> str:
    if not entries:
        return f"{place} is empty"
    geometry, use, family = _geometry(problem), _use(problem), shapes.family_of(problem)

    def sizes_apart(entry: Problem) -> float:
        return (
            shapes.size_distance(problem.x.shape, entry.x.shape) if entry.rank == problem.rank else math.inf
        )

    def remoteness(entry: Problem) -> tuple[float, ...]:
        # Views of one family have other strides at each size, which is no difference.
        uses = 0 if shapes.family_of(entry) == family else 1 + len(_differences(_use(entry), use))
        layers = len(_differences(_geometry(entry), geometry))
        return layers, entry.layer_pass != problem.layer_pass, uses, sizes_apart(entry)

    entry = min(entries, key=remoteness)
    found = _differences(_geometry(entry), geometry)
    is_same_layer = not found
    if entry.layer_pass != problem.layer_pass:
        found.append(f"pass {entry.layer_pass} (here {problem.layer_pass})")
    elif shapes.family_of(entry) != family or entry.device.type != problem.device.type:
        found += _differences(_use(entry), use)
    apart = sizes_apart(entry)
    if is_same_layer and (apart > shapes.NEARBY or (apart > 1 and not found)):
        limit = (
            f"a choice reaches {shapes.NEARBY:g}"
            if apart > shapes.NEARBY
            else "this policy can't use it here"
        )
        found.append(f"sizes that differ by a factor of {apart:.3g} ({limit})")
    if not found:
        is_same = shapes.family_of(entry) == family and shapes.distance(problem, entry) == 1
        found.append("a choice that can't be used here" if is_same else "other strides or another epilogue")
    return f"the nearest entry in {place} is {describe_problem(entry)}, which has {', '.join(found)}"
