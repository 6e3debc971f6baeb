"""`max_unpool`, whose indices may name one output several times. PyTorch's gradient of it repeats."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from faltung.devices import allocator_of
from faltung.dtypes import TRITON_TYPES
from faltung.launch.arguments import Pointer, needs_wide_offsets
from faltung.problem import Device, TensorSpec
from faltung.scatters.jobs import Job, Run, Tensors, copies_of
from faltung.scatters.launches import ASSERTING, divisors, offset, over_places, zeros
from faltung.scatters.verification import random_like


@dataclass(frozen=True)
class Unpooling:
    planes: int
    inputs: int  # of one plane
    outputs: int
    y: TensorSpec
    wide: bool

    def build(self, device: Device) -> Run:
        from faltung.kernels.scatters.unpooling import claim_outputs, copy_winners

        y, wide, count = self.y, self.wide, self.planes * self.inputs
        by_inputs, by_outputs = divisors((self.inputs, self.outputs))
        arguments = {
            "indices": Pointer(torch.int64),
            "winners": Pointer(torch.int32),
            "count": offset(count, wide),
            "inputs": by_inputs,
            "outputs": self.outputs,
        }
        claim = over_places(claim_outputs, count, 4, wide, device, arguments, **ASSERTING)
        arguments = {
            **dict.fromkeys(("x", "y"), Pointer(y.dtype)),
            "winners": Pointer(torch.int32),
            "count": offset(y.numel, wide),
            "inputs": self.inputs,
            "outputs": by_outputs,
        }
        copy = over_places(copy_winners, y.numel, 8, wide, device, arguments)
        new_winners, new_y = (
            zeros(TensorSpec.dense((y.numel,), torch.int32), wide, device),
            allocator_of(y, device),
        )

        def run(x: Tensor, indices: Tensor) -> tuple[Tensor]:
            winners, result = new_winners(), new_y()
            claim(indices, winners)
            copy(x, winners, result)
            return (result,)

        return run

    def trial(self) -> Unpooling:
        return replace(self, planes=7, inputs=90, outputs=170, y=TensorSpec.dense((7, 170), self.y.dtype))

    def example(self, generator: torch.Generator) -> tuple[Tensors, Tensors]:
        """PyTorch refuses `max_unpool` on a CPU too, in deterministic mode."""
        x = random_like(TensorSpec.dense((self.planes, self.inputs), self.y.dtype), generator)
        indices = torch.randint(self.outputs, x.shape, generator=generator, device="cpu")
        planes = [dict(zip(*row, strict=True)) for row in zip(indices.tolist(), x.tolist(), strict=True)]
        y = [[plane.get(index, 0) for index in range(self.outputs)] for plane in planes]
        return [x, indices], [torch.tensor(y, dtype=torch.float64, device="cpu")]


def read(rank: int, a: Any) -> Job | None:
    x, size = TensorSpec.of(a.x), tuple(a.output_size)
    is_valid = (
        len(x.shape) - rank in (1, 2)
        and min(x.shape[1:]) > 0
        and x.dtype in TRITON_TYPES
        and (a.indices.shape, a.indices.dtype, a.indices.device) == (x.shape, torch.int64, a.x.device)
        and len(size) == rank
        and min(size) >= 0
        and (rank == 2 or (len(a.stride) == len(a.padding) == rank and min(a.stride) > 0))
    )
    if not is_valid:
        return None
    y = TensorSpec.dense(x.shape[:-rank] + size, x.dtype)
    planes, inputs = math.prod(x.shape[:-rank]), math.prod(x.shape[-rank:])
    unpooling = Unpooling(planes, inputs, math.prod(size), y, needs_wide_offsets(x, y))
    return Job(("x", "indices"), [unpooling], copies_of(a, False, "x", "indices"))
