"""Bias, scale, post-ops and the final rounding: the one piece that every kernel applies before its store."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from faltung.kernels.shared.common import INTERPRETED, offset_of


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
def _round(value):
    """To int32: half to even, saturated, and 0 for NaN."""
    if INTERPRETED:
        value = tl.minimum(
            tl.maximum(tl.where(value == value, value, 0.0).to(tl.float64), -(2.0**31)), 2.0**31 - 1
        )
        whole = ((value + 1.5 * 2.0**52) - 1.5 * 2.0**52).to(tl.int32)  # doubles that large are whole
    else:
        whole = tl.inline_asm_elementwise("cvt.rni.s32.f32 $0, $1;", "=r,r", [value], tl.int32, True, 1)
    return whole


@triton.jit
def _saturate(whole, zero_point, dtype: tl.constexpr):
    LEAST: tl.constexpr = dtype.get_int_min_value()
    MOST: tl.constexpr = dtype.get_int_max_value()
    if zero_point is not None:
        if dtype == tl.int32:
            whole = whole.to(tl.int64)
        whole = tl.minimum(
            tl.maximum(whole, LEAST - zero_point.to(whole.dtype)), MOST - zero_point.to(whole.dtype)
        )
        result = (whole + zero_point).to(dtype)
    elif INTERPRETED or dtype != tl.int8 or whole.numel < 1024:
        result = tl.minimum(tl.maximum(whole, LEAST), MOST).to(dtype)
    else:  # four at a time, or this would cost more than the sums of a pointwise layer
        PACK: tl.constexpr = (
            "{ .reg .b32 t; cvt.pack.sat.s8.s32.b32 t, $4, $3, 0; cvt.pack.sat.s8.s32.b32 $0, $2, $1, t; }"
        )
        result = tl.inline_asm_elementwise(PACK, "=r,r,r,r,r", [whole], tl.int8, True, 4)
    return result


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
    elif total.dtype == tl.int32:
        result = _saturate(total, epilogue.output_zero_point, dtype)
    else:
        result = _saturate(_round(total), epilogue.output_zero_point, dtype)
    return result
