"""The C functions of the cuDNN that PyTorch has loaded. They are looked up on first use."""

from __future__ import annotations

import contextvars
import ctypes
import functools
import os
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Any

from faltung.algorithms.base import Unsupported
from faltung.devices import cudnn_version
from faltung.problem import Device

# While it is False, plans that run cuDNN's compiler are neither listed nor built.
may_compile: contextvars.ContextVar[bool] = contextvars.ContextVar("may_compile", default=True)

_MESSAGE_BYTES = 240  # cuDNN's own can run to pages
_DROPS_OLD_GPUS, _OLDEST_GPU = 91100, (7, 5)


class CudnnError(RuntimeError):
    pass


class Library:
    def __init__(self, shared_object: Any) -> None:
        def bind(name: str, *arguments: Any, result: Any = c_int, slow: bool = False) -> Any:
            # Only slow functions release the GIL, since a busy thread may keep it for milliseconds.
            prototype = (ctypes.CFUNCTYPE if slow else ctypes.PYFUNCTYPE)(result, *arguments)
            return ctypes.cast(getattr(shared_object, name), prototype)

        attribute = c_void_p, c_int, c_int, c_int64  # descriptor, name, type and count
        self.version: int = bind("cudnnGetVersion", result=c_size_t)()
        self._status_name = bind("cudnnGetErrorString", c_int, result=c_char_p)
        self._last_error = bind("cudnnGetLastErrorString", c_void_p, c_size_t, result=None)
        self.create_handle = bind("cudnnCreate", c_void_p, slow=True)
        self.get_stream = bind("cudnnGetStream", c_void_p, c_void_p)
        self.set_stream = bind("cudnnSetStream", c_void_p, c_void_p, slow=True)
        self.create = bind("cudnnBackendCreateDescriptor", c_int, c_void_p)
        self.set = bind("cudnnBackendSetAttribute", *attribute, c_void_p)
        self.get = bind("cudnnBackendGetAttribute", *attribute, c_void_p, c_void_p)
        self.finalize = bind("cudnnBackendFinalize", c_void_p, slow=True)
        self.execute = bind("cudnnBackendExecute", c_void_p, c_void_p, c_void_p, slow=True)
        self.destroy = bind("cudnnBackendDestroyDescriptor", c_void_p)
        replayed = self.get_stream, self.set_stream, self.create, self.set, self.finalize, self.execute
        # For `recording.CudnnExecution`.
        self.addresses = tuple(ctypes.cast(each, c_void_p).value or 0 for each in (*replayed, self.destroy))

    def last_error(self) -> str:
        message = ctypes.create_string_buffer(_MESSAGE_BYTES)
        self._last_error(message, len(message))
        return " ".join(message.value.decode(errors="replace").split())

    def error(self, status: int) -> CudnnError:
        return CudnnError(f"{self._status_name(status).decode()} {self.last_error()}".strip())


def _shared_object() -> Any:
    # Loading a copy that PyTorch doesn't use would mix two releases' sublibraries.
    return ctypes.CDLL("libcudnn.so.9", os.RTLD_NOLOAD)


@functools.cache
def _library_or_reason() -> Library | str:
    try:
        library, pytorchs = Library(_shared_object()), cudnn_version()
    except (AttributeError, OSError, RuntimeError) as error:
        return f"needs a PyTorch for Linux that loads cuDNN 9 as a shared library ({error})"
    if library.version != pytorchs:
        return f"found cuDNN {library.version}, but PyTorch uses {pytorchs}"
    return library


def load() -> Library:
    if isinstance(found := _library_or_reason(), str):
        raise Unsupported(found)
    return found


def require(device: Device) -> None:
    if not device.is_gpu:
        raise Unsupported("needs a GPU")
    if load().version >= _DROPS_OLD_GPUS and device.capability < _OLDEST_GPU:
        raise Unsupported("from cuDNN 9.11 on, needs a GPU of compute capability 7.5 or later")
