"""A problem's cuDNN plans by name: listed by the heuristics, or rebuilt from an engine and its knobs."""

from __future__ import annotations

import functools
import re
import threading
from typing import Any, NamedTuple

import torch

from faltung.algorithms.base import Unsupported
from faltung.algorithms.cudnn import library
from faltung.algorithms.cudnn.graph import has_uneven_padding, operation_graph
from faltung.problem import Problem

HEURISTICS = ("A", "FALLBACK")
KEPT_PROBLEMS = 256  # by each thread

# Plan names number their knobs as cudnn_graph.h does; `cudnn.knob_type` has other numbers, and lacks the
# deprecated knobs that many engines still use.
_SETTABLE_KNOBS = {
    1: "SWIZZLE",
    2: "TILE_SIZE",
    4: "EDGE",
    11: "MULTIPLY",
    12: "SPLIT_K_BUF",
    13: "TILEK",
    14: "STAGES",
    15: "REDUCTION_MODE",
    17: "SPLIT_K_SLC",
    18: "IDX_MODE",
    23: "SPECFILT",
    24: "KERNEL_CFG",
    25: "WORKSPACE",
    27: "TILE_CGA_M",
    28: "TILE_CGA_N",
    29: "BLOCK_SIZE",
    30: "OCCUPANCY",
    31: "ARRAY_SIZE_PER_THREAD",
    33: "SPLIT_COLS",
    34: "TILE_ROWS",
    35: "TILE_COLS",
    36: "LOAD_SIZE",
    37: "CTA_COUNT",
    38: "STREAM_K",
    39: "SPLIT_P_SLC",
    40: "TILE_M",
    41: "TILE_N",
    42: "WARP_SPEC_CFG",
}
_LOSSY_NOTES = frozenset({"DOWN_CONVERT_INPUTS", "REDUCED_PRECISION_REDUCTION"})
_WINOGRAD_NOTES = ("WINOGRAD", "WINOGRAD_TILE_4x4", "WINOGRAD_TILE_6x6", "WINOGRAD_TILE_13x13")
_NOTES = (*_LOSSY_NOTES, *_WINOGRAD_NOTES, "TENSOR_CORE", "NONDETERMINISTIC", "FFT", "STRICT_NAN_PROP")

_thread = threading.local()


class PlanName(NamedTuple):
    engine: int
    knobs: tuple[tuple[int, int], ...]

    @classmethod
    def parse(cls, text: str) -> PlanName:
        """Read cuDNN's "eng62_k2=4", or the "eng62_k2.4" of ids."""
        match = re.fullmatch(r"eng(\d{1,9})((?:_k\d{1,9}[=.]-?\d{1,18})*)", text)
        if not match:
            raise Unsupported(f"{text!r} doesn't name a cuDNN engine and its knobs, as eng62_k2.4_k13.0 does")
        knobs = re.findall(r"_k(\d+)[=.](-?\d+)", match[2])
        return cls(int(match[1]), tuple(sorted((int(knob), int(value)) for knob, value in knobs)))

    def __str__(self) -> str:
        return f"eng{self.engine}" + "".join(f"_k{knob}.{value}" for knob, value in self.knobs)


class Listed(NamedTuple):
    graph: Any
    position: int
    compiles: bool  # building it runs a compiler


class Plan(NamedTuple):
    graph: Any
    position: int
    workspace: int
    notes: frozenset[str]


class Plans:
    """For one thread only."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._listed: dict[str, dict[PlanName, Listed]] = {}
        self._notes: dict[int, frozenset[str]] = {}
        self._built: dict[PlanName, Plan] = {}

    def listed(self, heuristic: str) -> dict[PlanName, Listed]:
        """In the heuristic's order. Nothing is built yet."""
        import cudnn

        if heuristic not in self._listed:
            with library.refusals(), library.on_device(self._problem.device) as target:
                graph = operation_graph(self._problem, target)
                graph.create_execution_plans([getattr(cudnn.heur_mode, heuristic)])
                found: dict[PlanName, Listed] = {}
                for i in range(graph.get_execution_plan_count()):
                    behaviour = graph.get_behavior_notes_for_plan_at_index(i)
                    listed = Listed(graph, i, cudnn.behavior_note.RUNTIME_COMPILATION in behaviour)
                    found.setdefault(PlanName.parse(graph.get_plan_name_at_index(i)), listed)
            self._listed[heuristic] = found
        return self._listed[heuristic]

    def built(self, name: PlanName) -> Plan:
        if name not in self._built:
            with library.refusals(), library.on_device(self._problem.device) as target:
                notes = self._numerical_notes(name, target)
                if notes & _LOSSY_NOTES:
                    raise Unsupported(f"{name} lowers the precision of its inputs or sums")
                if "TENSOR_CORE" in notes and self._problem.dtype == torch.float32 and not self._problem.tf32:
                    raise Unsupported(f"{name} multiplies as TF32")
                if "TENSOR_CORE" not in notes and has_uneven_padding(self._problem):
                    raise Unsupported(f"{name} is of the older engines, some of which mistake uneven padding")
                graph, position = self._find(name, target)
                graph.build_plan_at_index(position)
                self._built[name] = Plan(
                    graph, position, graph.get_workspace_size_plan_at_index(position), notes
                )
        return self._built[name]

    def _find(self, name: PlanName, target: dict[str, Any]) -> tuple[Any, int]:
        is_listed = any(name in found for found in self._listed.values())
        if not is_listed and all(knob in _SETTABLE_KNOBS for knob, _ in name.knobs):
            return self._graph_of(name, target), 0
        for heuristic in sorted(
            HEURISTICS, key=lambda heuristic: name not in self._listed.get(heuristic, ())
        ):
            if listed := self.listed(heuristic).get(name):
                return listed.graph, listed.position
        raise Unsupported(f"cuDNN doesn't offer {name} for this problem")

    def _graph_of(self, name: PlanName, target: dict[str, Any]) -> Any:
        """A graph with one plan, which has those of the name's knobs that can be set."""
        import cudnn

        settable = ((_SETTABLE_KNOBS[knob], value) for knob, value in name.knobs if knob in _SETTABLE_KNOBS)
        graph = operation_graph(self._problem, target)
        graph.create_execution_plan(name.engine, {getattr(cudnn.knob_type, k): v for k, v in settable})
        return graph

    def _numerical_notes(self, name: PlanName, target: dict[str, Any]) -> frozenset[str]:
        if name.engine not in self._notes:
            notes = (note for note in _NOTES if _has_note(self._graph_of(name, target), note))
            self._notes[name.engine] = frozenset(notes)
        return self._notes[name.engine]


def _has_note(graph: Any, note: str) -> bool:
    """Python can't read an engine's numerical notes, only bar it by one. This spends the graph."""
    import cudnn

    graph.deselect_numeric_notes([getattr(cudnn.numerical_note, note)])
    graph.deselect_workspace_greater_than(-1)  # the next test of an unbarred plan, so that nothing is built
    try:
        graph.build_plan_at_index(0)
    except cudnn.cudnnGraphNotSupportedError as error:
        return "Deselecting execution plan" in str(error)
    return False


def plans_of(problem: Problem) -> Plans:
    if not hasattr(_thread, "plans_of"):
        _thread.plans_of = functools.lru_cache(KEPT_PROBLEMS)(Plans)
    return _thread.plans_of(problem)
