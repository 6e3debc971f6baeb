"""Run a call on placeholders, and note its allocations and launches instead of making them.

A placeholder is no tensor and has no address. A call that does anything else with one raises, so a recording
that completes is the whole of the call.
"""

from __future__ import annotations

import contextlib
import ctypes
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from faltung.problem import TensorSpec


class NotReplayable(Exception):
    pass


class Placeholder:
    __slots__ = ("slot", "spec")

    def __init__(self, slot: int, spec: TensorSpec) -> None:
        self.slot, self.spec = slot, spec

    @property
    def dtype(self) -> torch.dtype:
        return self.spec.dtype

    def data_ptr(self) -> Placeholder:
        """It tells one tensor from another, and allows no arithmetic."""
        return self


class CudnnExecution(NamedTuple):
    """A cuDNN plan, as addresses. Its step takes the workspace, and then a value for each uid from 1 on."""

    plan: int
    handle: int
    mutex: int  # a pthread mutex, held from setting the handle's stream until the plan is queued
    # cudnnGetStream, cudnnSetStream, and cudnnBackend's CreateDescriptor, SetAttribute, Finalize, Execute
    # and DestroyDescriptor
    functions: tuple[int, ...]
    owner: object  # keeps them alive


class Step(NamedTuple):
    action: Any  # a `launch.driver.Kernel`, or a function of the tensors' addresses
    slots: tuple[int, ...]


class Tape:
    def __init__(self) -> None:
        self.specs: list[TensorSpec] = []  # by slot
        self.steps: list[Step] = []
        self.counters: list[ctypes.c_int64] = []  # each replay adds one to them

    def placeholder(self, spec: TensorSpec) -> Any:
        self.specs.append(spec)
        return Placeholder(len(self.specs) - 1, spec)

    def add(self, action: Any, tensors: Sequence[Any]) -> None:
        if not all(isinstance(tensor, Placeholder) for tensor in tensors):
            raise NotReplayable("a step takes a number, or a tensor that is not the call's")
        self.steps.append(Step(action, tuple(tensor.slot for tensor in tensors)))


class _Thread(threading.local):
    tape: Tape | None = None


thread = _Thread()
# A recording holds for the value that this had when its plans were looked up. Native code reads it in place.
epoch = ctypes.c_int64()


def outdate() -> None:
    epoch.value += 1


@contextlib.contextmanager
def taping() -> Iterator[Tape]:
    thread.tape = tape = Tape()
    try:
        yield tape
    finally:
        thread.tape = None
