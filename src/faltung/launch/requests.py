"""Sort a launch's arguments into what the compiler is told and what the driver is passed."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch

from faltung.dtypes import TRITON_TYPES
from faltung.launch.arguments import (
    INT32_MAX,
    Const,
    Divisor,
    Long,
    Multiple,
    Pointer,
    Scalar,
    Shared,
    TensorMap,
)
from faltung.launch.worker import Path, Request
from faltung.problem import ALIGNMENT, Device

Parameters = list[int | str | TensorMap]

_STRUCT_CODES = {torch.float64: "d", torch.float32: "f", torch.int32: "i"}
_LEAST = -INT32_MAX - 1
# Each new size makes its launches again, and a request takes three times as long to spell out as to find.
_requests: dict[Hashable, Request] = {}
_shared_traits: dict[Hashable, int] = {}
_numbers = itertools.count()


@functools.cache
def parameters_of(function: Callable[..., None]) -> dict[str, bool]:
    """Whether each of a kernel's parameters is compiled in."""
    parameters = inspect.signature(function).parameters
    return {name: "constexpr" in str(parameter.annotation) for name, parameter in parameters.items()}


def check_names(function: Callable[..., None], arguments: dict[str, Any]) -> None:
    if names := sorted(parameters_of(function).keys() ^ arguments.keys()):
        raise TypeError(f"{function.__name__}: {names} don't match")


@functools.cache
def _names(function: Callable[..., None]) -> tuple[list[str], ...]:
    """Of the parameters that are compiled in, and of the others."""
    parameters = parameters_of(function)
    return tuple([name for name in parameters if parameters[name] == wanted] for wanted in (True, False))


def specialised(
    function: Callable[..., None], arguments: dict[str, Any], options: dict[str, int], device: Device
) -> tuple[Request, Parameters]:
    value_of, (constants, others) = arguments.__getitem__, _names(function)
    if len(arguments) != len(constants) + len(others):
        check_names(function, arguments)
    traits = [function, device.capability, *options.items(), *map(value_of, constants)]
    parameters: Parameters = []
    _flatten(map(value_of, others), traits, parameters)
    key = tuple(traits)
    if (request := _requests.get(key)) is None:
        request = _requests[key] = _request(function, arguments, options, device)
    return request, parameters


def _flatten(values: Iterable[Any], traits: list[Any], parameters: Parameters) -> None:
    """The traits are all that `_request` reads, each with its place among the parameters."""
    for value in values:
        kind = type(value)
        if kind is int:
            if not _LEAST <= value <= INT32_MAX:
                traits += (len(parameters), int)
            parameters.append(value)
        elif kind is Divisor:
            traits += (len(parameters), Divisor, value[0] <= INT32_MAX)
            parameters += value
        elif kind is Shared:
            number, own = value.sorted or _sort(value)
            traits += (len(parameters), Shared, number)
            parameters += own
        elif kind is Const:
            traits += (len(parameters), Const, value.value)
        elif kind is Multiple:
            traits += (len(parameters), Multiple, value.of, _LEAST <= value.value <= INT32_MAX)
            parameters.append(value.value)
        elif value is None or kind is bool or kind is str:
            traits += (len(parameters), Const, value)
        elif kind is Pointer:
            traits += (len(parameters), Pointer, value.dtype, value.aligned)
            parameters.append("Q")
        elif isinstance(value, tuple):
            traits += (len(parameters), kind, len(value))
            _flatten(value, traits, parameters)
        elif kind is Long:
            traits += (len(parameters), Long)
            parameters.append(value.value)
        elif kind is Scalar:
            traits += (len(parameters), Scalar, value.dtype)
            parameters.append(_STRUCT_CODES[value.dtype])
        elif kind is TensorMap:
            traits += (len(parameters), TensorMap, value.dtype, value.box)
            parameters += (value, *value.shape, *value.strides)
        else:
            raise TypeError(f"can't pass {value!r} to a kernel")


def _sort(shared: Shared) -> tuple[int, Parameters]:
    """A number for its traits, and its parameters."""
    traits: list[Any] = []
    parameters: Parameters = []
    _flatten([shared.value], traits, parameters)
    shared.sorted = _shared_traits.setdefault((*traits, len(parameters)), next(_numbers)), parameters
    return shared.sorted


def _request(
    function: Callable[..., None], arguments: dict[str, Any], options: dict[str, int], device: Device
) -> Request:
    constants: list[tuple[Path, Any]] = []
    multiples: list[tuple[Path, int]] = []

    def type_of(value: Any, path: Path) -> Any:
        match value:
            case Shared():
                return type_of(value.value, path)
            case Divisor():
                return type_of(tuple(value), path)
            case tuple():
                return tuple.__new__(type(value), [type_of(item, (*path, i)) for i, item in enumerate(value)])
            case Pointer(dtype, aligned):
                multiples.extend([(path, ALIGNMENT)] if aligned else [])
                return f"*{TRITON_TYPES[dtype]}"
            case TensorMap(dtype=dtype, box=box):
                layout = f"NVMMASharedLayout({box[-1] * dtype.itemsize}, {8 * dtype.itemsize}, {len(box)})"
                return f"tensordesc<{TRITON_TYPES[dtype]}{list(box)},{layout}>"
            case Scalar(dtype):
                return TRITON_TYPES[dtype]
            case Multiple(number, factor):
                multiples.append((path, factor))
                return type_of(number, path)
            case Long():
                return "i64"
            case int() if not isinstance(value, bool):
                return "i32" if _LEAST <= value <= INT32_MAX else "i64"
        constants.append((path, value.value if isinstance(value, Const) else value))
        return "constexpr"

    signature = tuple(
        (name, type_of(Const(arguments[name]) if is_const else arguments[name], (i,)))
        for i, (name, is_const) in enumerate(parameters_of(function).items())
    )
    major, minor = device.capability
    parts = signature, tuple(constants), tuple(multiples), tuple(sorted(options.items()))
    return Request(function.__module__, function.__name__, *parts, 10 * major + minor)
