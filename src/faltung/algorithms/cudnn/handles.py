"""Each device's two cuDNN handles, which all threads share.

One executes plans and the other builds them, so that a slow build holds up no execution. Neither is ever
destroyed, which would wait for the device.
"""

from __future__ import annotations

import contextlib
import ctypes
import struct
import threading
from collections.abc import Iterator, Sequence
from ctypes import byref, c_void_p

import torch

from faltung import compat
from faltung.algorithms.base import Unsupported
from faltung.algorithms.cudnn import library
from faltung.algorithms.cudnn.constants import Attr, Kind, Type
from faltung.problem import Device

_PTHREAD_MUTEX_RECURSIVE = 1
_PthreadObject = ctypes.c_int64 * 8  # room for a mutex, or its attributes, on any Linux
_PACK, _INT64, _POINTER = Kind.VARIANT_PACK, Type.INT64, Type.VOID_PTR
_UIDS, _POINTERS = Attr.VARIANT_PACK_UNIQUE_IDS, Attr.VARIANT_PACK_DATA_POINTERS
_WORKSPACE = Attr.VARIANT_PACK_WORKSPACE


class _Thread(threading.local):
    has_context = False


_thread = _Thread()


def _bind_context(index: int) -> None:
    """A new thread has a current device but no current context, which cuDNN's driver calls need."""
    torch.cuda.set_device(index)
    _thread.has_context = True


class Handle:
    """A handle and its plans serve one thread at a time. Native code takes the same mutex."""

    def __init__(self, index: int) -> None:
        self._cudnn = cudnn = library.load()
        created = c_void_p()
        if status := cudnn.create_handle(byref(created)):
            raise cudnn.error(status)
        self.address, self._index = created.value or 0, index
        self._stream = c_void_p()
        self._stream_slot = byref(self._stream)
        # It is recursive, because a finaliser or a signal handler can run between any two lines of Python.
        libc, attributes, self.mutex = ctypes.CDLL(None), _PthreadObject(), _PthreadObject()
        libc.pthread_mutexattr_init(attributes)
        libc.pthread_mutexattr_settype(attributes, _PTHREAD_MUTEX_RECURSIVE)
        libc.pthread_mutex_init(self.mutex, attributes)
        self._lock, self._unlock = libc.pthread_mutex_lock, ctypes.PyDLL(None).pthread_mutex_unlock

    def use_stream(self, stream: int) -> int:
        """Return cuDNN's status. Setting a stream takes nearly as long as a launch, so it asks first."""
        status = self._cudnn.get_stream(self.address, self._stream_slot)
        if status or (self._stream.value or 0) == stream:
            return status
        return self._cudnn.set_stream(self.address, stream)

    def execute(self, plan: int, uids: bytes, pointers: Sequence[int], workspace: int) -> None:
        """Queue a plan on the current stream. Its device is current."""
        if not _thread.has_context:
            _bind_context(self._index)
        cudnn, count, pack = self._cudnn, len(pointers), c_void_p()
        stream = compat.current_stream(self._index)
        if status := cudnn.create(_PACK, byref(pack)):
            raise cudnn.error(status)
        try:
            status = (
                cudnn.set(pack, _UIDS, _INT64, count, uids)
                or cudnn.set(pack, _POINTERS, _POINTER, count, struct.pack("P" * count, *pointers))
                or cudnn.set(pack, _WORKSPACE, _POINTER, 1, struct.pack("P", workspace))
                or cudnn.finalize(pack)
            )
            try:
                self._lock(self.mutex)  # inside the `try`, since Ctrl-C raises as soon as it returns
                status = status or self.use_stream(stream) or cudnn.execute(self.address, plan, pack)
            finally:
                self._unlock(self.mutex)
            if status:
                raise cudnn.error(status)
        finally:
            cudnn.destroy(pack)


_building = threading.RLock()
builders: dict[int, Handle] = {}  # by device index
executors: dict[int, Handle] = {}


@contextlib.contextmanager
def building(device: Device) -> Iterator[None]:
    """Make a device current, take its builder, and turn cuDNN's errors into `Unsupported`."""
    index = device.index or 0
    # In a forked child the device raises before the lock, which may have been copied while held, is reached.
    with torch.cuda.device(index), _building:
        if not _thread.has_context:
            _bind_context(index)
        try:
            if index not in executors:
                if torch.cuda.is_current_stream_capturing():
                    raise Unsupported("cuDNN can't start during CUDA graph capture: warm up first")
                builders[index], executors[index] = Handle(index), Handle(index)
            if status := builders[index].use_stream(compat.current_stream(index)):  # its last may be gone
                raise library.load().error(status)
            yield
        except library.CudnnError as error:
            raise Unsupported(f"cuDNN: {error}") from error
