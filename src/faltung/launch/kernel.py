"""One kernel with its grid and all but its per-call arguments fixed."""

from __future__ import annotations

import importlib.util
import inspect
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from faltung import compat, recording
from faltung.dtypes import TRITON_TYPES
from faltung.launch import compiler, driver, limits
from faltung.launch.arguments import INT32_MAX, Const, Multiple, Pointer, Scalar, TensorMap
from faltung.launch.worker import Binary, Path, Request
from faltung.problem import ALIGNMENT, Device

_STRUCT_CODES = {torch.float64: "d", torch.float32: "f", torch.int32: "i"}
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


def _like(original: tuple[Any, ...], items: Iterable[Any]) -> tuple[Any, ...]:
    return type(original)(*items) if hasattr(original, "_fields") else tuple(items)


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
        parameters = inspect.signature(kernel.fn).parameters
        if parameters.keys() != arguments.keys():
            raise TypeError(
                f"{kernel.fn.__name__}: {sorted(parameters.keys() ^ arguments.keys())} don't match"
            )
        self._kernel, self._device = kernel, device
        self._grid = (*grid, 1, 1)[:3]
        self._arguments = {name: arguments[name] for name in parameters}
        self._compiled_in = {name for name, p in parameters.items() if "constexpr" in str(p.annotation)}
        self._thread = threading.local()
        if device.is_gpu:
            self.request, self._parameters = self._specialise(options)
            compiler.start(self.request)

    def _specialise(self, options: dict[str, int]) -> tuple[Request, list[int | str | TensorMap]]:
        constants: list[tuple[Path, Any]] = []
        multiples: list[tuple[Path, int]] = []
        parameters: list[int | str | TensorMap] = []

        def type_of(value: Any, path: Path) -> Any:
            match value:
                case tuple():
                    return _like(value, [type_of(item, (*path, i)) for i, item in enumerate(value)])
                case Const() | bool() | str() | None:
                    constants.append((path, value.value if isinstance(value, Const) else value))
                    return "constexpr"
                case Pointer(dtype, aligned):
                    multiples.extend([(path, ALIGNMENT)] if aligned else [])
                    parameters.append("Q")
                    return f"*{TRITON_TYPES[dtype]}"
                case TensorMap(dtype, shape, strides, box, _):
                    parameters.extend((value, *shape, *strides))
                    bits = 8 * dtype.itemsize
                    layout = f"NVMMASharedLayout({box[-1] * dtype.itemsize}, {bits}, {len(box)})"
                    return f"tensordesc<{TRITON_TYPES[dtype]}{list(box)},{layout}>"
                case Scalar(dtype):
                    parameters.append(_STRUCT_CODES[dtype])
                    return TRITON_TYPES[dtype]
                case Multiple(number, factor):
                    multiples.append((path, factor))
                    return type_of(number, path)
                case int():
                    parameters.append(value)
                    return "i32" if -INT32_MAX - 1 <= value <= INT32_MAX else "i64"
            raise TypeError(f"can't pass {value!r} to a kernel")

        signature = tuple(
            (name, type_of(Const(value) if name in self._compiled_in else value, (i,)))
            for i, (name, value) in enumerate(self._arguments.items())
        )
        major, minor = self._device.capability
        function = self._kernel.fn
        request = Request(
            function.__module__,
            function.__name__,
            signature,
            tuple(constants),
            tuple(multiples),
            tuple(sorted(options.items())),
            10 * major + minor,
        )
        return request, parameters

    def binary(self) -> Binary:
        binary = compiler.binary(self.request)
        if reason := limits.misfit(binary, self._device, self._grid, self._parameters):
            raise compiler.CompileError(f"{binary.name} {reason}")
        return binary

    def __call__(self, *values: torch.Tensor | float) -> None:
        if tape := recording.thread.tape:
            self._record(tape, values)
            return
        try:
            launch = self._thread.launch
        except AttributeError:
            launch = self._thread.launch = self._bind()
        launch(*values)

    def _bind(self) -> Callable[..., None]:
        return driver.bind(*self._for_driver()) if self._device.is_gpu else self._interpret

    def _for_driver(self) -> tuple[Binary, int, Any, list[int | str | TensorMap]]:
        return self.binary(), self._device.index or 0, self._grid, self._parameters

    def _record(self, tape: recording.Tape, values: tuple[Any, ...]) -> None:
        tape.add(driver.load(*self._for_driver()), values)

    def _interpret(self, *values: torch.Tensor | float) -> None:
        import numpy
        import triton.language as tl

        def resolve(value: Any, supplied: Iterator[torch.Tensor | float]) -> Any:
            match value:
                case tuple():
                    return _like(value, [resolve(item, supplied) for item in value])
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
            return value

        supplied = iter(values)
        arguments = [
            value if name in self._compiled_in else resolve(value, supplied)
            for name, value in self._arguments.items()
        ]
        assert next(supplied, None) is None, "too many arguments"
        with _interpreter_lock, numpy.errstate(all="ignore"):
            self._kernel[self._grid](*arguments)
