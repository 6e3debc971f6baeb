"""From the turns' readings to a `Comparison`."""

import math
import statistics
from collections.abc import Mapping
from dataclasses import replace

from faltung.bench.contest import machine
from faltung.bench.noise import FEWEST_SAMPLES, is_within_noise, ratio_interval
from faltung.comparison import advice, fairness
from faltung.comparison.result import Comparison, Share, Steps, Verdict
from faltung.comparison.sides import FALTUNG, STOCK
from faltung.comparison.turns import TURN, Readings, Turns
from faltung.policy import changed_fields

MOST_LAYERS = 8
BUSY = 0.85  # a GPU that works for less of a step than this waits for the host


def _steps(readings: Readings, on_gpu: bool) -> Steps:
    samples = [round(ms, 4) for ms in readings.milliseconds]
    median = round(statistics.median(samples), 4) if samples else None
    quartiles = statistics.quantiles(samples, method="inclusive") if len(samples) > 1 else None
    device = round(readings.profile.total, 4) if readings.profile and readings.profile.total else None
    return Steps(
        samples_ms=samples,
        median_ms=median,
        quartiles_ms=(round(quartiles[0], 4), round(quartiles[2], 4)) if quartiles else None,
        peak_bytes=readings.peak_bytes,
        device_ms=device,
        host_is_limit=device < BUSY * median if on_gpu and device and median else None,
    )


def _shares(stock: Mapping[str, float], ours: Mapping[str, float]) -> list[Share]:
    """The costliest first."""
    names = sorted({**stock, **ours}, key=lambda name: -max(stock.get(name, 0), ours.get(name, 0)))
    return [
        Share(name, *(round(side[name], 4) if name in side else None for side in (stock, ours)))
        for name in names
    ]


def _verdict(interval: tuple[float, float] | None, is_fair: bool) -> Verdict:
    if not is_fair:
        return "not comparable"
    if interval is None:
        return "too few steps"
    return "within the noise" if is_within_noise(interval) else "faster" if interval[0] > 1 else "slower"


def judge(turns: Turns, step: str, planning_seconds: float, notices: list[str]) -> Comparison:
    """`step` says what a step is, and `planning_seconds` is all that Faltung has spent on new calls."""
    on_gpu, policy = turns.device.type == "cuda", turns.sides.policy
    stock, ours = (_steps(turns.readings[side], on_gpu) for side in (STOCK, FALTUNG))
    ratio = interval = None
    if stock.median_ms and ours.median_ms:
        ratio = stock.median_ms / ours.median_ms
        if min(len(stock.samples_ms), len(ours.samples_ms)) >= FEWEST_SAMPLES:
            low, high = ratio_interval(stock.samples_ms, ours.samples_ms, TURN)
            interval = round(min(low, ratio), 4), round(max(high, ratio), 4)
    unfair = fairness.objections(turns)
    verdict, tuning = (
        _verdict(interval, not unfair),
        max(0.0, planning_seconds - turns.timed_planning_seconds),
    )
    gain = (stock.median_ms or 0) - (ours.median_ms or 0)
    theirs, own = turns.readings[STOCK].profile, turns.readings[FALTUNG].profile
    fields = changed_fields(policy)
    found = Comparison(
        verdict=verdict,
        ratio=ratio and round(ratio, 4),
        interval=interval,
        stock=stock,
        faltung=ours,
        tuning_seconds=round(tuning, 3),
        steps_to_win_back=math.ceil(1e3 * tuning / gain) if verdict == "faster" else None,
        kinds=_shares(theirs.kinds, own.kinds) if theirs and own else [],
        layers=_shares(theirs.layers, own.layers)[:MOST_LAYERS] if theirs and own else [],
        unfair=unfair,
        notices=notices + fairness.notices(turns),
        suggestions=[],
        setup=machine(turns.device) | {"type": turns.device.type, "policy": fields, "step": step},
    )
    return replace(found, suggestions=advice.suggestions(found, turns.readings[FALTUNG], policy))
