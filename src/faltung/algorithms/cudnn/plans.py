"""A problem's execution plans: named by the heuristics, and built from an engine and its knobs."""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

import torch

from faltung.algorithms.base import Unsupported
from faltung.algorithms.cudnn import errata, handles, library
from faltung.algorithms.cudnn.backend import Descriptor
from faltung.algorithms.cudnn.constants import Attr, BehaviorNote, HeurMode, Kind, NumericalNote, Type
from faltung.algorithms.cudnn.graph import has_uneven_padding, operation_graph
from faltung.problem import Problem

HEURISTICS = (HeurMode.A, HeurMode.FALLBACK)
KEPT_PLANS = 256  # beside those that runners hold
_KEPT_GRAPHS = 32
_MOST_KNOBS = 24  # of one engine; cuDNN can't be asked for their count
_MOST_NOTES = 64
_NUMERICAL_NOTES, _BEHAVIOR_NOTES = frozenset(NumericalNote), frozenset(BehaviorNote)
_LOSSY_NOTES = frozenset({NumericalNote.DOWN_CONVERT_INPUTS, NumericalNote.REDUCED_PRECISION_REDUCTION})


class PlanName(NamedTuple):
    engine: int
    knobs: tuple[tuple[int, int], ...]  # each one's type, as cudnn_graph.h numbers them, and value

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


class ExecutionPlan(NamedTuple):
    descriptor: Descriptor
    handle: handles.Handle  # the one that executes it
    workspace: int
    notes: frozenset[NumericalNote]
    compiles: bool  # building it runs a compiler


def suggested_plans(problem: Problem, heuristic: HeurMode) -> dict[PlanName, bool]:
    """In the heuristic's order, each with whether building it runs a compiler. Nothing is built yet."""
    with handles.building(problem.device):
        suggestions = _suggestions(problem, heuristic)
    return {name: compiles for name, compiles in suggestions.items() if not errata.is_blocked(problem, *name)}


def execution_plan(problem: Problem, name: PlanName) -> ExecutionPlan:
    if errata.is_blocked(problem, *name):
        raise Unsupported(f"{name} is blocked here, for a known fault")
    with handles.building(problem.device):
        plan = _build(problem, name)
    _check_compiler(name, plan.compiles)  # what is offered doesn't depend on what happens to be cached
    return plan


def _check_compiler(name: PlanName, compiles: bool) -> None:
    if compiles and not library.may_compile.get():
        raise Unsupported(f"{name} would wait for cuDNN's compiler")


@functools.lru_cache(_KEPT_GRAPHS)
def _graph(problem: Problem) -> Descriptor:
    return operation_graph(problem, handles.builders[problem.device.index or 0].address)


@functools.lru_cache(KEPT_PLANS)
def _suggestions(problem: Problem, heuristic: HeurMode) -> dict[PlanName, bool]:
    query = Descriptor(
        Kind.ENGINEHEUR,
        (Attr.ENGINEHEUR_OPERATION_GRAPH, Type.BACKEND_DESCRIPTOR, _graph(problem)),
        (Attr.ENGINEHEUR_MODE, Type.HEUR_MODE, heuristic),
    )
    found = {}
    for config in query.descriptors(Attr.ENGINEHEUR_RESULTS, Kind.ENGINECFG):
        (engine,) = config.descriptors(Attr.ENGINECFG_ENGINE, Kind.ENGINE, 1)
        (index,) = engine.numbers(Attr.ENGINE_GLOBAL_INDEX, Type.INT64)
        choices = config.descriptors(Attr.ENGINECFG_KNOB_CHOICES, Kind.KNOB_CHOICE, _MOST_KNOBS)
        found[PlanName(index, tuple(sorted(map(_read_knob, choices))))] = _read_notes(engine)[1]
    if not found:
        raise Unsupported(f"cuDNN has no engine for it. {library.load().last_error()}".strip())
    return found


def _read_knob(choice: Descriptor) -> tuple[int, int]:
    (knob,) = choice.numbers(Attr.KNOB_CHOICE_KNOB_TYPE, Type.KNOB_TYPE)
    (value,) = choice.numbers(Attr.KNOB_CHOICE_KNOB_VALUE, Type.INT64)
    return knob, value


def _read_notes(engine: Descriptor) -> tuple[frozenset[NumericalNote], bool]:
    """The numerical notes, and whether the engine runs a compiler."""
    numerical = engine.numbers(Attr.ENGINE_NUMERICAL_NOTE, Type.NUMERICAL_NOTE, _MOST_NOTES)
    behavior = engine.numbers(Attr.ENGINE_BEHAVIOR_NOTE, Type.BEHAVIOR_NOTE, _MOST_NOTES)
    notes = frozenset(note for note in _NUMERICAL_NOTES if note in numerical)
    if not (_NUMERICAL_NOTES.issuperset(numerical) and _BEHAVIOR_NOTES.issuperset(behavior)):
        notes |= {NumericalNote.NONDETERMINISTIC}  # a later release's note could mean that
    return notes, BehaviorNote.RUNTIME_COMPILATION in behavior


def _check_notes(problem: Problem, name: PlanName, notes: frozenset[NumericalNote]) -> None:
    if notes & _LOSSY_NOTES:
        raise Unsupported(f"{name} lowers the precision of its inputs or sums")
    if NumericalNote.TENSOR_CORE in notes:
        if problem.dtype == torch.float32 and not problem.tf32:
            raise Unsupported(f"{name} multiplies as TF32")
    elif has_uneven_padding(problem):
        raise Unsupported(f"{name} is of the older engines, some of which mistake uneven padding")


@functools.lru_cache(KEPT_PLANS)
def _knob_choice(knob: int, value: int) -> Descriptor:
    return Descriptor(
        Kind.KNOB_CHOICE,
        (Attr.KNOB_CHOICE_KNOB_TYPE, Type.KNOB_TYPE, knob),
        (Attr.KNOB_CHOICE_KNOB_VALUE, Type.INT64, value),
    )


@functools.lru_cache(KEPT_PLANS)
def _build(problem: Problem, name: PlanName) -> ExecutionPlan:
    """A suggested plan is built from its name too, so that an id means the same however it was found."""
    engine = Descriptor(
        Kind.ENGINE,
        (Attr.ENGINE_OPERATION_GRAPH, Type.BACKEND_DESCRIPTOR, _graph(problem)),
        (Attr.ENGINE_GLOBAL_INDEX, Type.INT64, name.engine),
    )
    notes, compiles = _read_notes(engine)
    _check_notes(problem, name, notes)
    _check_compiler(name, compiles)
    config = Descriptor(
        Kind.ENGINECFG,
        (Attr.ENGINECFG_ENGINE, Type.BACKEND_DESCRIPTOR, engine),
        (Attr.ENGINECFG_KNOB_CHOICES, Type.BACKEND_DESCRIPTOR, [_knob_choice(*knob) for knob in name.knobs]),
    )
    plan = Descriptor(
        Kind.EXECUTION_PLAN, (Attr.EXECUTION_PLAN_ENGINE_CONFIG, Type.BACKEND_DESCRIPTOR, config)
    )
    (workspace,) = plan.numbers(Attr.EXECUTION_PLAN_WORKSPACE_SIZE, Type.INT64)
    return ExecutionPlan(plan, handles.executors[problem.device.index or 0], workspace, notes, compiles)
