"""The CUDA driver's library, and its errors as exceptions."""

import ctypes
import functools

import torch

_OUT_OF_MEMORY = 2


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def check(status: int) -> None:
    if status:
        text = ctypes.c_char_p()
        library().cuGetErrorString(status, ctypes.byref(text))
        error = torch.OutOfMemoryError if status == _OUT_OF_MEMORY else RuntimeError
        raise error(f"CUDA error: {(text.value or b'unknown').decode()} (driver status {status})")
