"""Batched matrix products whose sums are at least float32, whatever PyTorch's flags say."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from faltung import compat, forks
from faltung.dtypes import HALVES
from faltung.problem import Device


class _Raised:
    """Holds a process-wide flag at full precision while any thread is inside. It never lowers one."""

    def __init__(self, raise_flag: Callable[[], Callable[[], None] | None]) -> None:
        self._raise_flag = raise_flag  # returns how to undo it, or None if nothing had to change
        self._restore: Callable[[], None] | None = None
        self._reset()
        forks.in_each_child(self._reset)

    def _reset(self) -> None:
        self._lock, self._holders = threading.Lock(), 0
        self._undo()

    def _undo(self) -> None:
        if self._restore:
            self._restore()
            self._restore = None

    def __enter__(self) -> None:
        with self._lock:
            self._holders += 1
            self._restore = self._raise_flag() or self._restore

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                self._undo()


def _raise_float32(backend: str, operation: str = "matmul") -> Callable[[], None] | None:
    former = compat.fp32_precision(backend, operation)
    if former in ("none", "ieee"):
        return None
    set_precision = functools.partial(compat.set_fp32_precision, backend, operation)

    def restore() -> None:
        set_precision("none")  # the former value may only have been inherited
        if compat.fp32_precision(backend, operation) != former:
            set_precision(former)

    set_precision("ieee")
    return restore


def _raise_float16() -> Callable[[], None] | None:
    matmul = torch.backends.cuda.matmul
    if not matmul.allow_fp16_accumulation:
        return None
    matmul.allow_fp16_accumulation = False
    return functools.partial(setattr, matmul, "allow_fp16_accumulation", True)


_FLAGS = {
    ("cpu", torch.float32): _Raised(functools.partial(_raise_float32, "mkldnn")),
    ("cuda", torch.float32): _Raised(functools.partial(_raise_float32, "cuda")),
    ("cuda", torch.float16): _Raised(_raise_float16),
}
full_precision_onednn = _Raised(functools.partial(_raise_float32, "mkldnn", "conv"))


def full_precision(dtype: torch.dtype, device: Device) -> contextlib.AbstractContextManager[Any]:
    """The reusable context in which to multiply matrices of this dtype."""
    return _FLAGS.get((device.type, dtype.to_real()), contextlib.nullcontext())


def has_half_products(dtype: torch.dtype, device: Device) -> bool:
    """Whether tensor cores multiply this half-precision dtype into float32."""
    oldest = (8, 0) if dtype == torch.bfloat16 else (7, 0)
    return dtype in HALVES and device.is_gpu and device.capability >= oldest


def multiply(left: Tensor, right: Tensor, out: Tensor, accumulate: bool) -> None:
    """`out = left @ right`, or `+=`, on batches of row-major or column-major matrices, with no scratch."""
    if out.stride(2) != 1:
        left, right, out = right.mT, left.mT, out.mT
    if out.dtype != left.dtype:
        if accumulate:
            torch.baddbmm(out, left, right, out_dtype=out.dtype, out=out)
        else:
            torch.bmm(left, right, out_dtype=out.dtype, out=out)
    elif left.shape[2] == 1:  # depthwise layers: BLAS is slow on outer products
        if accumulate:
            out.addcmul_(left, right)
        else:
            torch.mul(left, right, out=out)
    elif accumulate:
        out.baddbmm_(left, right)
    else:
        torch.bmm(left, right, out=out)
