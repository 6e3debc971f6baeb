"""Execute one cuDNN plan."""

from __future__ import annotations

import ctypes
import functools
import logging
import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from faltung import recording
from faltung.algorithms.base import Extras, Runner, Unsupported
from faltung.algorithms.cudnn import backend, library
from faltung.algorithms.cudnn.graph import is_channels_last, pointwise_nodes
from faltung.algorithms.cudnn.plans import PlanName, plans_of
from faltung.compat import hidden_from_dynamo
from faltung.devices import allocator
from faltung.problem import ALIGNMENT, ActivationStep, Epilogue, Problem, SumStep, TensorSpec


def aligning_bytes(problem: Problem) -> int:
    """Per-channel tensors come in any alignment, so a call may have to copy them."""
    epilogue = problem.epilogue
    itemsizes = (epilogue.bias.itemsize if epilogue.bias else 0) + 4 * (epilogue.scale == "channel")
    return problem.result.shape[1] * itemsizes


class _Built(NamedTuple):
    """A plan as one thread has it."""

    run: Callable[..., None]
    position: int
    workspace: int
    lease: library.Lease
    allocate_workspace: Callable[[], Tensor]


class PlanRunner(Runner):
    def __init__(self, problem: Problem, name: PlanName) -> None:
        super().__init__(problem)
        self._name, self._index = name, problem.device.index or 0
        self._picks = [
            pick for node in pointwise_nodes(problem) for pick in (node.value, node.factor) if pick
        ]
        self._thread = threading.local()

    def write(self, first: Tensor, second: Tensor, result: Tensor, extras: Extras) -> None:
        built = getattr(self._thread, "built", None) or self._build()
        if tape := recording.thread.tape:
            self._record(tape, built, [first, second, result, *(pick(extras) for pick in self._picks)])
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
        workspace = built.allocate_workspace() if built.workspace else None
        self._run(built, 0 if workspace is None else workspace.data_ptr(), pointers)

    def _build(self) -> _Built:
        device = self.problem.device
        graph, position, size, _ = plans_of(self.problem).built(self._name)
        allocate = allocator((size,), (1,), torch.uint8, device)
        built = _Built(graph._execute_plan_at_index, position, size, library.lease(device), allocate)
        self._thread.built = built
        return built

    def _run(self, built: _Built, workspace: int, pointers: Sequence[int]) -> None:
        run, position, _, lease, _ = built
        if (stream := torch._C._cuda_getCurrentRawStream(self._index)) != lease.stream:
            lease.use_stream(stream)
        run(dict(enumerate(pointers, 1)), workspace, position, lease.handle)

    @hidden_from_dynamo  # a replay calls it from native code
    def _execute(self, workspace_bytes: int, workspace: int, *pointers: int) -> None:
        built = getattr(self._thread, "built", None) or self._build()
        if built.workspace > workspace_bytes:
            raise RuntimeError(f"{self._name} needs more workspace here than in the thread that recorded it")
        self._run(built, workspace, pointers)

    def _record(self, tape: recording.Tape, built: _Built, tensors: list[Any]) -> None:
        if not all(tensor.spec.aligned for tensor in tensors):
            raise recording.NotReplayable("cuDNN needs an aligned copy of the bias")
        execute = self._execute_and_hand_over if self.problem.epilogue == Epilogue() else self._execute
        tape.add(functools.partial(execute, built.workspace), [built.allocate_workspace(), *tensors])

    @hidden_from_dynamo
    def _execute_and_hand_over(self, workspace_bytes: int, *addresses: int) -> backend.DirectPlan | None:
        """With the result, native code serves this thread by itself for as long as its stream is the same."""
        self._execute(workspace_bytes, *addresses)
        if not hasattr(self._thread, "direct"):
            if torch.cuda.is_current_stream_capturing():  # building a plan may load code
                return None
            self._thread.direct, lease = None, self._thread.built.lease
            try:
                self._thread.direct = backend.direct_plan(self.problem, self._name, lease, workspace_bytes)
            except Unsupported as reason:
                logging.getLogger("faltung").debug("a cuDNN plan is replayed through Python: %s", reason)
        return self._thread.direct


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
    name = next((name for name in plans_of(problem).listed("A") if name.engine == engine), None)
    if name is None:
        return False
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
        with library.refusals():
            result = PlanRunner(problem, name)(first, second, extras)
        return bool(result.isnan().all())
