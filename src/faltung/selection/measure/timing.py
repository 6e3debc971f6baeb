"""Time rivals in turns, so that a drifting clock rate or a busy neighbour touches all alike."""

from __future__ import annotations

import contextlib
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from faltung import compat
from faltung.problem import Device

Function = Callable[[], object]

# Times are in microseconds.
_BATCH_TIME = 700.0  # the work between two readings of the clock
_BATCH_HOST_TIME = 400.0  # the device idles for as long as a batch takes to queue
_MOST_CALLS = 32
_LONG_CALL = 2000.0  # one such call is a sample as good as a batch
_FIRST_HOST_GUESS = 60.0
_LEAD_MARGIN = 50.0
_LONGEST_LEAD = 20_000.0
_CYCLES_PER_MICROSECOND = 2500
_ATTEMPTS = 3
# For each round, the factor of the leader's time, and the time on top, within which a rival stays in.
_GPU_MARGINS = ((1.5, 5.0), (1.12, 1.5), (1.06, 1.5))
# A CPU's first sample may have lost whole time slices to other processes.
_CPU_MARGINS = ((4.0, 50_000.0), (4.0, 200.0), (2.0, 20.0), (1.5, 5.0), (1.5, 5.0))
# Some GPU kernels jump between times up to a fifth apart, so three samples can flatter one.
_SAFE_LEAD = 1.25
_FINAL_MARGIN = (1.03, 1.5)  # it covers the ties that the ranking breaks by workspace or host time
_FINAL_SAMPLES = 9
_FINAL_TIME = 4500.0  # a slower call gets fewer samples


class Timing(NamedTuple):
    device: float
    host: float


@dataclass(eq=False)
class _Rival:
    function: Function
    calls: int = 1
    samples: list[Timing] = field(default_factory=list)

    @property
    def least(self) -> float:
        return min(sample.device for sample in self.samples)

    @property
    def host(self) -> float:
        return min((sample.host for sample in self.samples), default=_FIRST_HOST_GUESS)

    @property
    def batch_times(self) -> list[float]:
        # The first sample is of one call, and so includes the events' own cost in full.
        samples = self.samples[1:] if self.calls > 1 and len(self.samples) > 1 else self.samples
        return sorted(sample.device for sample in samples)

    @property
    def dependable(self) -> float:
        """The mean of the slower half, without the slowest, which may have been interrupted."""
        times = self.batch_times[:-1] or self.batch_times
        return statistics.fmean(times[len(times) // 2 :])

    def run_batch(self) -> float:
        """The host's time a call."""
        function, began = self.function, time.perf_counter()
        for _ in range(self.calls):
            function()
        return max((time.perf_counter() - began) * 1e6 / self.calls, 1e-3)


def time_interleaved(
    functions: Sequence[Function], device: Device | torch.device | str, rounds: int = 5
) -> list[float]:
    """Microseconds a call for each function, after a call to warm it. On a GPU that is device time."""
    return [us for us, _ in sample_interleaved(functions, device, rounds)]


def sample_interleaved(
    functions: Sequence[Function], device: Device | torch.device | str, rounds: int = 5
) -> list[tuple[float, list[float]]]:
    """Each function's time as `time_interleaved` gives it, and the samples behind that."""
    device = device.to_torch() if isinstance(device, Device) else torch.device(device)
    with _current(device):
        for function in functions:
            function()
        rivals = _probe(functions, device)
        for _ in range(rounds):
            _sample(rivals, device)
    if device.type == "cuda":
        return [(statistics.median_low(rival.batch_times), rival.batch_times) for rival in rivals]
    return [(rival.least, rival.batch_times) for rival in rivals]  # a CPU's noise only ever adds


def race(functions: Sequence[Function], device: torch.device) -> list[Timing]:
    """Time warm functions just well enough to find the fastest: one that falls behind is dropped."""
    is_gpu = device.type == "cuda"
    with _current(device):
        running = rivals = _probe(functions, device)
        for round_, (factor, slack) in enumerate(_GPU_MARGINS if is_gpu else _CPU_MARGINS):
            best = min(rival.least for rival in running)
            running = [rival for rival in running if rival.least <= factor * best + slack]
            settled = len(running) == 1 and (round_ > 0 or best > _LONG_CALL)
            if settled or round_ * best > (_LONG_CALL if is_gpu else 100 * _LONG_CALL):
                break
            _sample(running, device)
        if not is_gpu:
            return [Timing(rival.least, rival.least) for rival in rivals]
        while finalists := _finalists(rivals):
            _sample(finalists, device)
    return [Timing(rival.dependable, rival.host) for rival in rivals]


def _finalists(rivals: Sequence[_Rival]) -> list[_Rival]:
    """Those that could be chosen and have too few samples. One that was dropped may come back."""
    best, *others = sorted(rival.dependable for rival in rivals)
    if others and others[0] > _SAFE_LEAD * best:
        return []
    factor, slack = _FINAL_MARGIN
    reach, wanted = max(factor * best, best + slack), min(_FINAL_SAMPLES, _FINAL_TIME // best)
    return [rival for rival in rivals if rival.dependable <= reach and len(rival.samples) < wanted]


def _current(device: torch.device) -> contextlib.AbstractContextManager[object]:
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def _probe(functions: Sequence[Function], device: torch.device) -> list[_Rival]:
    """Time one call of each, and size its batches from that."""
    rivals = [_Rival(function) for function in functions]
    _sample(rivals, device)
    for rival in rivals:
        calls = _BATCH_TIME / rival.least
        if device.type == "cuda":
            calls = min(calls, max(_BATCH_HOST_TIME / rival.host, 4))
        rival.calls = max(1, min(round(calls), _MOST_CALLS))
    return rivals


def _sample(rivals: Sequence[_Rival], device: torch.device) -> None:
    if device.type == "cuda":
        _sample_on_gpu(rivals)
        return
    for rival in rivals:
        elapsed = rival.run_batch()
        rival.samples.append(Timing(elapsed, elapsed))


def _sample_on_gpu(rivals: Sequence[_Rival]) -> None:
    """The device spins while the host queues a batch, so that it never waits between the two events."""
    stream, queued = torch.cuda.current_stream(), []
    for rival in rivals:
        lead = rival.host * rival.calls + _LEAD_MARGIN
        for _ in range(_ATTEMPTS):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            compat.spin_gpu(int(min(lead, _LONGEST_LEAD) * _CYCLES_PER_MICROSECOND))
            start.record(stream)
            host = rival.run_batch()
            end.record(stream)
            # If the device has already begun, it may have run dry. No lead covers a very long batch.
            if not start.query() or host * rival.calls > _LONGEST_LEAD:
                break
            lead = 1.5 * max(lead, host * rival.calls + _LEAD_MARGIN)
        queued.append((rival, start, end, host))
    stream.synchronize()
    for rival, start, end, host in queued:
        rival.samples.append(Timing(max(start.elapsed_time(end) * 1e3 / rival.calls, 1e-3), host))
