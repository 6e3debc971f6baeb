"""Bias, scale, post-ops and the final rounding: the one piece that every kernel applies before its store."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from faltung.kernels.common import offset_of


class EpilogueArgument(NamedTuple):
    """Absent parts are None."""

    bias: Any
    scale: Any
    channel_scales: Any
    steps: Any  # each ("sum", pointer, strides, scale or None) or (an activation's name, its alpha)
    step_count: Any  # Triton 3.6 fails on `len` of a tuple that holds text or None
    output_zero_point: Any


@triton.jit
def _expm1(value):
    series = value * (1 + value / 2 * (1 + value / 3 * (1 + value / 4 * (1 + value / 5 * (1 + value / 6)))))
    return tl.where(tl.abs(value) < 0.125, series, tl.exp(value) - 1)


@triton.jit
def _activate(value, NAME: tl.constexpr, ALPHA: tl.constexpr):
    """Comparisons are written so that NaN takes the branch that passes it on."""
    if NAME == "relu":
        value = tl.where(value < 0, 0.0, value)
    elif NAME == "leaky_relu":
        value = tl.where(value < 0, value * ALPHA, value)
    elif NAME == "clipped_relu":
        value = tl.where(value < 0, 0.0, tl.where(value > ALPHA, ALPHA, value))
    elif NAME == "elu":
        value = tl.where(value < 0, ALPHA * _expm1(value), value)
    elif NAME == "tanh":
        decay = _expm1(-2 * tl.abs(value))
        value = tl.where(value < 0, decay, -decay) / (decay + 2)
    elif NAME == "sigmoid":
        value = 1 / (1 + tl.exp(-value))
    elif NAME == "silu":
        value = value / (1 + tl.exp(-value))
    else:
        tl.static_assert(NAME == "gelu")
        value = 0.5 * value * (1 + tl.erf(value * 0.7071067811865476))
    return value


@triton.jit
def _quantise(value, zero_point, dtype: tl.constexpr):
    """Round half to even, move by the zero point and saturate. NaN becomes the zero point."""
    value = tl.where(value == value, value, 0.0)
    if dtype == tl.int32:
        # Floats from 2**23 on are whole; adding that much to a smaller one rounds it.
        shift = tl.where(value < 0, -8388608.0, 8388608.0)
        value = tl.where(tl.abs(value) < 8388608.0, (value + shift) - shift, value)
        whole = tl.minimum(tl.maximum(value, -8589934592.0), 8589934592.0).to(tl.int64)
    else:
        # Adding 1.5 * 2**23 leaves the rounded number in the low bits.
        shifted = tl.minimum(tl.maximum(value, -1024.0), 1024.0) + 12582912.0
        whole = shifted.to(tl.int32, bitcast=True) - 0x4B400000
    if zero_point is not None:
        whole += zero_point
    return tl.minimum(tl.maximum(whole, dtype.get_int_min_value()), dtype.get_int_max_value()).to(dtype)


@triton.jit
def _apply_step(value, step, coordinates, mask):
    if step[0] != "sum":
        value = _activate(value, step[0], step[1])
    else:
        pointers, mask = tl.broadcast(step[1] + offset_of(coordinates, step[2]), mask)
        addend = tl.load(pointers, mask=mask).to(tl.float32)
        if step[3] is not None:
            addend *= step[3]
        value += addend
    return value


@triton.jit
def finish(total, epilogue, coordinates, channel_mask, mask, dtype: tl.constexpr):
    """Turn float32 or int32 sums into the result's values.

    `coordinates` are (sample, channel, *position), each a scalar or broadcastable to `total`.
    `channel_mask` has the channel's shape, and `mask` covers all axes.
    """
    channel = coordinates[1]
    if epilogue.bias is not None:
        bias = tl.load(epilogue.bias + channel, mask=channel_mask)
        if bias.dtype.is_int() and total.dtype.is_int():
            total += bias.to(tl.int32)
        else:
            total = total.to(tl.float32) + bias.to(tl.float32)
    if epilogue.scale is not None:
        total = total.to(tl.float32) * epilogue.scale
    if epilogue.channel_scales is not None:
        total = total.to(tl.float32) * tl.load(epilogue.channel_scales + channel, mask=channel_mask)
    for i in tl.static_range(epilogue.step_count):
        total = _apply_step(total.to(tl.float32), epilogue.steps[i], coordinates, mask)
    if dtype.is_floating():
        result = total.to(tl.float32).to(dtype)
    elif dtype == tl.int32 and total.dtype == tl.int32:
        result = total
        if epilogue.output_zero_point is not None:
            moved = total.to(tl.int64) + epilogue.output_zero_point
            result = tl.minimum(tl.maximum(moved, -2147483648), 2147483647).to(tl.int32)
    else:
        result = _quantise(total.to(tl.float32), epilogue.output_zero_point, dtype)
    return result
