import pytest

import faltung
from faltung import selection
from faltung.comparison import clocks


class FakeClock(clocks.HostClock):
    """Time passes only where a step says so."""

    now = 0.0

    def mark(self):
        return self.now

    def spend(self, stock_ms, faltung_ms):
        self.now += (stock_ms if faltung.enabled_policy() is None else faltung_ms) / 1e3


@pytest.fixture
def clock(monkeypatch):
    made = FakeClock()
    monkeypatch.setattr(clocks, "clock_for", lambda device: made)
    return made


@pytest.fixture(autouse=True)
def fresh_start():
    selection.reset()
    yield
    faltung.disable()
