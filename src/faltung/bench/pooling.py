"""Race Faltung's repeatable pooling gradients against PyTorch's, most of which use atomics."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from faltung.bench.results import interval_of
from faltung.devices import describe
from faltung.pooling import aten, passes
from faltung.problem import Ints
from faltung.selection.measure.timing import sample_interleaved


class Case(NamedTuple):
    kind: str  # "max" or "avg"
    shape: Ints
    window: tuple[int, int, int] | None = None  # kernel, stride and padding
    output: int | None = None  # or the size that adaptive pooling gives

    @property
    def name(self) -> str:
        shape = "x".join(map(str, self.shape))
        if self.window is None:
            return f"adaptive {self.kind} to {self.output}, {shape}"
        kernel, stride, _ = self.window
        return f"{self.kind} {'x'.join([str(kernel)] * (len(self.shape) - 2))} stride {stride}, {shape}"


class Row(NamedTuple):
    name: str
    faltung_us: float
    torch_us: float
    ok: bool


_VOLUME = (2, 32, 128, 128, 128)
CASES = (
    Case("max", (128, 64, 112, 112), (3, 2, 1)),
    Case("max", (64, 128, 112, 112), (2, 2, 0)),
    Case("avg", (128, 128, 56, 56), (2, 2, 0)),
    Case("avg", (128, 256, 35, 35), (3, 1, 1)),
    Case("max", _VOLUME, (2, 2, 0)),
    Case("max", _VOLUME, (3, 2, 1)),
    Case("avg", _VOLUME, (2, 2, 0)),
    Case("avg", _VOLUME, (3, 2, 1)),
    *(
        Case(kind, shape, output=output)
        for kind in ("avg", "max")
        for shape, output in (
            ((128, 2048, 7, 7), 1),
            ((128, 512, 14, 14), 7),
            ((128, 256, 13, 13), 6),
            ((16, 512, 64, 64), 6),
            ((4, 128, 32, 32, 32), 6),
        )
    ),
)


def _backward_call(case: Case, x: Tensor) -> tuple[str, Tensor, tuple[Any, ...]]:
    """The name of the gradient's ATen operator, the output, and the operator's arguments after x."""
    rank = x.dim() - 2
    arguments: tuple[Any, ...]
    if case.window is None:
        forward = f"adaptive_max_pool{rank}d" if case.kind == "max" else f"_adaptive_avg_pool{rank}d"
        result, arguments = getattr(torch.ops.aten, forward)(x, [case.output] * rank), ()
    else:
        forward = f"max_pool{rank}d_with_indices" if case.kind == "max" else f"avg_pool{rank}d"
        rest = ([1] * rank, False) if case.kind == "max" else (False, True, None)
        arguments = (*([value] * rank for value in case.window), *rest)
        result = getattr(torch.ops.aten, forward)(x, *arguments)
    if case.kind == "max":
        return f"{forward}_backward", result[0], (*arguments, result[1])
    return f"{forward}_backward", result, arguments


def race_case(case: Case, dtype: torch.dtype, channels_last: bool, device: torch.device) -> Row:
    return sample_case(case, dtype, channels_last, device)[0]


def sample_case(
    case: Case, dtype: torch.dtype, channels_last: bool, device: torch.device
) -> tuple[Row, list[float]]:
    """The case's row, and the ratios that the scatter allows."""
    generator = torch.Generator(device).manual_seed(0)

    def draw(shape: Ints) -> Tensor:
        values = torch.randn(shape, generator=generator, dtype=dtype, device=device)
        return values.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else values

    x = draw(case.shape)
    name, y, arguments = _backward_call(case, x)
    dy, stock = draw(y.shape), getattr(torch.ops.aten, name)

    def ours() -> Tensor:
        return aten.gradient(name, dy, x, *arguments)

    def exact(gradient: Tensor) -> Tensor:
        dense = [a.contiguous() if isinstance(a, Tensor) else a for a in arguments]
        return stock(gradient.double().contiguous(), x.double().contiguous(), *dense)

    expected, info = exact(dy), torch.finfo(dtype)
    sum_eps = torch.finfo(torch.promote_types(dtype, torch.float32)).eps
    bound = info.eps * (expected.abs() + info.tiny) + 16 * sum_eps * exact(dy.abs())
    ok = bool(((ours() - expected).abs() <= bound).all())
    del expected, bound
    own, theirs = sample_interleaved([ours, lambda: stock(dy, x, *arguments)], describe(device))
    return Row(case.name, own[0], theirs[0], ok), interval_of(theirs, own)


def cases_for(device: torch.device) -> list[Case]:
    """Without the kernels there are only the regular pools, on a small part of each tensor."""
    if passes.has_kernels(device):
        return list(CASES)
    return [
        case._replace(shape=(1, 16, *(min(size, 32) for size in case.shape[2:])))
        for case in CASES
        if case.window and (case.kind == "max" or len(case.shape) == 4)  # no 16-bit avg_pool3d on a CPU
    ]


def race_pooling(dtype: torch.dtype, channels_last: bool, device: torch.device) -> Iterator[Row]:
    """A row for each of `cases_for(device)`. Call it with Faltung disabled, outside deterministic mode."""
    for case in cases_for(device):
        yield race_case(case, dtype, channels_last, device)
