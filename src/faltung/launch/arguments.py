"""Descriptions of a kernel's arguments.

Beside these, an argument may be an int (passed at run time, so its value compiles nothing new), a bool, a
string or None (compiled in), or a plain or named tuple of any of them. Whatever is given for a parameter
annotated `tl.constexpr` is compiled in.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch

from faltung.integers import ceil_div
from faltung.problem import Ints, TensorSpec

INT32_MAX = 2**31 - 1


@dataclass(frozen=True)
class Pointer:
    """A tensor that each call supplies."""

    dtype: torch.dtype
    aligned: bool = True

    @classmethod
    def to(cls, spec: TensorSpec) -> Pointer:
        return cls(spec.dtype, spec.aligned)


@dataclass(frozen=True)
class TensorMap:
    """A tensor that each call supplies, for the copy engine to read in boxes. The innermost axis is last."""

    dtype: torch.dtype
    shape: Ints
    strides: Ints
    box: Ints
    steps: Ints  # between the elements of a box


@dataclass(frozen=True)
class Scalar:
    """A number that each call supplies: int32, float32 or float64."""

    dtype: torch.dtype


@dataclass(frozen=True)
class Const:
    """A value that is compiled in."""

    value: object


@dataclass(frozen=True)
class Multiple:
    """A run-time int that the compiler may assume to be a multiple of `of`, a power of two."""

    value: int
    of: int


def hinted(value: int, dtype: torch.dtype) -> Const | Multiple | int:
    """A stride or size, with what the compiler must know to move `dtype` in vectors of up to 16 bytes."""
    if value == 1:
        return Const(1)
    factor = 16 // dtype.itemsize
    while value % factor:
        factor //= 2
    return Multiple(value, factor) if factor > 1 else value


def hinted_strides(spec: TensorSpec) -> tuple[Const | Multiple | int, ...]:
    return tuple(hinted(stride, spec.dtype) for stride in spec.live_strides)


def divisor(value: int) -> tuple[int, int, int]:
    """For `kernels.shared.common.divide`: n // value == n * magic >> shift for all 0 <= n < 2**31."""
    shift = 31 + (value - 1).bit_length()
    magic = ceil_div(1 << shift, value)
    return value, magic - 2**32, shift  # the magic number is at least 2**31; it travels as an int32


def needs_wide_offsets(*specs: TensorSpec) -> bool:
    """Whether offsets or element counts can pass int32, with room for a tile's overhang."""
    return any(max(spec.span, spec.numel) > INT32_MAX - 2**24 for spec in specs)
