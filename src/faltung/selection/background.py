"""`search="background"`: a search in two steps, each taken by some later call, with compiling in between."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

from faltung.algorithms.base import Candidate
from faltung.algorithms.cudnn.library import may_compile
from faltung.launch.kernel import Compilations
from faltung.selection.choice import Choice
from faltung.selection.search import Search

# The algorithms that may need no compiler, the quickest to start first.
_INTERIM = ("torch", "cudnn", "gemm", "fft", "winograd")
_LOOKS = 4  # at the candidates of each
PATIENCE = 4  # calls, after which a layer that is waiting for its turn asks again
_LONGEST_STALL = 0.5  # seconds of searching that can be saved up


class _Allowance:
    """Searching takes at most half of the time, so that the caller's work goes on."""

    def __init__(self) -> None:
        self._seconds, self._since = 0.0, time.perf_counter()

    def _earn(self) -> None:
        now = time.perf_counter()
        self._seconds, self._since = min(self._seconds + now - self._since, _LONGEST_STALL), now

    def is_left(self) -> bool:
        self._earn()
        return self._seconds > 0

    @contextlib.contextmanager
    def spent(self) -> Iterator[None]:
        self._earn()
        try:
            yield
        finally:
            now = time.perf_counter()
            self._seconds, self._since = self._seconds - (now - self._since), now


_allowance = _Allowance()


@contextlib.contextmanager
def _without_cudnns_compiler() -> Iterator[None]:
    token = may_compile.set(False)
    try:
        yield
    finally:
        may_compile.reset(token)


class BackgroundSearch:
    def __init__(self, search: Search) -> None:
        self.search = search
        self.compilations: Compilations | None = None  # None until they are started
        self.calls = 0  # at other sizes than its own

    def interim(self) -> Candidate | None:
        """An eligible candidate that waits for no compiler."""
        listing = self.search.listing
        with _allowance.spent(), _without_cudnns_compiler():
            for name in filter(listing.preferences.__contains__, _INTERIM):
                for candidate in listing.first(name, _LOOKS):
                    if self.search.is_ready(candidate) and self.search.is_right(candidate):
                        return candidate
        return None

    def advance(self, at_once: bool = False) -> Choice | None:
        """Take the next step, if it is due. The last one gives the choice."""
        if self.awaited or not (_allowance.is_left() or at_once):
            return None
        with _allowance.spent(), _without_cudnns_compiler():
            if self.compilations is None:
                self.compilations = self.search.prefetch(thorough=True)
            return None if self.awaited else self.search.choose()

    @property
    def awaited(self) -> Compilations:
        return tuple(each for each in self.compilations or () if not each.done())
