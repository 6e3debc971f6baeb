"""Time and memory on the device that runs the steps."""

import contextlib
import time
from typing import Any

import torch


class HostClock:
    def mark(self) -> Any:
        return time.perf_counter()

    def synchronize(self) -> None:
        pass

    def milliseconds(self, start: Any, stop: Any) -> float:
        """Between two marks, once the clock has been synchronised."""
        return 1e3 * (stop - start)

    def reset_peak(self) -> None:
        pass

    def peak_bytes(self) -> int | None:
        """PyTorch counts no memory on a CPU."""
        return None


class GpuClock(HostClock):
    """Events count the time that the GPU waits for the host, and let the host run ahead as usual."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def mark(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def synchronize(self) -> None:
        torch.cuda.synchronize(self._device)

    def milliseconds(self, start: Any, stop: Any) -> float:
        return max(start.elapsed_time(stop), 1e-3)

    def reset_peak(self) -> None:
        with contextlib.suppress(RuntimeError):  # a pluggable allocator keeps no statistics
            torch.cuda.reset_peak_memory_stats(self._device)

    def peak_bytes(self) -> int | None:
        with contextlib.suppress(RuntimeError):
            return torch.cuda.max_memory_allocated(self._device)
        return None


def clock_for(device: torch.device) -> HostClock:
    return GpuClock(device) if device.type == "cuda" else HostClock()
