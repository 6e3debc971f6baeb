"""One kernel with its grid and all but its per-call arguments fixed."""

from __future__ import annotations

import functools
import importlib.util
import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

import torch

from faltung import compat, recording
from faltung.launch import compiler, driver, limits, requests
from faltung.launch.arguments import Const, Long, Multiple, Pointer, Scalar, Shared
from faltung.launch.worker import Binary
from faltung.problem import ALIGNMENT, Device

_MOST_SHARED = 1024
Built = TypeVar("Built")
Compilations = tuple[Future[Binary], ...]
_HAS_TRITON = importlib.util.find_spec("triton") is not None
_interpreter_lock = threading.Lock()  # the interpreter patches Triton's modules while it runs


def triton_unavailable(device: Device) -> str | None:
    """Why Triton kernels can't run on a device. Ask before importing anything from `kernels`."""
    if not _HAS_TRITON:
        return "Triton is not installed"
    if not device.is_gpu:
        return None if os.environ.get("TRITON_INTERPRET") == "1" else "needs a GPU"
    if torch.version.hip or device.capability < (8, 0):
        return "needs an NVIDIA GPU of compute capability 8.0 or later"
    if sys.platform != "linux":
        return "needs Linux"
    if reason := compat.lacking("triton"):
        compat.warn_once(reason, "its own GPU kernels are left out")
    return reason


class _Building(threading.local):
    compilations: list[Future[Binary]] | None = None


_building = _Building()


def collecting(build: Callable[..., Built], *arguments: Any) -> tuple[Built, Compilations]:
    """What `build` gives, and the compilations that its launches need. Equal binaries have the same one."""
    outer = _building.compilations
    compilations: list[Future[Binary]] = []
    _building.compilations = compilations
    try:
        return build(*arguments), tuple(compilations)
    finally:
        _building.compilations = outer


def shared(make: Callable[..., Launch]) -> Callable[..., Launch]:
    """For a launch that many runners have in common, such as the copy of a layer's weights at any size."""
    known = functools.lru_cache(_MOST_SHARED)(make)

    @functools.wraps(make)
    def shared_launch(*arguments: Any) -> Launch:
        launch, _ = collecting(known, *arguments)
        launch.start_compiling()
        return launch

    return shared_launch


class Launch:
    """Making one starts its compilation and touches no device. On the CPU it runs in the interpreter.

    Call it with a value for each `Pointer`, `TensorMap` and `Scalar`, in the kernel's order.
    """

    def __init__(
        self,
        kernel: Any,
        grid: tuple[int, ...],
        device: Device,
        arguments: dict[str, Any],
        **options: int,
    ) -> None:
        """The options are Triton's, and the `cluster` and `mailbox` of `kernels.shared.clusters`."""
        self._kernel, self._device = kernel, device
        self._grid: Any = (*grid, 1, 1)[:3]
        self._idle: list[Callable[..., None]] = []  # launchers, each of which serves one thread at a time
        self._in_driver: driver.Kernel | None = None
        if device.is_gpu:
            self.request, self._parameters = requests.specialised(kernel.fn, arguments, options, device)
        else:
            requests.check_names(kernel.fn, arguments)
            self._arguments = arguments
        self.start_compiling()

    def start_compiling(self) -> None:
        if self._device.is_gpu:
            compilation = compiler.start(self.request)
            if _building.compilations is not None:
                _building.compilations.append(compilation)

    def binary(self) -> Binary:
        binary = compiler.binary(self.request)
        if reason := limits.misfit(binary, self._device, self._grid, self._parameters):
            raise compiler.CompileError(f"{binary.name} {reason}")
        return binary

    def __call__(self, *values: torch.Tensor | float) -> None:
        if tape := recording.thread.tape:
            self._record(tape, values)
            return
        if not self._device.is_gpu:
            self._interpret(*values)
            return
        try:
            launch = self._idle.pop()
        except IndexError:
            launch = driver.launcher(self._loaded())
        launch(*values)
        self._idle.append(launch)

    def _loaded(self) -> driver.Kernel:
        if self._in_driver is None:
            self._in_driver = driver.load(
                self.binary(), self._device.index or 0, self._grid, self._parameters
            )
        return self._in_driver

    def _record(self, tape: recording.Tape, values: tuple[Any, ...]) -> None:
        tape.add(self._loaded(), values)

    def _interpret(self, *values: torch.Tensor | float) -> None:
        import numpy
        import triton.language as tl

        def resolve(value: Any, supplied: Iterator[torch.Tensor | float]) -> Any:
            match value:
                case Pointer(dtype, aligned):
                    tensor = next(supplied)
                    assert isinstance(tensor, torch.Tensor) and tensor.dtype == dtype
                    assert not aligned or tensor.data_ptr() % ALIGNMENT == 0, "a false alignment hint"
                    return tensor.detach()
                case Scalar(dtype):
                    return (float if dtype.is_floating_point else int)(next(supplied))
                case Multiple(number, factor):
                    assert number % factor == 0, "a false divisibility hint"
                    return number
                case Shared():
                    return resolve(value.value, supplied)
                case Long(number):
                    return number
                case Const(constant):
                    return tl.constexpr(constant)
                case bool():
                    return tl.constexpr(value)
                case tuple():
                    return tuple.__new__(type(value), [resolve(item, supplied) for item in value])
            return value

        supplied = iter(values)
        arguments = [
            self._arguments[name] if is_const else resolve(self._arguments[name], supplied)
            for name, is_const in requests.parameters_of(self._kernel.fn).items()
        ]
        assert next(supplied, None) is None, "too many arguments"
        with _interpreter_lock, numpy.errstate(all="ignore"):
            self._kernel[self._grid](*arguments)
