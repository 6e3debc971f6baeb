"""A pool of compiler processes that grows on demand and shrinks when idle."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import pickle
import queue
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import Future, wait
from typing import IO

from faltung import forks
from faltung.launch.worker import Binary, Request, serve

IDLE_SECONDS = 20
MOST_WORKERS = 16


class CompileError(RuntimeError):
    pass


def _start_worker(messages: IO[str]) -> subprocess.Popen[bytes]:
    environment = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    # Its own session keeps Ctrl-C away from it; it ends when its input closes.
    return subprocess.Popen(
        [sys.executable, "-P", "-c", f"from {serve.__module__} import serve; serve()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        # A failed compilation prints pages of intermediate code.
        stderr=None if logging.getLogger("faltung").isEnabledFor(logging.DEBUG) else messages,
        env=environment,
        start_new_session=True,
    )


def _last_words(messages: IO[str] | None) -> str:
    if messages is None:
        return ""
    messages.seek(0)
    return messages.read().strip().rpartition("\n")[2]


class _Pool:
    def __init__(self) -> None:
        ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        self._vacancies = max(1, min(MOST_WORKERS, (os.cpu_count() or 1) // ranks))
        self._idle = 0
        self._lock = threading.Lock()
        self._order = itertools.count()
        self._queue: queue.PriorityQueue[tuple[bool, int, Request]] = queue.PriorityQueue()
        self._binaries: dict[Request, Future[Binary]] = {}
        self._waiting: set[Request] = set()
        # By the request's identity, since each new size asks again, and a request is slow to hash.
        self.compiled: dict[int, tuple[Request, Future[Binary], Binary]] = {}
        self.ended: set[Future[Binary]] = set()  # of those, which spares asking each under its lock

    def submit(self, request: Request, urgent: bool) -> Future[Binary]:
        if (known := self._binaries.get(request)) and (known.done() or not urgent):
            return known
        with self._lock:
            is_new = request not in self._binaries
            if is_new:
                self._binaries[request] = Future()
                self._waiting.add(request)
            if is_new or (urgent and request in self._waiting):
                self._queue.put((not urgent, next(self._order), request))
                if len(self._waiting) > self._idle and self._vacancies:
                    self._vacancies -= 1
                    self._idle += 1
                    threading.Thread(target=self._feed_worker, name="faltung-compiler", daemon=True).start()
            return self._binaries[request]

    def submitted(self) -> list[Future[Binary]]:
        with self._lock:
            return list(self._binaries.values())

    def _take(self) -> Request | None:
        """The next request, or None once this thread has given up its place."""
        while True:
            try:
                request = self._queue.get(timeout=IDLE_SECONDS)[2]
            except queue.Empty:
                request = None
            with self._lock:
                if request in self._waiting:
                    self._waiting.remove(request)
                    self._idle -= 1
                    return request
                if request is None and not self._waiting:
                    self._idle -= 1
                    self._vacancies += 1
                    return None

    def _feed_worker(self) -> None:
        worker = None
        with contextlib.ExitStack() as workers:
            messages = None
            while request := self._take():
                try:
                    if worker is None:
                        messages = workers.enter_context(tempfile.TemporaryFile("a+", errors="replace"))
                        worker = workers.enter_context(_start_worker(messages))
                    assert worker.stdin and worker.stdout
                    pickle.dump(request, worker.stdin)
                    worker.stdin.flush()
                    answer = pickle.load(worker.stdout)
                except Exception as error:
                    cause = _last_words(messages) or repr(error)
                    answer, worker = f"the compiler's process failed: {cause}", None
                with self._lock:
                    self._idle += 1
                if isinstance(answer, Binary):
                    self._binaries[request].set_result(answer)
                else:
                    self._binaries[request].set_exception(CompileError(f"{request.kernel}: {answer}"))


def _reset() -> None:
    global _pool
    _pool = _Pool()


_pool = _Pool()
forks.in_each_child(_reset)


def start(request: Request) -> Future[Binary]:
    """Equal requests get the same future."""
    known = _pool.compiled.get(id(request))
    return known[1] if known else _pool.submit(request, urgent=False)


def binary(request: Request) -> Binary:
    """Wait for a kernel, which moves ahead of those that nobody waits for yet."""
    if (known := _pool.compiled.get(id(request))) is None:
        compilation = _pool.submit(request, urgent=True)
        if error := compilation.exception():
            raise CompileError(str(error))  # the stored one would keep its callers' tensors for good
        known = _pool.compiled[id(request)] = request, compilation, compilation.result()
        _pool.ended.add(compilation)
    return known[2]


def have_ended(compilations: Sequence[Future[Binary]]) -> bool:
    return _pool.ended.issuperset(compilations) or all(map(Future.done, compilations))


def wait_for_all() -> None:
    wait(_pool.submitted())
