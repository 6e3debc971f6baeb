"""The one table of planned calls. When it is full, the entry that has gone unused the longest makes room."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

from faltung import forks, selection
from faltung.recording import Meter

# A recorded entry of own kernels weighs 1, and takes a few KiB. Runners and cuDNN plans are heavy.
CAPACITY, HEAVY = 2**16, 8
_MOST_REPRIEVES = 256  # so that making room never stalls a call


class Entry:
    """It has `run` until it has a `recording`. It is planned again once its meter reaches its limit."""

    __slots__ = ("counted", "failures", "meter", "recording", "run", "weight")

    def __init__(
        self,
        meter: Meter,
        run: Callable[[Any], Any] | None,
        failures: int,
        recording: object = None,
        weight: int = HEAVY,
    ) -> None:
        self.meter, self.run, self.recording, self.weight = meter, run, recording, weight
        self.failures = failures  # to record or replay it
        self.counted = meter.calls + 1  # calls when it last went to the back of the line


entries: OrderedDict[Hashable, Entry] = OrderedDict()
_weight = 0
_lock = forks.Lock()


def put(key: Hashable, entry: Entry) -> None:
    """Native code moves no entry, so an entry's meter tells whether it was used since it last moved."""
    global _weight
    with _lock:
        if former := entries.pop(key, None):
            _weight -= former.weight
        reprieves = 0
        while entries and _weight + entry.weight > CAPACITY:
            oldest_key, oldest = next(iter(entries.items()))
            if oldest.meter.calls > oldest.counted and reprieves < _MOST_REPRIEVES:
                oldest.counted, reprieves = oldest.meter.calls, reprieves + 1
                entries.move_to_end(oldest_key)
            else:
                _weight -= entries.pop(oldest_key).weight
        entries[key] = entry
        _weight += entry.weight


def drop(key: Hashable) -> None:
    global _weight
    with _lock:
        if entry := entries.pop(key, None):
            _weight -= entry.weight


def clear() -> None:
    global _weight
    with _lock:
        entries.clear()
        _weight = 0


selection.on_forgetting(clear)
