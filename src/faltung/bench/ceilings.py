"""The device's measured limits, and the least time that they allow a problem."""

import functools
import math
from typing import NamedTuple

import torch

from faltung import compat
from faltung.problem import Device, Problem
from faltung.selection.measure.timing import time_interleaved


class Ceilings(NamedTuple):
    flops: float  # a second, in a large matrix product
    bandwidth: float  # bytes read plus written a second, in a large copy
    launch_us: float  # the smallest operation

    def floor_us(self, flops: int, moved_bytes: int) -> float:
        seconds = max(flops / self.flops, moved_bytes / self.bandwidth)
        return max(1e6 * seconds, self.launch_us)


def least_bytes(problem: Problem) -> int:
    """Every tensor moved once, less what a stride beyond the kernel never reads."""
    x_bytes = problem.x.nbytes
    if problem.kind != "dgrad":
        axes = zip(problem.x.shape[2:], problem.y.shape[2:], problem.kernel, strict=True)
        read = math.prod(min(size, out * kernel) for size, out, kernel in axes)
        x_bytes = x_bytes // math.prod(problem.x.shape[2:]) * read
    summed = sum(step.tensor.nbytes for step in problem.epilogue.sums)
    return x_bytes + problem.w.nbytes + problem.y.nbytes + summed


def _matrix_rate(device: Device, dtype: torch.dtype) -> float:
    side = (8192 if dtype.itemsize <= 2 else 4096) if device.is_gpu else 512
    # Zeros draw less power than real data, and so run faster.
    a, b = torch.randn(2, side, side, device=device.to_torch()).mul_(20).to(dtype)
    multiply = torch.mm if dtype.is_floating_point else compat.int_mm
    (us,) = time_interleaved([lambda: multiply(a, b.t())], device)
    return 2 * side**3 / us * 1e6


@functools.cache
def measure(device: Device, dtype: torch.dtype, tf32: bool) -> Ceilings:
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32" if tf32 else "ieee"
    try:
        flops = _matrix_rate(device, dtype)
    finally:
        matmul.fp32_precision = before
    source, target = torch.rand(2, 2**27 if device.is_gpu else 2**23, device=device.to_torch())
    one = source[:1]
    copy_us, launch_us = time_interleaved([lambda: target.copy_(source), one.neg_], device)
    return Ceilings(flops, 2 * source.nbytes / copy_us * 1e6, launch_us)
