"""Execute one cuDNN plan."""

from __future__ import annotations

import ctypes
import functools
import math
import struct
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from faltung import recording
from faltung.algorithms.base import Extras, Runner, Unsupported
from faltung.algorithms.cudnn import library
from faltung.algorithms.cudnn.constants import HeurMode
from faltung.algorithms.cudnn.graph import extra_inputs, is_channels_last, pointwise_nodes
from faltung.algorithms.cudnn.plans import PlanName, execution_plan, suggested_plans
from faltung.devices import allocator
from faltung.problem import ALIGNMENT, ActivationStep, Problem, SumStep, TensorSpec


def aligning_bytes(problem: Problem) -> int:
    """Per-channel tensors come in any alignment, so a call may have to copy them."""
    epilogue = problem.epilogue
    itemsizes = (epilogue.bias.itemsize if epilogue.bias else 0) + 4 * (epilogue.scale == "channel")
    return problem.result.shape[1] * itemsizes


class PlanRunner(Runner):
    def __init__(self, problem: Problem, name: PlanName) -> None:
        super().__init__(problem)
        self.plan = plan = execution_plan(problem, name)
        self._picks = extra_inputs(pointwise_nodes(problem))
        count = 3 + len(self._picks)
        uids = struct.pack("q" * count, *range(1, count + 1))
        self._execute = functools.partial(plan.handle.execute, plan.descriptor.address, uids)
        size = plan.workspace
        self._allocate_workspace = allocator((size,), (1,), torch.uint8, problem.device) if size else None

    def write(self, first: Tensor, second: Tensor, result: Tensor, extras: Extras) -> None:
        workspace = self._allocate_workspace() if self._allocate_workspace else None
        if (tape := recording.thread.tape) is not None:
            self._record(tape, [workspace, first, second, result, *(pick(extras) for pick in self._picks)])
            return
        pointers = [first.data_ptr(), second.data_ptr(), result.data_ptr()]
        alive: list[Any] = []
        for pick in self._picks:
            value = pick(extras)
            if not isinstance(value, Tensor):
                alive.append(ctypes.c_float(value))
                pointers.append(ctypes.addressof(alive[-1]))
                continue
            if (pointer := value.data_ptr()) % ALIGNMENT:
                alive.append(value.clone())
                pointer = alive[-1].data_ptr()
            pointers.append(pointer)
        self._execute(pointers, 0 if workspace is None else workspace.data_ptr())

    def _record(self, tape: recording.Tape, values: list[Any]) -> None:
        if any(isinstance(value, recording.Placeholder) and not value.spec.aligned for value in values):
            raise recording.NotReplayable("cuDNN needs an aligned copy of the bias or scale")
        plan, handle = self.plan, self.plan.handle
        addresses = plan.descriptor.address, handle.address, ctypes.addressof(handle.mutex)
        tape.add(recording.CudnnExecution(*addresses, library.load().addresses, plan), values)


def keeps_nan(problem: Problem, engine: int) -> bool:
    """Whether an engine's activations pass NaN on. No note says, so it runs once on a small problem."""
    epilogue, rank = problem.epilogue, problem.rank
    if not any(isinstance(step, ActivationStep) for step in epilogue.steps):
        return True
    if problem.is_integer:  # NaN can't come from the sums, nor reach an integer result
        return not problem.result.dtype.is_floating_point

    def small(spec: TensorSpec, shape: tuple[int, ...] = (2, 64, *[16] * rank)) -> TensorSpec:
        return TensorSpec.dense(shape, spec.dtype, is_channels_last(problem))

    steps = (replace(s, tensor=small(s.tensor)) if isinstance(s, SumStep) else s for s in epilogue.steps)
    specs = small(problem.x), small(problem.w, (64, 64, *[3] * rank)), small(problem.y)
    ones, epilogue = (1,) * rank, replace(epilogue, steps=tuple(steps))
    trial = Problem(
        problem.kind, *specs, ones, ones, ones, 1, problem.device, tf32=problem.tf32, epilogue=epilogue
    )
    return _gives_nan(trial, engine)


@functools.cache
def _gives_nan(problem: Problem, engine: int) -> bool:
    name = next((name for name in suggested_plans(problem, HeurMode.A) if name.engine == engine), None)
    if name is None:
        return False
    runner = PlanRunner(problem, name)
    device, epilogue = problem.device.to_torch(), problem.epilogue

    def filled(spec: TensorSpec, value: float = 1.0) -> Tensor:
        return torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device=device).fill_(value)

    def per_channel(dtype: torch.dtype) -> Tensor:
        return filled(TensorSpec(problem.result.shape[1:2], (1,), dtype))

    with torch.cuda.device(device):
        if torch.cuda.is_current_stream_capturing():
            raise Unsupported("a fused activation can't be tried on NaN during CUDA graph capture")
        extras = Extras(
            bias=per_channel(epilogue.bias) if epilogue.bias else None,
            scale=per_channel(torch.float32) if epilogue.scale == "channel" else 1.0,
            sums=tuple(filled(step.tensor) for step in epilogue.sums),
            sum_scales=(1.0,) * len(epilogue.sums),
        )
        first, second = filled(problem.first, math.nan), filled(problem.second)
        try:
            return bool(runner(first, second, extras).isnan().all())
        except library.CudnnError as error:
            raise Unsupported(f"cuDNN: {error}") from error
