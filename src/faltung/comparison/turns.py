"""Which side runs each step, and what is measured of it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import torch
from torch import distributed

from faltung.bench.noise import FEWEST_SAMPLES, ratio_interval
from faltung.calls.replay import replayer
from faltung.comparison import clocks
from faltung.comparison.profiling import Profile, Profiler
from faltung.comparison.sides import FALTUNG, STOCK, Side, Sides
from faltung.errors import FaltungError
from faltung.launch import compiler
from faltung.problem import Problem
from faltung.selection import usage
from faltung.selection.family import families

TURN = 3  # steps
WARM_STEPS = 2
# Unless the user says how many, timing goes on until the ratio is known this closely.
FEWEST_STEPS, MOST_STEPS, CLOSE_ENOUGH = 6, 24, 1.06
_STEPS_IN_LOCKSTEP = 15
_MOST_WARM_STEPS = 50


class Slot(NamedTuple):
    side: Side
    purpose: Literal["warm", "time", "profile"]


@dataclass
class Readings:
    """Of one side."""

    milliseconds: list[float] = field(default_factory=list)  # of each timed step
    peak_bytes: int | None = None
    problems: Counter[Problem] = field(default_factory=Counter)  # the calls that reached Faltung in those
    flops: list[int] = field(default_factory=list)  # theirs, by step
    profile: Profile | None = None


def check_steps(steps: int | None) -> None:
    if steps is not None and (
        isinstance(steps, bool) or not isinstance(steps, int) or steps < FEWEST_SAMPLES
    ):
        raise ValueError(f"steps must be a whole number of at least {FEWEST_SAMPLES}, not {steps!r}")


def _main_device(problems: Counter[Problem]) -> torch.device:
    work: Counter[torch.device] = Counter()
    for problem, calls in problems.items():
        work[problem.device.to_torch()] += calls * problem.flops
    if work:
        return max(work, key=work.__getitem__)
    on_gpu = torch.cuda.is_initialized()
    return torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")


class Turns:
    """Call `begin` and `end` round each step until it `is_done`, and then `close`.

    A step has run under Faltung already, with the `first` problems.
    """

    def __init__(self, sides: Sides, first: Counter[Problem], steps: int | None) -> None:
        self.sides, self.device = sides, _main_device(first)
        self.readings = {STOCK: Readings(), FALTUNG: Readings()}
        self.steps_run = self.steps_with_tuning = 0
        self.timed_planning_seconds = 0.0  # new sizes in Faltung's timed steps, whose times include them
        self.why_no_profile: str | None = None
        # Ranks wait for each other, so nothing that one of them measures may decide whose turn it is.
        self._in_lockstep = distributed.is_available() and distributed.is_initialized()
        self._steps = steps or (_STEPS_IN_LOCKSTEP if self._in_lockstep else None)
        self._clock, self._profiler = clocks.clock_for(self.device), Profiler(self.device.type == "cuda")
        self._marks: list[tuple[Any, Any]] = []
        self._has_tuned = self._is_in_turn = False
        self._slots = self._schedule()
        self._slot: Slot | None = next(self._slots)

    @property
    def is_done(self) -> bool:
        return self._slot is None

    def begin(self) -> None:
        assert self._slot
        side, purpose = self._slot
        self.sides.take(side)
        if not self._is_in_turn:
            self._clock.synchronize()  # or the host would start with the other side's lead
            if purpose == "time":
                self._clock.reset_peak()
            self._is_in_turn = True
        if purpose == "profile":
            self._profile(side, "begins")
        self._effort, self._counts = replace(usage.effort), usage.counts()
        self._start = self._clock.mark()

    def end(self) -> None:
        assert self._slot
        stop, (side, purpose) = self._clock.mark(), self._slot
        before, now = self._effort, usage.effort
        self._has_tuned = (before.timed, before.checked) != (now.timed, now.checked)
        self.steps_run += 1
        if purpose == "profile":
            self._clock.synchronize()
            self._profile(side, "ends")
        elif purpose == "time" and self._has_tuned and side == FALTUNG:
            self.steps_with_tuning += 1
        elif purpose == "time":
            self._marks.append((self._start, stop))
            self.timed_planning_seconds += now.planning_seconds - before.planning_seconds
            problems, readings = usage.calls_since(self._counts), self.readings[side]
            readings.problems.update(problems)
            readings.flops.append(sum(calls * problem.flops for problem, calls in problems.items()))
        self._slot = next(self._slots, None)

    def pause(self) -> None:
        """What runs from here to the next step is Faltung's, and isn't measured."""
        self._read_turn()
        self.sides.take(FALTUNG)

    def close(self) -> None:
        """Also after an error, or before all steps have run. It leaves Faltung enabled."""
        self.sides.take(FALTUNG)
        self._read_turn()
        self._stop_profiler()
        self._slot = None

    def abandon(self) -> None:
        """`close`, without waiting for the device."""
        self._marks = []
        self.close()

    def _read_turn(self) -> None:
        if self._marks and self._slot:
            readings = self.readings[self._slot.side]
            self._clock.synchronize()
            readings.milliseconds += [self._clock.milliseconds(*pair) for pair in self._marks]
            if (peak := self._clock.peak_bytes()) is not None:
                readings.peak_bytes = max(peak, readings.peak_bytes or 0)
        self._marks, self._is_in_turn = [], False

    def _profile(self, side: Side, edge: str) -> None:
        try:
            if not (self._profiler.is_running or self.why_no_profile):
                self._profiler.start()
            self._profiler.mark(side, edge)
        except (RuntimeError, FaltungError) as error:
            self.why_no_profile = str(error)

    def _stop_profiler(self) -> None:
        try:
            for side, profile in self._profiler.stop(list(self.readings)).items():
                self.readings[side].profile = profile
        except RuntimeError as error:  # as when the script has stopped it
            self.why_no_profile = str(error)

    def _turn(self, slot: Slot, steps: int) -> Iterator[Slot]:
        yield from [slot] * steps
        self._read_turn()

    def _warm_faltung(self) -> Iterator[Slot]:
        for step in range(1, _MOST_WARM_STEPS + 1):
            compiler.wait_for_all()
            yield from self._turn(Slot(FALTUNG, "warm"), 1)
            is_searching = any(family.is_tuning for family in families.values())
            is_busy = is_searching or (self._has_tuned and step < TURN)
            if step == WARM_STEPS if self._in_lockstep else not is_busy:
                break
        compiler.wait_for_all()

    def _is_known(self) -> bool:
        stock, ours = (self.readings[side].milliseconds for side in (STOCK, FALTUNG))
        if min(len(stock), len(ours)) < FEWEST_STEPS:
            return False
        low, high = ratio_interval(stock, ours, TURN)
        return high / low <= CLOSE_ENOUGH

    def _schedule(self) -> Iterator[Slot]:
        if self.device.type == "cuda":
            replayer.load(wait=True)
        # Stock first: cuDNN's search empties the allocator's cache, which the next step has to fill again.
        yield from self._turn(Slot(STOCK, "warm"), WARM_STEPS)
        yield from self._warm_faltung()
        most = self._steps or MOST_STEPS
        for round_, done in enumerate(range(0, most, TURN)):
            # In the Thue-Morse order, neither a drift nor a short cycle in the steps favours a side.
            for side in (STOCK, FALTUNG) if round_.bit_count() % 2 else (FALTUNG, STOCK):
                yield from self._turn(Slot(side, "time"), min(TURN, most - done))
            if not self._steps and self._is_known():
                break
        # Last, since launches may cost more once the profiler has run.
        for side in (STOCK, FALTUNG):
            yield from self._turn(Slot(side, "profile"), 1)
        self._stop_profiler()
