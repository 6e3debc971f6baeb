"""The dtypes that Faltung knows, and their groups."""

import torch

HALVES = (torch.float16, torch.bfloat16)
KERNEL_FLOATS = (*HALVES, torch.float32)  # what the convolution kernels multiply
FLOATS = (*KERNEL_FLOATS, torch.float64)
BYTES = (torch.int8, torch.uint8)
INTEGER_RESULTS = (*BYTES, torch.int32)
INTEGERS = (*INTEGER_RESULTS, torch.int16, torch.int64)


def _triton_name(dtype: torch.dtype) -> str:
    if dtype == torch.bfloat16:
        return "bf16"
    return f"{'fp' if dtype.is_floating_point else 'i' if dtype.is_signed else 'u'}{8 * dtype.itemsize}"


TRITON_TYPES = {dtype: _triton_name(dtype) for dtype in (*FLOATS, *INTEGERS)}
