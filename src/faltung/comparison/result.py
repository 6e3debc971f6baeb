"""What a comparison found, as plain values."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

Verdict = Literal["faster", "slower", "within the noise", "not comparable", "too few steps"]


@dataclass(frozen=True)
class Steps:
    """One side's timed steps. Times are None where it has had none."""

    samples_ms: list[float]
    median_ms: float | None
    quartiles_ms: tuple[float, float] | None
    peak_bytes: int | None  # None on a CPU
    device_ms: float | None  # of the profiled step; on a CPU, its time inside operators
    host_is_limit: bool | None  # None on a CPU, or without a profile


@dataclass(frozen=True)
class Share:
    """A part of the profiled steps' device time. None where a side has no such part."""

    name: str
    stock_ms: float | None
    faltung_ms: float | None


@dataclass(frozen=True)
class Comparison:
    """Print it, or take `to_json()` or `to_html()`."""

    verdict: Verdict
    ratio: float | None  # stock's median over Faltung's
    interval: tuple[float, float] | None  # the ratios that the scatter allows
    stock: Steps
    faltung: Steps
    tuning_seconds: float  # with checks, and waits for the compiler
    steps_to_win_back: int | None  # None unless Faltung is faster
    kinds: list[Share]
    layers: list[Share]  # the costliest
    unfair: list[str]  # why the sides can't be compared
    notices: list[str]
    suggestions: list[str]
    setup: dict[str, Any]  # the device, the versions, the policy, and what a step is

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def to_html(self) -> str:
        """One self-contained page."""
        from faltung.comparison.presenting import as_html

        return as_html(self)

    def __str__(self) -> str:
        from faltung.comparison.presenting import as_text

        return as_text(self)
