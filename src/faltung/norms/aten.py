"""Read ATen's norms as jobs whose results have the dtypes and strides that stock gives on a GPU.

Each reader gives None for arguments that PyTorch may reject, and for rare ones that no kernel takes.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from faltung.calls.layouts import looks_channels_last
from faltung.norms.forms import Sizes
from faltung.norms.jobs import Job, backward_job, forward_job
from faltung.problem import Ints, TensorSpec, dense_strides

# cuDNN's backward must get the reserve of cuDNN's own forward, which is a vector. This one marks Faltung's.
OWN_RESERVE = TensorSpec.dense((0, 0), torch.uint8)
_NO_RESERVE, _NOT_SAVED = TensorSpec.dense((0,), torch.uint8), TensorSpec.dense((0,), torch.float32)
_GROUP_NORM_TAKES_ANY_STRIDES = torch.__version__ >= "2.14"


def is_own_reserve(reserve: Tensor) -> bool:
    return reserve.dim() == len(OWN_RESERVE.shape)


def _are(shape: Ints, dtype: torch.dtype, x: Tensor, *tensors: Tensor | None) -> bool:
    """Whether those that are given are contiguous, of this shape and dtype, and on x's device."""
    expected = (shape, dtype, x.device, True)
    return all(t is None or (t.shape, t.dtype, t.device, t.is_contiguous()) == expected for t in tensors)


def are_parameters(x: Tensor, *vectors: Tensor | None) -> bool:
    """They have a value for each channel, and are all float32 or all of x's dtype."""
    shape, device, dtypes = x.shape[1:2], x.get_device(), set()
    for vector in vectors:  # a loop, since this runs in every call under autocast
        if vector is not None:
            if vector.shape != shape or vector.get_device() != device or not vector.is_contiguous():
                return False
            dtypes.add(vector.dtype)
    return len(dtypes) < 2 and dtypes <= {torch.float32, x.dtype}


def _is_gradient(a: Any, wanted: Any) -> bool:
    like_x = (a.dy.shape, a.dy.dtype, a.dy.device) == (a.x.shape, a.x.dtype, a.x.device)
    return like_x and any(wanted) and (a.weight is not None or not any(wanted[1:]))


def group_sizes(x: Tensor, groups: int) -> Sizes:
    return Sizes(x.shape[0], x.shape[1], math.prod(x.shape[2:]), groups)


def _checked_group_sizes(a: Any, *vectors: Tensor | None) -> Sizes | None:
    sizes = group_sizes(a.x, a.groups)
    is_valid = (
        (sizes.batch, sizes.channels, sizes.positions) == (a.batch, a.channels, a.positions)
        and a.groups > 0
        and a.channels % a.groups == 0
        and _are((a.channels,), a.x.dtype, a.x, *vectors)
        and (_GROUP_NORM_TAKES_ANY_STRIDES or not a.x.is_cuda or a.x.is_contiguous())
    )
    return sizes if is_valid else None


def _group_norm(a: Any) -> Job | None:
    if (sizes := _checked_group_sizes(a, a.weight, a.bias)) is None:
        return None
    y, saved = (TensorSpec.dense(shape, a.x.dtype) for shape in (tuple(a.x.shape), (a.batch, a.groups)))
    return forward_job(a, sizes, y, saved)


def _group_norm_backward(a: Any) -> Job | None:
    sizes = _checked_group_sizes(a, a.weight)
    if not (
        sizes and _is_gradient(a, a.wanted) and _are((a.batch, a.groups), a.x.dtype, a.x, a.mean, a.rstd)
    ):
        return None
    return backward_job(a, sizes, dense_strides(tuple(a.x.shape)), a.wanted)


