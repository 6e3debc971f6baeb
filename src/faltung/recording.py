"""Run a call on placeholders, and note its allocations and launches instead of making them.

A placeholder is no tensor and has no address. A call that does anything else with one raises, so a recording
that completes is the whole of the call.
"""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from faltung.problem import Ints, TensorSpec

NEVER = 2**62
# A step's value is a tensor's slot, NOTHING, or a number counted down from FIRST_NUMBER.
NOTHING, FIRST_NUMBER = -1, -2


class NotReplayable(Exception):
    pass


class Meter(ctypes.Structure):
    """Counts calls for Python and native code alike. No program runs once it has reached its limit."""

    _fields_ = (("calls", ctypes.c_int64), ("limit", ctypes.c_int64))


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

    def stride(self) -> Ints:
        return self.spec.strides

    def contiguous(self) -> Placeholder:
        if self.spec.strides == (1,) or self.spec.numel == 1:
            return self
        assert thread.tape
        return thread.tape.placeholder(TensorSpec.dense(self.spec.shape, self.dtype)).copy_(self)

    def copy_(self, source: Placeholder) -> Placeholder:
        assert thread.tape
        thread.tape.call(_copy_kernel(thread.tape.dispatch_key), (self, source, False), ())
        return self


class Number:
    """Stands for a number that each call supplies."""

    __slots__ = ("slot",)

    def __init__(self, slot: int) -> None:
        self.slot = slot

    def __bool__(self) -> bool:
        raise NotReplayable("a step depends on a number's value")


class CudnnExecution(NamedTuple):
    """A cuDNN plan, as addresses. Its step takes the workspace, and then a value for each uid from 1 on."""

    plan: int
    handle: int
    mutex: int  # a pthread mutex, held from setting the handle's stream until the plan is queued
    # cudnnGetStream, cudnnSetStream, and cudnnBackend's CreateDescriptor, SetAttribute, Finalize, Execute
    # and DestroyDescriptor
    functions: tuple[int, ...]
    owner: object  # keeps them alive


class StockCall(NamedTuple):
    """One of PyTorch's kernels, which allocates its own results."""

    kernel: Any  # from `torch.library.get_kernel`
    arguments: list[Any]
    positions: list[int]  # of the arguments that the step's values replace
    results: list[int]  # slots


class Step(NamedTuple):
    action: Any  # a `launch.driver.Kernel`, a `CudnnExecution` or a `StockCall`
    values: list[int]


class Tape:
    """Inside its block, the thread's allocations and launches go onto it."""

    def __init__(self, dispatch_key: str) -> None:
        self.dispatch_key = dispatch_key
        self.specs: list[TensorSpec] = []  # by slot
        self.numbers: list[float] = []
        self.steps: list[Step] = []
        self.meters: list[Meter] = []

    def __enter__(self) -> Tape:
        thread.tape = self
        return self

    def __exit__(self, *_: object) -> None:
        thread.tape = None

    def placeholder(self, spec: TensorSpec) -> Any:
        self.specs.append(spec)
        return Placeholder(len(self.specs) - 1, spec)

    def number(self, value: float) -> Number:
        self.numbers.append(value)
        return Number(FIRST_NUMBER + 1 - len(self.numbers))

    def add(self, action: Any, values: Sequence[Any]) -> None:
        self.steps.append(Step(action, [self.slot_of(value) for value in values]))

    def call(self, kernel: Any, arguments: Sequence[Any], results: Sequence[TensorSpec | None]) -> list[Any]:
        """A result is laid out as its spec says, by a copy if need be. One without a spec is dropped."""
        positions = [i for i, value in enumerate(arguments) if isinstance(value, (Placeholder, Number))]
        constants = [None if i in positions else value for i, value in enumerate(arguments)]
        made = [spec and self.placeholder(spec) for spec in results]
        action = StockCall(kernel, constants, positions, list(map(self.slot_of, made)))
        self.add(action, [arguments[i] for i in positions])
        return made

    def slot_of(self, value: Any) -> int:
        if isinstance(value, (Placeholder, Number)):
            return value.slot
        if isinstance(value, torch.Tensor):
            raise NotReplayable("a step takes a tensor that is not the call's")
        return NOTHING if value is None else self.number(value).slot


@functools.cache
def _copy_kernel(dispatch_key: str) -> Any:
    return torch.library.get_kernel("aten::copy_", dispatch_key)


class _Thread(threading.local):
    tape: Tape | None = None


thread = _Thread()
