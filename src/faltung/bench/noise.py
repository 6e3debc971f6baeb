"""Whether two sets of times differ by more than their scatter. Imports no torch."""

import math
from collections.abc import Sequence

# With fewer samples on a side, even sets that don't overlap come about by chance too often.
FEWEST_SAMPLES = 4
_Z = 2.576  # 99% confidence, on two sides
_DRIFT = 0.01  # less than this may be the clock rate, however steady the samples are


def ratio_interval(theirs: Sequence[float], ours: Sequence[float], in_a_row: int = 1) -> tuple[float, float]:
    """The ratios of their time to ours that a Mann-Whitney test doesn't rule out.

    Ranks need no normal distribution, and a step that was interrupted moves them little. Samples that
    were taken `in_a_row` share the machine's load, so they count as one.
    """
    ratios = sorted(a / b for a in theirs for b in ours)
    deviation = math.sqrt(in_a_row * len(ratios) * (len(theirs) + len(ours) + 1) / 12)
    excluded = max(0, math.floor((len(ratios) - 1) / 2 - _Z * deviation))
    return ratios[excluded], ratios[-1 - excluded]


def is_within_noise(interval: Sequence[float]) -> bool:
    return interval[0] <= 1 + _DRIFT and interval[1] >= 1 - _DRIFT
