"""Record a layer's second call on a GPU, so that native code serves the later ones without Python."""

import atexit
import ctypes
import os
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from faltung import recording
from faltung.algorithms.base import quick_extras
from faltung.calls import convolution, extension, programs, state
from faltung.problem import TensorSpec
from faltung.selection import Plan
from faltung.selection.failures import log

_SETTLING_SECONDS = 0.02


class Replayer:
    """The native kernels of one type of device, from their build to their place in the dispatcher."""

    def __init__(self, device_type: str) -> None:
        self.device_type = device_type
        self.why_unavailable: str | None = None
        self._lock = threading.RLock()
        self._build: extension.Build | None = None
        self._module: Any = None
        self._library: Any = None

    def load(self, wait: bool) -> Any:
        """The native module. None if it can't be had, or without `wait` while it is being built."""
        with self._lock:
            if self._module is None and self.why_unavailable is None:
                if os.environ.get("FALTUNG_REPLAY") == "0":
                    self.why_unavailable = "FALTUNG_REPLAY is 0"
                    return None
                try:
                    self._build = self._build or extension.Build()
                    if wait or not self._build.is_running:
                        module = self._build.load()
                        programs.connect_driver(module)
                        self._module = module
                except Exception as error:
                    self.why_unavailable = f"{type(error).__name__}: {' '.join(str(error).split())}"
                    log.warning("repeated calls stay in Python, at more host time: %s", self.why_unavailable)
            return self._module

    def attach(self, wait: bool = False) -> Any:
        """As `load`, with the module's kernels in front of the overrides, which must be registered."""
        with self._lock:
            if self.load(wait) and self._library is None:
                # The dispatcher must not change under a call. Threads that repeat calls gather at the lock.
                time.sleep(_SETTLING_SECONDS)
                addresses = map(ctypes.addressof, (recording.epoch, state.active_number))
                self._library = self._module.cover(self.device_type.upper(), *addresses)
                atexit.register(self.detach)  # before PyTorch drops the kernels that these hand on to
            return self._module

    def detach(self) -> None:
        """Only while no thread runs a convolution."""
        if self._library is not None:
            self._library.reset()
            self._library = None


replayer = Replayer("cuda")
# The overrides' keys of the calls that are planned and not yet recorded.
awaited: set[Hashable] = set()


def expect(key: Hashable, device: torch.device) -> None:
    if device.type == replayer.device_type:
        if len(awaited) >= 2 * convolution.MOST_CALLS:
            awaited.clear()
        awaited.add(key)
        replayer.load(wait=False)


def record_forward(key: Any, plan: Plan, inputs: Sequence[Any], arguments: Sequence[Any]) -> None:
    def forward(x: Tensor, w: Tensor, bias: Tensor) -> list[Tensor]:
        if inputs[2] is not None and not inputs[2].is_contiguous():
            raise recording.NotReplayable("the bias needs a dense copy")
        return [plan(x, w, quick_extras(None if inputs[2] is None else bias, None, None))]

    record(key, forward, inputs, arguments)


def record(
    key: Any, call: Callable[..., Sequence[Any]], inputs: Sequence[Any], arguments: Sequence[Any]
) -> None:
    module = replayer.attach()
    if module or replayer.why_unavailable:
        awaited.discard(key)
    if not module:
        return
    specs = [TensorSpec.of(inputs[0] if tensor is None else tensor) for tensor in inputs]
    try:
        with torch.cuda.device(inputs[0].get_device()), recording.taping() as tape:
            results = call(*map(tape.placeholder, specs))
        program = programs.program_of(module, tape, results)
    except Exception as error:
        log.debug("a call on %s stays in Python: %s", specs[0].shape, str(error))
        return
    # The plans were chosen under the key's settings. Another thread may have changed the present ones.
    epoch, enabled, flags, cudnn_enabled = key[:4]
    settings = (epoch, enabled.number, *flags, bool(cudnn_enabled))
    module.add(programs.key_of(module, settings, inputs, arguments), program)
