"""Run a pooling pass on tensors: by the kernels where a device has them, else by `portable`."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from faltung.devices import allocate, describe
from faltung.launch.kernel import triton_unavailable
from faltung.pooling import launches, portable
from faltung.pooling.windows import Windows
from faltung.problem import Ints, TensorSpec, dense_strides

_describe = functools.cache(describe)


def has_kernels(device: torch.device) -> bool:
    return device.type == "cuda" and triton_unavailable(_describe(device)) is None


def new_result(like: Tensor, size: Ints, channels_last: bool, dtype: torch.dtype | None = None) -> Tensor:
    """An uninitialised dense tensor with the samples and channels of `like`."""
    shape = (*like.shape[:2], *size)
    with torch.cuda.device(like.get_device()):
        return allocate(
            shape, dense_strides(shape, channels_last), dtype or like.dtype, _describe(like.device)
        )


def _spec(tensor: Tensor | None) -> TensorSpec | None:
    return None if tensor is None else TensorSpec.of(tensor)


def write_forward(windows: Windows, x: Tensor, y: Tensor, indices: Tensor | None) -> None:
    if y.numel() == 0:
        return
    if not has_kernels(x.device):
        portable.forward(windows, x, y, indices)
        return
    launch = launches.forward(windows, _spec(x), _spec(y), _spec(indices), _describe(x.device))
    with torch.cuda.device(x.get_device()):
        launch(x, y) if indices is None else launch(x, y, indices)


def write_gradient(windows: Windows, dy: Tensor, indices: Tensor | None, dx: Tensor) -> None:
    if dx.numel() == 0:
        return
    if not has_kernels(dy.device):
        portable.gradient(windows, dy, indices, dx)
        return
    launch = launches.gradient(windows, _spec(dy), _spec(indices), _spec(dx), _describe(dy.device))
    with torch.cuda.device(dy.get_device()):
        launch(dy, dx) if indices is None else launch(dy, indices, dx)
