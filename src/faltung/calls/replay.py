"""The native module that replays GPU calls: its build, and its place in the dispatcher."""

import atexit
import ctypes
import os
import sys
from collections.abc import Callable
from typing import Any

import torch

from faltung import forks
from faltung.calls import extension, programs, state
from faltung.calls.call import Call, Operator
from faltung.launch import cuda
from faltung.recording import Meter, NotReplayable
from faltung.selection.failures import log


class Replayer:
    def __init__(self, dispatch_key: str) -> None:
        self.dispatch_key = dispatch_key
        self.why_unavailable: str | None = None
        # Given `Operator.native` and the arguments: the call's results, or None if Python must serve it.
        self.replay: Callable[[Any, tuple[Any, ...]], Any] = lambda operator, values: None
        self._lock = forks.Lock()
        self._build: extension.Build | None = None
        self._module: Any = None
        self._has_driver = False
        self._covers: dict[str, list[Any]] = {}

    def load(self, wait: bool) -> Any:
        """The native module. None if it can't be had, or without `wait` while it is being built."""
        with self._lock:
            if self._module is None and self.why_unavailable is None:
                if os.environ.get("FALTUNG_REPLAY") == "0":
                    self.why_unavailable = "FALTUNG_REPLAY is 0"
                    return None
                if torch.version.hip or sys.platform != "linux":
                    self.why_unavailable = "needs Linux and an NVIDIA GPU"
                    return None
                try:
                    self._build = self._build or extension.Build()
                    if wait or not self._build.is_running:
                        module = self._build.load()
                        module.use_policy(ctypes.addressof(state.active_number))
                        self._module, self.replay = module, module.replay
                except Exception as error:
                    self.why_unavailable = f"{type(error).__name__}: {' '.join(str(error).split())}"
                    log.warning("repeated calls stay in Python, at more host time: %s", self.why_unavailable)
            return self._module

    def cover(self, name: str, operator: Operator, above_autograd: bool = False) -> None:
        """Put native code in front of the Python kernel that has just been registered for an operator.

        The dispatcher must not change under a call, so this is the only moment for it. A module that is built
        later is reached through the Python kernel.
        """
        has_device = self.dispatch_key != "CUDA" or (torch.version.cuda and torch.cuda.device_count())
        if not (has_device and extension.is_built() and self.load(wait=False)):
            return
        native, key = operator.native, self.dispatch_key
        if above_autograd:
            native, key = (*native[:2], True), f"Autograd{key}"
        self._covers.setdefault(name, []).append(self._module.cover(native, name, key))
        atexit.register(self.uncover, name)  # before PyTorch drops the kernels that these hand on to

    def uncover(self, name: str) -> None:
        """Only while no thread runs the operator."""
        for library in self._covers.pop(name, ()):
            library.reset()

    def takes(self, call: Call) -> bool:
        """The first call that it could take starts the build."""
        if call.arguments[0].is_cuda != (self.dispatch_key == "CUDA"):
            return False
        return (self._module or self.load(wait=False)) is not None

    def record(self, call: Call, run: Callable[[Any], Any], meter: Meter) -> tuple[object, bool]:
        """What keeps the program in native code's index, and whether it holds a cuDNN plan."""
        try:
            if not self._has_driver:
                self._module.use_driver([ctypes.cast(f, ctypes.c_void_p).value for f in driver_functions()])
                self._has_driver = True
            program = programs.program_of(call, run, meter)
            # The plans follow the call's settings. Another thread may have changed the present ones.
            recording = self._module.record(call.operator.native, call.arguments, call.settings, program)
        except Exception as error:
            raise NotReplayable(f"{type(error).__name__}: {error}") from None
        return recording, program.holds_cudnn_plan


def driver_functions() -> list[Any]:
    """In the order of `Driver` in native/steps.h."""
    names = ("cuCtxGetCurrent", "cuCtxSetCurrent", "cuLaunchKernel", "cuTensorMapEncodeTiled")
    current_stream = ctypes.CDLL("libtorch_cuda.so").aoti_torch_get_current_cuda_stream
    return [current_stream, *(getattr(cuda.library(), name) for name in names)]


replayer = Replayer("CUDA")
