"""A call as work for the kernels: the tensors that they read, and a chain of passes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from faltung.devices import allocator_of
from faltung.problem import Device, TensorSpec

Run = Callable[..., tuple[Any, ...]]
Tensors = Sequence[Tensor | None]


class Pass(Protocol):
    """A frozen description of some launches. They allocate their results, and can be recorded for replay."""

    def build(self, device: Device) -> Run:
        """It starts the compilation."""

    def trial(self) -> Pass:
        """A small pass with the same binaries. It doesn't depend on this one's sizes."""

    def example(self, generator: torch.Generator) -> tuple[Tensors, Tensors]:
        """Of a trial: operands on the CPU, and the results in float64."""


class Job(NamedTuple):
    operands: tuple[str, ...]  # the call's arguments that the first pass takes
    passes: Sequence[Pass]  # each takes the results of the one before
    copies: dict[str, TensorSpec]  # of the operands that can't be read where they lie


def copies_of(a: Any, channels_last: bool, *names: str) -> dict[str, TensorSpec]:
    """For those of the named arguments that aren't dense in this layout, or aren't aligned."""
    specs = {name: TensorSpec.of(getattr(a, name)) for name in names}
    return {
        name: TensorSpec.dense(spec.shape, spec.dtype, channels_last)
        for name, spec in specs.items()
        if not (spec.aligned and (spec.is_channels_last if channels_last else spec.is_channels_first))
    }


def runner(job: Job, runs: Sequence[Run], device: Device) -> Callable[[Any], Any]:
    """It takes the call's arguments, or their placeholders, and gives its results."""
    new_copies = {name: allocator_of(spec, device) for name, spec in job.copies.items()}

    def run(a: Any) -> Any:
        values: Any = [
            new_copies[name]().copy_(getattr(a, name)) if name in new_copies else getattr(a, name)
            for name in job.operands
        ]
        for run_pass in runs:
            values = run_pass(*values)
        return values[0] if len(values) == 1 else values

    return run
