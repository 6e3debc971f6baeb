"""Problems, sizes and tables as plain text."""

from __future__ import annotations

from collections.abc import Sequence

from faltung.problem import Ints, Problem, SumStep, TensorSpec


def format_bytes(count: int | None) -> str:
    if count is None:
        return "unbounded"
    power = min(3, max(count.bit_length() - 1, 0) // 10)
    return f"{count / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows))


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def layout_name(spec: TensorSpec) -> str:
    return (
        "channels-first" if spec.is_channels_first else "channels-last" if spec.is_channels_last else "view"
    )


def describe_problem(problem: Problem) -> str:
    """The layer as its user knows it, without the pass."""
    source = problem.y if problem.transposed else problem.x
    words = ["transposed"] * problem.transposed + [
        f"x {_sizes(source.shape)}",
        f"w {_sizes(problem.w.shape)}",
    ]
    for name, usual in (("stride", 1), ("padding", 0), ("dilation", 1)):
        if set(values := getattr(problem, name)) != {usual}:
            words.append(f"{name} {_sizes(values)}")
    words += [f"groups {problem.groups}"] * (problem.groups > 1) + ["flip"] * problem.flip
    words += ["tf32" if problem.tf32 else dtype_name(problem.dtype), layout_name(problem.first)]
    words += ["unaligned"] * (not (problem.first.aligned and problem.second.aligned))
    words += ["+bias"] * bool(problem.epilogue.bias or problem.bias_grad)
    words += ["+scale"] * bool(problem.epilogue.scale)
    words += ["+sum" if isinstance(step, SumStep) else f"+{step.name}" for step in problem.epilogue.steps]
    words += [f"to {dtype_name(problem.result.dtype)}"] * (problem.result.dtype != problem.dtype)
    return " ".join(words)


def describe_pass(problem: Problem) -> str:
    return f"{problem.layer_pass} of {describe_problem(problem)} on {problem.device.to_torch()}"


def _sizes(values: Ints) -> str:
    return "x".join(map(str, values))
