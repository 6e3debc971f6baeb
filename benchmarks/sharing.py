"""Divide jobs among processes that share one GPU and one journal, and replace any process that dies."""

import contextlib
import fcntl
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from common import FreshProcess

from faltung.bench import race, schedule
from faltung.bench.contest import Job
from faltung.bench.results import Journal, phase_seconds
from faltung.launch import compiler
from faltung.selection import ranking
from faltung.selection.failures import DeviceFault
from faltung.selection.measure.trial import running_on
from faltung.selection.plan import search_for

MOST_RESTARTS = 6
SAVE_SECONDS = 15
# Stands in for an earlier run's failure until the job has been tried again.
_WAITING = {"failure": "the run ended first"}


class Share(NamedTuple):
    """One process's work."""

    jobs: list[Job]
    prepare: Callable[[Job], object]
    measure: Callable[..., Any]
    timed: bool  # then it has the GPU to itself for each job, and only prepares beside the others


def _list_candidates(job: Job) -> None:
    """Build the cuDNN plans that choosing will ask for. That takes only the host, and they are kept."""
    for problem, policy in race.demands_of(job):
        search = search_for(problem, policy, reuse=False)
        listing, record = search.listing, search.evidence.record
        with running_on(problem.device):
            if policy.deterministic or policy.search == "heuristic":
                candidates = [next(listing.eligible())]
            elif (timed := ranking.answering_list(record, listing)) is None:
                candidates = list(listing.short_list())
            else:
                candidates = [
                    ranking.ranked(ranking.contenders(record, listing, timed), problem)[0].candidate
                ]
            for candidate in candidates:
                search.evidence.trial.build(candidate)


def _work(share: Share, path: Path) -> None:
    following = dict(itertools.pairwise(share.jobs))
    compiler.IDLE_SECONDS = 600  # a compiler that has to start again keeps the GPU waiting

    @contextlib.contextmanager
    def turn(job: Job, watch: schedule.Stopwatch) -> Iterator[None]:
        timed_wait = watch("of which waiting for compilers")(compiler.binary)
        with path.open("a") as file, mock.patch.object(compiler, "binary", timed_wait):
            if share.timed:
                with watch("listing ahead"), contextlib.suppress(Exception):  # it recurs in that job's turn
                    _list_candidates(following[job])
                with watch("waiting for the GPU"):
                    fcntl.flock(file, fcntl.LOCK_EX)  # closing the file lets go, and so does dying
            yield

    if share.jobs and share.jobs[0].contest.device.is_gpu:
        # Libraries take seconds to load: let the processes do that side by side, not each in its turn.
        x = torch.ones(1, 8, 3, 3, device="cuda")
        torch.nn.functional.conv2d(x, x).sum().item()
    for _ in schedule.run(share.jobs, Journal(path), share.prepare, share.measure, turn):
        pass


class Team:
    """Its processes start importing at once."""

    def __init__(self, size: int, **environment: str) -> None:
        # Faltung divides the cores among this many pools of compilers. One share is left for the timing.
        self._start = functools.partial(FreshProcess, LOCAL_WORLD_SIZE=str(size + 1), **environment)
        self._processes = [self._start() for _ in range(size)]

    def run(self, shares: Sequence[Share], path: Path, save: Callable[[Journal], None]) -> None:
        """`save` is called every so often and at the end, so that a run that is killed keeps its work."""
        started, restarts = time.perf_counter(), 0
        keys = [job.key for share in shares for job in share.jobs]
        journal = Journal(path)
        for key in journal.records.keys() & keys:
            journal.add(key, _WAITING)
        running: dict[Future[None], tuple[FreshProcess, Share]] = {
            process.start(_work, share, path): (process, share)
            for process, share in zip(self._processes, shares, strict=True)
        }
        while running:
            ended, _ = wait(running, SAVE_SECONDS, FIRST_COMPLETED)
            journal = Journal(path)
            for future in ended:
                process, share = running.pop(future)
                process.close()
                if error := future.exception():
                    print(f"a process failed: {error!r}")
                    left = _left_after(error, share.jobs, journal)
                    if left and (restarts := restarts + 1) <= MOST_RESTARTS:
                        process, share = self._start(), share._replace(jobs=left)
                        running[process.start(_work, share, path)] = process, share
            save(journal)
            records = [journal.records[key] for key in keys if not _is_waiting(key, journal)]
            failed = sum("failure" in record for record in records)
            progress = f"{len(records)} of {len(keys)} done, {failed} failed"
            print(f"{time.perf_counter() - started:4.0f} s: {progress}; summed: {phase_seconds(records)}")


def _is_waiting(key: str, journal: Journal) -> bool:
    return journal.records.get(key, _WAITING) == _WAITING


def _left_after(error: BaseException, jobs: list[Job], journal: Journal) -> list[Job]:
    left = [job for job in jobs if _is_waiting(job.key, journal)]
    if left and not isinstance(error, DeviceFault):  # a fault's own job is already recorded
        journal.add(left.pop(0).key, {"failure": f"its process died: {error!r}"})
    return left
