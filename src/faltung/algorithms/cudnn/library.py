"""cuDNN's front end, and a handle for each thread and device."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from faltung.algorithms.base import Unsupported
from faltung.problem import Device

_thread = threading.local()
# Destroying a handle waits for the device, so those of threads that have ended are used again.
_spare_handles: defaultdict[int, list[int]] = defaultdict(list)


@functools.cache
def _why_unavailable() -> str | None:
    try:
        import cudnn
    except (ImportError, OSError) as error:
        return f"nvidia-cudnn-frontend can't be imported: {error}"
    if torch.version.hip or not torch.backends.cudnn.is_available():
        return "this PyTorch has no cuDNN"
    try:
        theirs, ours = torch.backends.cudnn.version(), cudnn.backend_version()
    except RuntimeError as error:
        return f"cuDNN can't be loaded: {error}"
    return None if ours == theirs else f"the front end loaded cuDNN {ours}, but PyTorch uses {theirs}"


def require(device: Device) -> None:
    if reason := (_why_unavailable() if device.is_gpu else "needs a GPU"):
        raise Unsupported(reason)


@contextlib.contextmanager
def refusals() -> Iterator[None]:
    """Turn the front end's errors, which can run to pages, into a short reason."""
    import cudnn

    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (cudnn.cudnnGraphNotSupportedError, RuntimeError, ValueError) as error:
        raise Unsupported(f"cuDNN: {' '.join(str(error).split())[:240]}") from error


class Lease:
    """One thread's handle for one device."""

    def __init__(self, index: int) -> None:
        import cudnn

        torch.cuda.set_device(index)  # a new thread has no current context before this
        try:
            self.handle: int = _spare_handles[index].pop()
        except IndexError:
            if torch.cuda.is_current_stream_capturing():
                raise Unsupported("cuDNN can't start during CUDA graph capture: warm up first") from None
            self.handle = cudnn.create_handle()
        weakref.finalize(self, _spare_handles[index].append, self.handle)
        self.stream: int | None = None

    def use_stream(self, stream: int) -> None:
        """It takes nearly as long as a launch, so callers first look whether the stream has changed."""
        import cudnn

        cudnn.set_stream(self.handle, stream)
        self.stream = stream


def lease(device: Device) -> Lease:
    index, leases = device.index or 0, _thread.__dict__.setdefault("leases", {})
    if index not in leases:
        with torch.cuda.device(index):
            leases[index] = Lease(index)
    return leases[index]


@contextlib.contextmanager
def on_device(device: Device) -> Iterator[dict[str, Any]]:
    """Make a device current, and give the keywords that tie a graph to it and to this thread."""
    index, leased = device.index or 0, lease(device)
    with torch.cuda.device(index):
        leased.use_stream(torch._C._cuda_getCurrentRawStream(index))  # its last one may be gone
        yield {"handle": leased.handle}
