"""State that a forked child must not inherit."""

import os
import threading
from collections.abc import Callable


def in_each_child(renew: Callable[[], None]) -> None:
    if hasattr(os, "register_at_fork"):  # Windows has no fork
        os.register_at_fork(after_in_child=renew)


class Lock:
    """Reentrant, and free in a forked child, where its holder no longer runs. It lives for good."""

    def __init__(self) -> None:
        self._renew()
        in_each_child(self._renew)

    def _renew(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()
