"""Small pieces that several kernels use."""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def program(WIDE: tl.constexpr, axis: tl.constexpr = 0):
    """This program's index, as int64 where offsets built from it can pass int32."""
    return widen(tl.program_id(axis), WIDE)


@triton.jit
def widen(index, WIDE: tl.constexpr):
    if WIDE:
        index = index.to(tl.int64)
    return index


@triton.jit
def divide(index, divisor):
    """Quotient and remainder of a non-negative index by an `arguments.divisor`."""
    if index.dtype == tl.int64:
        quotient = index // divisor[0]
    else:
        magic = divisor[1].to(tl.uint32).to(tl.uint64)
        quotient = ((index.to(tl.uint32).to(tl.uint64) * magic) >> divisor[2].to(tl.uint64)).to(tl.int32)
    return quotient, index - quotient * divisor[0]


@triton.jit
def inside(position, size):
    """0 <= position < size, in one comparison."""
    if position.dtype == tl.int64:
        result = (position >= 0) & (position < size)
    else:
        result = position.to(tl.uint32) < size
    return result


@triton.jit
def offset_of(coordinates, strides):
    offset = coordinates[0] * strides[0]
    for axis in tl.static_range(1, len(coordinates)):
        offset = offset + coordinates[axis] * strides[axis]
    return offset


@triton.jit
def tile_at(base, offsets, SCATTERED: tl.constexpr):
    """A tile's pointers. `SCATTERED`: its last axis is the nearest in memory, but has no vectors.

    Triton 3.6 would then send neighbouring threads along the first. With no alignment claimed, the hint that
    stops it widens no access.
    """
    pointers = base + offsets
    if SCATTERED:
        pointers = tl.max_contiguous(tl.multiple_of(pointers, (1, 1)), (1, 2))
    return pointers


@triton.jit
def cut_to_tf32(values):
    """What tensor cores read of a float32."""
    return (values.to(tl.int32, bitcast=True) & -0x2000).to(tl.float32, bitcast=True)


@triton.jit
def add_half_tf32_unit(values):
    """Cutting the result rounds the value to nearest. A float addition leaves NaN and infinity alone."""
    power = (values.to(tl.int32, bitcast=True) & -0x800000).to(tl.float32, bitcast=True)
    return values + power * 2.0**-11


@triton.jit
def dot(a, b, total, TF32: tl.constexpr):
    if INTERPRETED and TF32:
        a, b = cut_to_tf32(a), cut_to_tf32(b)
    if INTERPRETED and a.dtype == tl.bfloat16:  # the interpreter would multiply the raw bits
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision="tf32" if TF32 else "ieee", out_dtype=total.dtype)


@triton.jit
def ordered_sum(values):
    """Sum the rows of a matrix pairwise. `tl.sum`'s order changes with alignment; that of two terms can't."""
    for _ in tl.static_range(16):
        if values.shape[0] > 1:
            values = tl.sum(tl.reshape(values, (2, values.shape[0] // 2, values.shape[1])), 0)
    return tl.reshape(values, (values.shape[1],))


@triton.jit
def along(values, axis: tl.constexpr):
    """A vector laid along one axis of a matrix. A scalar stays as it is."""
    if len(values.shape) == 1:
        values = tl.expand_dims(values, 1 - axis)
    return values


@triton.jit
def divide_runs(index, runs, RUN: tl.constexpr):
    """`divide` by `runs * RUN`, in a form that shows the compiler that RUN neighbours stay neighbours."""
    quotient, run = divide(index // RUN, runs)
    return quotient, run * RUN + index % RUN
