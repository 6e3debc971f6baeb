"""Descriptions of a kernel's arguments.

Beside these, an argument may be an int (passed at run time, so its value compiles nothing new), a bool, a
string or None (compiled in), or a plain or named tuple of any of them. Whatever is given for a parameter
annotated `tl.constexpr` is compiled in.

Nothing changes a description. They aren't frozen only because a new size makes dozens, at twice the cost.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch

from faltung.problem import ALIGNMENT, Ints, TensorSpec

INT32_MAX = 2**31 - 1
SHORT_SEQUENCE_BYTES = 2**20


@dataclass(slots=True, unsafe_hash=True)
class Pointer:
    """A tensor that each call supplies."""

    dtype: torch.dtype
    aligned: bool = True

    @classmethod
    def to(cls, spec: TensorSpec) -> Pointer:
        return cls(spec.dtype, spec.aligned)


@dataclass(slots=True, unsafe_hash=True)
class TensorMap:
    """A tensor that each call supplies, for the copy engine to read in boxes. The innermost axis is last."""

    dtype: torch.dtype
    shape: Ints
    strides: Ints
    box: Ints  # as it lies in shared memory, which is all that the kernel knows of it
    steps: Ints  # between the elements of a box
    sides: Ints = ()  # of the box in the tensor, where its outer axes share the same rows out differently
    tf32: bool = False  # float32 is rounded to TF32 as it is loaded
    swizzled: bool = True  # if not, it lands as `sides` says, and `box` only makes the kernel ask for it once


@dataclass(slots=True, unsafe_hash=True)
class Scalar:
    """A number that each call supplies: int32, float32 or float64."""

    dtype: torch.dtype


@dataclass(slots=True, unsafe_hash=True)
class Const:
    """A value that is compiled in."""

    value: object


@dataclass(slots=True, unsafe_hash=True)
class Multiple:
    """A run-time int that the compiler may assume to be a multiple of `of`, a power of two."""

    value: int
    of: int


@dataclass(slots=True, unsafe_hash=True)
class Long:
    """A run-time int of 64 bits whatever its value, so that a small call and a huge one share a binary."""

    value: int


@dataclass(slots=True, eq=False)
class Shared:
    """Any description that the launches of many sizes have in common, so that it is read only once."""

    value: Any
    sorted: tuple[int, list[Any]] | None = None  # by `requests`


class Divisor(tuple[int, int, int]):
    """A value, its magic number and a shift, all passed at run time."""

    __slots__ = ()


ONE = Const(1)
Hinted = Const | Multiple | int


@functools.lru_cache(maxsize=None, typed=True)
def compiled_in(form: Any) -> Shared:
    """A named tuple whose fields are all compiled in."""
    return Shared(form._make(map(Const, form)))


def multiple(value: int, of: int) -> Multiple | int:
    return Multiple(value, of) if of > 1 else value


@functools.lru_cache(maxsize=4096)
def hinted(value: int, dtype: torch.dtype) -> Hinted:
    """A stride or count, with what the compiler must know to move `dtype` in vectors of up to 16 bytes.

    Each hint is a binary of its own, so this is for values that batch and image sizes don't change.
    """
    return ONE if value == 1 else multiple(value, math.gcd(value, ALIGNMENT // dtype.itemsize))


def hinted_strides(spec: TensorSpec) -> tuple[Hinted, ...]:
    return tuple([hinted(stride, spec.dtype) for stride in spec.live_strides])


def hinted_together(strides: Ints, longest: int) -> tuple[Hinted, ...]:
    """One tensor's strides, for vectors of up to `longest` elements.

    A vector lies along the unit stride, and all the others must be multiples of it. So they share one hint.
    """
    if 1 not in strides:
        return strides
    factor = math.gcd(longest, *[stride for stride in strides if stride != 1])
    if factor == 1:
        return tuple([ONE if stride == 1 else stride for stride in strides])
    return tuple([ONE if stride == 1 else Multiple(stride, factor) for stride in strides])


def vector_strides(spec: TensorSpec, position_run: int = 1) -> tuple[Hinted, ...]:
    """`position_run` is how many neighbouring positions the kernel is known to move together."""
    strides = spec.live_strides
    return hinted_together(strides, spec.vector_length if strides[1] == 1 else position_run)


def is_short_sequence(spec: TensorSpec) -> bool:
    """Its length tends to change with each call, and vectors along it would save less than a launch costs."""
    return len(spec.shape) == 3 and spec.nbytes <= SHORT_SEQUENCE_BYTES


@functools.lru_cache(maxsize=4096)
def divisor(value: int) -> Divisor:
    """For `kernels.shared.common.divide`: n // value == n * magic >> shift for all 0 <= n < 2**31."""
    shift = 31 + (value - 1).bit_length()
    magic = ((1 << shift) + value - 1) // value
    return Divisor((value, magic - 2**32, shift))  # magic is at least 2**31, and travels as an int32


def needs_wide_offsets(*specs: TensorSpec) -> bool:
    """Whether offsets or element counts can pass int32, with room for a tile's overhang."""
    return max([max(spec.span, spec.numel) for spec in specs]) > INT32_MAX - 2**24
