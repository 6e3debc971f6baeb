"""Work through jobs so that kernels compile ahead of their turn, and one failure costs one job."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from faltung.bench.contest import Job
from faltung.bench.results import Journal
from faltung.selection.failures import DeviceFault, is_out_of_memory

# Preparation draws ahead by this many jobs for each one that is measured, so the compilers are never idle
# and the first results come at once.
PREPARED_PER_JOB = 6


class Stopwatch:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    @contextlib.contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[phase] = round(self.seconds.get(phase, 0.0) + time.perf_counter() - start, 3)


def explain_failure(error: Exception) -> str:
    if is_out_of_memory(error):
        return "it is too big for the device's memory"
    return " ".join(f"{type(error).__name__}: {error}".split())[:600]


def _settle(job: Job) -> None:
    if job.contest.device.is_gpu:
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:
            raise DeviceFault(f"the GPU failed on {job.layer_pass} of {job.layer.describe()}") from error


def run(
    jobs: Sequence[Job],
    journal: Journal,
    prepare: Callable[[Job], object],
    measure: Callable[[Job, Stopwatch], Mapping[str, Any]],
    turn: Callable[[Job, Stopwatch], AbstractContextManager[object]] = lambda *_: contextlib.nullcontext(),
) -> Iterator[Job]:
    """Yield each job once its record is in the journal.

    `prepare` runs nothing on the device. Processes that share one pass a `turn` that excludes the others.
    """
    ahead = iter(jobs)
    for job in jobs:
        watch = Stopwatch()
        with watch("preparing"):
            for coming in itertools.islice(ahead, PREPARED_PER_JOB):
                with contextlib.suppress(Exception):  # it fails again, and is recorded, in its own turn
                    prepare(coming)
        with turn(job, watch):
            try:
                record = measure(job, watch)
            except Exception as error:
                record = {"failure": explain_failure(error)}
            journal.add(job.key, {**record, "seconds": watch.seconds})
            _settle(job)
        yield job
