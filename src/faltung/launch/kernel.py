"""One kernel with its grid and all but its per-call arguments fixed."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import inspect
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any

import torch

from faltung import compat, recording
from faltung.dtypes import TRITON_TYPES
from faltung.launch import compiler, driver, limits
from faltung.launch.arguments import INT32_MAX, Const, Multiple, Pointer, Scalar, TensorMap
from faltung.launch.worker import Binary, Path, Request
from faltung.problem import ALIGNMENT, Device

_STRUCT_CODES = {torch.float64: "d", torch.float32: "f", torch.int32: "i"}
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
    if reason := compat.lacking("triton"):
        compat.warn_once(reason, "its own GPU kernels are left out")
    return reason


class _Building(threading.local):
    compilations: list[Future[Binary]] | None = None


_building = _Building()


@contextlib.contextmanager
def collecting() -> Iterator[list[Future[Binary]]]:
    """The compilations that the launches made inside need. Equal binaries have the same one."""
    outer, _building.compilations = _building.compilations, []
    try:
        yield _building.compilations
    finally:
        _building.compilations = outer


@functools.cache
def _parameters_of(function: Callable[..., None]) -> dict[str, bool]:
    """Whether each is compiled in."""
    return {
        name: "constexpr" in str(p.annotation) for name, p in inspect.signature(function).parameters.items()
    }


class _Specialisation:
    """Sorts arguments into what the compiler is told and what a launch passes. Every new size pays for it."""

    def __init__(self) -> None:
        self.constants: list[tuple[Path, Any]] = []
        self.multiples: list[tuple[Path, int]] = []
        self.parameters: list[int | str | TensorMap] = []

    def types_of(self, values: Iterable[Any], path: Path) -> list[Any]:
        types: list[Any] = []
        for i, value in enumerate(values):
            kind = type(value)
            if kind is Multiple:
                self.multiples.append(((*path, i), value.of))
                value, kind = value.value, int
            if kind is int:
                self.parameters.append(value)
                types.append("i32" if -INT32_MAX - 1 <= value <= INT32_MAX else "i64")
            elif kind is Const or value is None or kind is bool or kind is str:
                self.constants.append(((*path, i), value.value if kind is Const else value))
                types.append("constexpr")
            elif kind is Pointer or kind is Scalar or kind is TensorMap:
                types.append(self._type_of_supplied(value, (*path, i)))
            elif isinstance(value, tuple):
                types.append(tuple.__new__(kind, self.types_of(value, (*path, i))))
            else:
                raise TypeError(f"can't pass {value!r} to a kernel")
        return types

    def _type_of_supplied(self, value: Pointer | Scalar | TensorMap, path: Path) -> str:
        name = TRITON_TYPES[value.dtype]
        if isinstance(value, Pointer):
            self.multiples.extend([(path, ALIGNMENT)] if value.aligned else [])
            self.parameters.append("Q")
            return f"*{name}"
        if isinstance(value, Scalar):
            self.parameters.append(_STRUCT_CODES[value.dtype])
            return name
        self.parameters.extend((value, *value.shape, *value.strides))
        box, size = value.box, value.dtype.itemsize
        return f"tensordesc<{name}{list(box)},NVMMASharedLayout({box[-1] * size}, {8 * size}, {len(box)})>"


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
        **options: int,  # Triton's: num_warps, num_stages, maxnreg
    ) -> None:
        function, compiled_in = kernel.fn, _parameters_of(kernel.fn)
        if compiled_in.keys() != arguments.keys():
            raise TypeError(
                f"{function.__name__}: {sorted(compiled_in.keys() ^ arguments.keys())} don't match"
            )
        self._kernel, self._device, self._grid = kernel, device, (*grid, 1, 1)[:3]
        self._idle: list[Callable[..., None]] = []  # launchers, each of which serves one thread at a time
        if not device.is_gpu:
            self._arguments = arguments
            return
        parts, (major, minor) = _Specialisation(), device.capability
        values = [
            Const(arguments[name]) if is_const else arguments[name] for name, is_const in compiled_in.items()
        ]
        self.request = Request(
            function.__module__,
            function.__name__,
            tuple(zip(compiled_in, parts.types_of(values, ()), strict=True)),
            tuple(parts.constants),
            tuple(parts.multiples),
            tuple(sorted(options.items())),
            10 * major + minor,
        )
        self._parameters = parts.parameters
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
        return driver.load(self.binary(), self._device.index or 0, self._grid, self._parameters)  # type: ignore[arg-type]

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
            for name, is_const in _parameters_of(self._kernel.fn).items()
        ]
        assert next(supplied, None) is None, "too many arguments"
        with _interpreter_lock, numpy.errstate(all="ignore"):
            self._kernel[self._grid](*arguments)
