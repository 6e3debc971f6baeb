"""The mean or sum of `nll_loss` over a map. Volumes arrive as images. PyTorch's own gradient repeats."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from faltung.devices import allocator_of
from faltung.dtypes import FLOATS
from faltung.launch.arguments import Long, Pointer, needs_wide_offsets
from faltung.launch.kernel import Launch
from faltung.pooling.launches import THREADS
from faltung.problem import Device, TensorSpec
from faltung.scatters.jobs import Job, Run, Tensors, copies_of
from faltung.scatters.launches import (
    ASSERTING,
    divisors,
    offset,
    over_places,
    programs_for,
    strides_of,
    sum_type,
    unaligned,
)
from faltung.scatters.verification import random_like

UNREDUCED, _MEAN, _SUM = 0, 1, 2  # ATen's numbers
_PER_THREAD, _MERGED_ROWS = 8, 512


@dataclass(frozen=True)
class ReducedLoss:
    x: TensorSpec
    labels: TensorSpec
    weight_stride: int | None  # None without weights
    reduction: int
    ignored: int
    wide: bool

    def build(self, device: Device) -> Run:
        from faltung.kernels.scatters.nll_loss import merge_losses, partial_losses

        x, labels, wide = self.x, self.labels, self.wide
        parts, partial_type = programs_for(labels.numel, _PER_THREAD), sum_type(x.dtype)
        arguments = {
            "x": unaligned(x.dtype),
            "labels": unaligned(torch.int64),
            "weight": None if self.weight_stride is None else unaligned(x.dtype),
            "partials": Pointer(partial_type),
            "x_strides": strides_of(x, wide),
            "label_strides": strides_of(labels, wide),
            "weight_stride": Long(self.weight_stride or 0),
            "count": offset(labels.numel, wide),
            "shape": divisors(labels.shape),
            "classes": x.shape[1],
            "ignored": Long(self.ignored),
        }
        add_parts = over_places(
            partial_losses, labels.numel, _PER_THREAD, wide, device, arguments, **ASSERTING
        )
        arguments = {
            "partials": Pointer(partial_type),
            **dict.fromkeys(("loss", "total_weight"), Pointer(x.dtype)),
            "count": parts,
            "is_mean": int(self.reduction == _MEAN),
            "ROWS": _MERGED_ROWS,
        }
        merge = Launch(merge_losses, (1,), device, arguments, num_warps=THREADS // 32)
        new_partials = allocator_of(TensorSpec.dense((parts, 2), partial_type), device)
        new_number = allocator_of(TensorSpec((), (), x.dtype), device)

        def run(x: Tensor, labels: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor]:
            partials, loss, total_weight = new_partials(), new_number(), new_number()
            add_parts(x, labels, *([] if weight is None else [weight]), partials)
            merge(partials, loss, total_weight)
            return loss, total_weight

        return run

    def trial(self) -> ReducedLoss:
        x, labels = TensorSpec.dense((2, 5, 23, 29), self.x.dtype), TensorSpec.dense((2, 23, 29), torch.int64)
        return replace(
            self, x=x, labels=labels, weight_stride=None if self.weight_stride is None else 1, ignored=3
        )

    def example(self, generator: torch.Generator) -> tuple[Tensors, Tensors]:
        x, classes = -random_like(self.x, generator).abs(), self.x.shape[1]
        labels = torch.randint(classes, self.labels.shape, generator=generator, device="cpu")
        weight = random_like(TensorSpec.dense((classes,), x.dtype), generator).abs()
        given, exact = (None, None) if self.weight_stride is None else (weight, weight.double())
        results = torch.ops.aten.nll_loss2d_forward(x.double(), labels, exact, self.reduction, self.ignored)
        return [x, labels, given], results


def read(a: Any) -> Job | None:
    x, labels, weight = TensorSpec.of(a.x), TensorSpec.of(a.labels), a.weight
    is_valid = (
        len(x.shape) == 4
        and x.dtype in FLOATS
        and (labels.shape, labels.dtype, a.labels.device)
        == ((x.shape[0], *x.shape[2:]), torch.int64, a.x.device)
        and (
            weight is None
            or (weight.numel(), weight.dtype, weight.device) == (x.shape[1], x.dtype, a.x.device)
        )
        and a.reduction in (_MEAN, _SUM)
    )
    if not is_valid:
        return None
    stride, copies = None, {}
    if weight is not None:
        stride = weight.stride(0) if weight.dim() == 1 else 1
        copies = {} if weight.dim() < 2 else copies_of(a, False, "weight")
    loss = ReducedLoss(x, labels, stride, a.reduction, a.ignored, needs_wide_offsets(x, labels))
    return Job(("x", "labels", "weight"), [loss], copies)
