"""One step of each side under PyTorch's profiler: device time by kind of operator and by layer."""

import re
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity

from faltung import compat
from faltung.comparison.sides import Side
from faltung.workloads.layer import sizes_text

# The first that matches the name of an event, or of any event round it. So a convolution's own copies count
# as convolution.
KINDS = {
    "generated": "triton_(poi|red|per)_",  # Inductor names these after all that they hold
    "convolutions": "convolution|faltung::packed_conv",
    "norms": "(group|instance|batch)_?norm",
    "products": "attention|aten::(add|b|badd|baddb)?mm",
    "copies": "aten::(copy_|cat)",
}
# Where each operator has the layer's input, which the weight follows.
_INPUT_POSITIONS = {
    **dict.fromkeys(("aten::convolution", "aten::_convolution", "faltung::packed_conv"), 0),
    **dict.fromkeys(("aten::convolution_backward", "faltung::packed_conv_backward"), 1),
}
_DYNAMO_REGION, _INDUCTOR_CALL = "Torch-Compiled Region", "## Call CompiledFxGraph"
# CUPTI can drop the kernels that run just after it has started.
_SETTLING_SECONDS = 0.2


@dataclass
class Profile:
    """Times are in milliseconds."""

    kinds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    layers: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    calls: int = 0  # of convolutions and their gradients
    compiled_calls: int = 0  # those of them that Inductor's graphs made
    graphs: set[str] = field(default_factory=set)  # Dynamo's names for those graphs

    @property
    def total(self) -> float:
        return sum(self.kinds.values())


def _lineage(event: Any) -> Iterator[Any]:
    while event is not None:
        yield event
        event = event.cpu_parent


def _operands(call: Any) -> tuple[str, str]:
    """The shapes of the layer's input and weight. One is empty where a fused gradient doesn't get it."""
    shapes: list[list[int]] = [*call.input_shapes[_INPUT_POSITIONS[call.name] :], [], []]
    return sizes_text(shapes[0]), sizes_text(shapes[1])


def _layer_name(call: Any, whole: set[tuple[str, str]]) -> str:
    x, w = _operands(call)
    if not (x and w) and len(fitting := [pair for pair in whole if x == pair[0] or w == pair[1]]) == 1:
        x, w = fitting[0]
    return f"input {x or '?'}, weight {w or '?'}"


def profile_of(events: Sequence[Any], on_gpu: bool) -> Profile:
    """From the host's events of one step, in the order of their starts."""
    profile, counted = Profile(), set()
    whole = set(filter(all, (_operands(event) for event in events if event.name in _INPUT_POSITIONS)))
    for event in events:
        lineage = list(_lineage(event))
        names = [each.name for each in lineage]
        call = next((each for each in reversed(lineage) if each.name in _INPUT_POSITIONS), None)
        if call is event:
            profile.calls += 1
            if any(name.startswith(_INDUCTOR_CALL) for name in names):
                profile.compiled_calls += 1
                profile.graphs.update([name for name in names if name.startswith(_DYNAMO_REGION)][:1])
        us = sum(kernel.duration for kernel in event.kernels) if on_gpu else event.self_cpu_time_total
        # A stall inside an operator, such as a full launch queue, may bear its id and so its kernels too.
        if us <= 0 or (on_gpu and event.id in counted):
            continue
        counted.add(event.id)
        text = " ".join(names).lower()
        profile.kinds[next((kind for kind in KINDS if re.search(KINDS[kind], text)), "other")] += us / 1e3
        if call is not None:
            profile.layers[_layer_name(call, whole)] += us / 1e3
    return profile


class Profiler:
    """One profile holds both steps: they meet inside an optimiser's range, which can't span two."""

    def __init__(self, on_gpu: bool) -> None:
        self._on_gpu = on_gpu
        self._running: torch.profiler.profile | None = None

    def start(self) -> None:
        if compat.profiler_is_on():
            raise RuntimeError("another profiler is running")
        activities = [ProfilerActivity.CPU] + [ProfilerActivity.CUDA] * self._on_gpu
        running = torch.profiler.profile(activities=activities, record_shapes=True, acc_events=True)
        running.start()
        self._running = running
        time.sleep(_SETTLING_SECONDS * self._on_gpu)

    @property
    def is_running(self) -> bool:
        return self._running is not None

    def mark(self, side: Side, edge: str) -> None:
        with torch.profiler.record_function(f"faltung: {side} {edge}"):
            pass

    def stop(self, sides: Sequence[Side]) -> dict[Side, Profile]:
        """For the sides that have a "begins" and an "ends" mark."""
        running, self._running = self._running, None
        if running is None:
            return {}
        running.stop()
        events = [event for event in running.events() or () if event.device_type == DeviceType.CPU]
        marks = {event.name: event.time_range for event in events if event.name.startswith("faltung: ")}
        profiles = {}
        for side in sides:
            begins, ends = marks.get(f"faltung: {side} begins"), marks.get(f"faltung: {side} ends")
            if begins and ends:
                inside = [
                    e for e in events if begins.end <= e.time_range.start and e.time_range.end <= ends.start
                ]
                profiles[side] = profile_of(inside, self._on_gpu)
        return profiles
