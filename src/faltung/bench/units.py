"""Numbers as people read them, the same in the terminal and on the page."""

from collections.abc import Sequence


def duration(us: float) -> str:
    if us >= 1e6:
        return f"{us / 1e6:.2f} s"
    return f"{us / 1e3:.2f} ms" if us >= 1e3 else f"{us:.1f} µs"


def size(count: float | None) -> str:
    if count is None:
        return "no bound"
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.3g} GiB"


def times(ratio: float) -> str:
    return f"{ratio:.2f}×"


def span(interval: Sequence[float]) -> str:
    return " to ".join(map(times, interval))
