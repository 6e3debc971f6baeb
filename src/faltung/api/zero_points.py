"""Check the values in a tensor of weight zero points, as those in a list are checked."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from faltung import compat
from faltung.api.autograd import are_plain
from faltung.dtypes import BYTES, INTEGERS

_STEPS_ASIDE = compat.lacking("torch") is not None  # no integer convolution runs then
_assert_async = None if _STEPS_ASIDE else compat.assert_async  # Dynamo can't trace the look-up
_passed = WeakTensorKeyDictionary()


def check_zero_points(zero_points: Any, w: Any) -> None:
    """Arguments of the wrong type are left to `prepare`."""
    if not (_assert_async and isinstance(zero_points, Tensor) and isinstance(w, Tensor)):
        return
    if w.dtype not in BYTES or zero_points.dtype == w.dtype or zero_points.dtype not in INTEGERS:
        return
    limits, complaint = torch.iinfo(w.dtype), f"is outside the range of w, which is {w.dtype}"
    if torch.compiler.is_compiling() or not are_plain([zero_points]) or _is_captured(zero_points):
        wide = zero_points.long()
        _assert_async((wide.clamp(limits.min, limits.max) == wide).all(), f"weight_zero_point {complaint}")
        return
    # Reading a GPU's tensor waits for the device, so it is read once for each version that it counts.
    state = None if zero_points.is_inference() else (compat.version_of(zero_points), w.dtype)
    if state is None or _passed.get(zero_points) != state:
        for value in zero_points.flatten().tolist():
            if not limits.min <= value <= limits.max:
                raise ValueError(f"weight_zero_point={value} {complaint}")
        _passed[zero_points] = state


def _is_captured(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()
