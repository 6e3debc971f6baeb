"""Run one problem's candidates on test tensors, which are made once and only if needed."""

from __future__ import annotations

import contextlib
import functools
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from faltung import algorithms, compat
from faltung.algorithms.base import Candidate, Runner
from faltung.algorithms.shared.products import full_precision, full_precision_onednn
from faltung.launch.kernel import Compilations, collecting
from faltung.problem import Device, Problem
from faltung.selection.failures import is_out_of_memory, raise_device_fault, wait_for
from faltung.selection.measure import timing
from faltung.selection.measure.operands import (
    Operands,
    empty,
    flat,
    operand_specs,
    random_operands,
    span_bytes,
)
from faltung.selection.measure.verification import Reference, Verdict

_ALWAYS_FITS = 2**26  # below this, asking how much memory is free costs more than trying
_HEADROOM = 1.25
_UNWRITTEN_INTEGER = 99


@contextlib.contextmanager
def running_on(device: Device) -> Iterator[None]:
    """What every runner expects of its caller, outside any mode that the user's code is in."""
    with (
        torch.cuda.device(device.index if device.is_gpu else -1),
        torch.no_grad(),
        compat.no_autocast(),
        compat.no_function_modes(),
        compat.no_dispatch_modes(),
        compat.no_transforms(),
        # `torch.autograd.functional` has an older vmap, which forbids random numbers.
        compat.without_keys(compat.DispatchKeySet(compat.parse_dispatch_key("VmapMode"))),
        _free_to_wait() if device.is_gpu else _in_true_float32(device),
    ):
        yield


@contextlib.contextmanager
def _free_to_wait() -> Iterator[None]:
    """Checks and timing wait for the GPU, which `torch.cuda.set_sync_debug_mode` may forbid."""
    if mode := torch.cuda.is_initialized() and torch.cuda.get_sync_debug_mode():
        torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        if mode:
            torch.cuda.set_sync_debug_mode(mode)


@contextlib.contextmanager
def _in_true_float32(device: Device) -> Iterator[None]:
    """A user may let oneDNN round float32 to bfloat16, which must not get `torch` stored as wrong."""
    with full_precision(torch.float32, device), full_precision_onednn:
        yield


def free_memory(device: Device) -> float:
    if device.is_gpu:
        cached = 0
        with contextlib.suppress(RuntimeError):  # a pluggable allocator keeps no statistics
            cached = torch.cuda.memory_reserved(device.index) - torch.cuda.memory_allocated(device.index)
        return torch.cuda.mem_get_info(device.index)[0] + cached
    # Linux grants any allocation and kills the process later. Other systems refuse or swap.
    with contextlib.suppress(OSError):
        if match := re.search(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text()):
            return 1024 * int(match[1])
    return math.inf


class Trial:
    """Its methods are called inside `running_on`."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._runners: dict[str, Runner] = {}
        self.compilations: dict[str, Compilations] = {}  # of each built candidate
        self._operands: Operands | None = None
        self._reference: Reference | None = None

    def release(self) -> None:
        self._operands = self._reference = None

    def build(self, candidate: Candidate) -> Runner:
        if candidate.id not in self._runners:
            built = collecting(algorithms.get(candidate.algorithm).build, self._problem, candidate)
            self._runners[candidate.id], self.compilations[candidate.id] = built
        return self._runners[candidate.id]

    def make_operands(self) -> bool:
        """False if they don't fit in free memory."""
        if self._operands is None:
            problem = self._problem
            need = sum(map(span_bytes, [*operand_specs(problem), problem.result]))
            if need > _ALWAYS_FITS and _HEADROOM * need > free_memory(problem.device):
                return False
            wait_for(problem.device)  # an earlier fault is not a candidate's
            try:
                self._operands = random_operands(problem)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
        return self._operands is not None

    def warm(self, candidate: Candidate) -> None:
        assert self._operands
        with self._blaming(candidate.id):
            self.build(candidate)(*self._operands)

    def time(self, candidates: Sequence[Candidate]) -> list[timing.Timing]:
        assert self._operands
        functions = [functools.partial(self.build(candidate), *self._operands) for candidate in candidates]
        with self._blaming(" or ".join(candidate.id for candidate in candidates)):
            return timing.race(functions, self._problem.device.to_torch())

    def check(self, candidate: Candidate) -> Verdict:
        assert self._operands
        first, second, extras = self._operands
        self._reference = self._reference or Reference(self._problem, self._operands)
        # Fresh memory often holds a rival's right result, which would hide elements left unwritten.
        result = empty(self._problem.result, first.device)
        flat(result).fill_(math.nan if result.is_floating_point() else _UNWRITTEN_INTEGER)
        if extras.bias_grad is not None:
            extras.bias_grad.fill_(math.nan)
        with self._blaming(candidate.id):
            self.build(candidate).write(first, second, result, extras)
        return self._reference.check(result, candidate)

    @contextlib.contextmanager
    def _blaming(self, culprit: str) -> Iterator[None]:
        try:
            yield
        finally:
            raise_device_fault(culprit, self._problem)