def _batch_sizes(a: Any, training: bool, *vectors: Tensor | None) -> Sizes | None:
    x, has_running = TensorSpec.of(a.x), a.running_mean is not None
    is_valid = (
        (x.is_channels_last or x.is_channels_first)
        and has_running == (a.running_var is not None)
        and (has_running or training)
        and are_parameters(a.x, a.weight, a.running_mean, a.running_var, *vectors)
    )
    return group_sizes(a.x, x.shape[1])._replace(across_batch=True) if is_valid else None


def _batch_norm(a: Any) -> Job | None:
    if (sizes := _batch_sizes(a, a.training, a.bias)) is None:
        return None
    y = TensorSpec(tuple(a.x.shape), a.x.stride(), a.x.dtype)
    return forward_job(a, sizes, y, TensorSpec.dense((sizes.channels,), torch.float32))


def _has_saved(a: Any, shape: Ints) -> bool:
    return a.mean is not None and a.rstd is not None and _are(shape, torch.float32, a.x, a.mean, a.rstd)


def _batch_norm_backward(a: Any) -> Job | None:
    sizes = _batch_sizes(a, a.training)
    if not (sizes and _is_gradient(a, a.wanted)):
        return None
    # In evaluation cuDNN's forward saves nothing.
    if not (_has_saved(a, (sizes.channels,)) or (not a.training and _has_saved(a, (0,)))):
        return None
    x = TensorSpec.of(a.x)
    keeps_layout = a.training and len(x.shape) in (4, 5) and x.is_channels_last
    return backward_job(a, sizes, x.strides if keeps_layout else dense_strides(x.shape), a.wanted, a.training)


def _cudnn_result(a: Any) -> TensorSpec | None:
    x = TensorSpec.of(a.x)
    channels_last = len(x.shape) in (4, 5) and looks_channels_last(x.shape, x.strides)
    is_valid = (
        len(x.shape) <= 5
        and x.dtype != torch.bfloat16
        and a.weight is not None
        and a.weight.dtype == torch.float32
        and (x.is_channels_last if channels_last else x.is_channels_first)
    )
    return TensorSpec.dense(x.shape, x.dtype, channels_last) if is_valid else None


def _cudnn_batch_norm(a: Any) -> Job | None:
    sizes, y = _batch_sizes(a, a.training, a.bias), _cudnn_result(a)
    if not (sizes and y) or a.bias is None:
        return None
    if not a.training:
        return forward_job(a, sizes, y, _NOT_SAVED, _NO_RESERVE)
    return forward_job(a, sizes, y, TensorSpec.dense((sizes.channels,), torch.float32), OWN_RESERVE)


def _cudnn_batch_norm_backward(a: Any) -> Job | None:
    sizes, dx, wanted = _batch_sizes(a, True), _cudnn_result(a), (True, True, True)
    if (
        sizes
        and dx
        and is_own_reserve(a.reserve)
        and _is_gradient(a, wanted)
        and _has_saved(a, (sizes.channels,))
    ):
        return backward_job(a, sizes, dx.strides, wanted)
    return None


class Norm(NamedTuple):
    fields: str  # the operator's arguments
    read: Callable[[Any], Job | None]  # for an x of at least two axes, not empty, in a dtype of the kernels


_GROUPS, _RUNNING = "batch channels positions groups", "running_mean running_var"
_BATCH_NORM = f"x weight bias {_RUNNING} training momentum eps"
NORMS = {
    "native_group_norm": Norm(f"x weight bias {_GROUPS} eps", _group_norm),
    "native_group_norm_backward": Norm(f"dy x mean rstd weight {_GROUPS} wanted", _group_norm_backward),
    "native_batch_norm": Norm(_BATCH_NORM, _batch_norm),
    "native_batch_norm_backward": Norm(
        f"dy x weight {_RUNNING} mean rstd training eps wanted", _batch_norm_backward
    ),
    "cudnn_batch_norm": Norm(_BATCH_NORM, _cudnn_batch_norm),
    "cudnn_batch_norm_backward": Norm(
        f"x dy weight {_RUNNING} mean rstd eps reserve", _cudnn_batch_norm_backward
    ),
}
