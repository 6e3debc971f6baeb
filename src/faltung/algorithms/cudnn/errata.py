"""Engines with known faults: those that PyTorch blocks, and those in the user's CUDNN_ERRATA_JSON_FILE."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from faltung import compat
from faltung.algorithms.base import Unsupported
from faltung.algorithms.cudnn import library
from faltung.algorithms.cudnn.graph import pointwise_nodes
from faltung.problem import Problem

VARIABLE = "CUDNN_ERRATA_JSON_FILE"
_CONVOLUTIONS = {"forward": "ConvFwd", "dgrad": "ConvBwdData", "wgrad": "ConvBwdFilter"}
_VERSIONS = 2**64  # they are unsigned, so an end of -1 means none


class Erratum(NamedTuple):
    operation: str  # the graph's nodes, as in "ConvFwd_ADD_RELU_FWD": each pattern numbers its own engines
    engine: int
    start: int = 0  # the first cuDNN version with the fault
    end: int = _VERSIONS  # the first without it
    knobs: tuple[str, ...] = ()  # each must occur in the plan's tag, as "k2=4" does in "ConvFwd_eng5_k2=4"
    rank: int | None = None
    major: int | None = None  # of the compute capability


_PYTORCHS = (
    # Wrong numbers
    Erratum("ConvFwd", 23, 90800, 91500, rank=3),
    Erratum("ConvBwdData", 23, rank=3),
    # Results that change from run to run
    Erratum("ConvFwd", 5, 92301, 92400),
    # An illegal memory access in cuBLASLt
    Erratum("ConvFwd", 58, 92300, major=12),
    Erratum("ConvBwdData", 63, 92300, major=12),
    Erratum("ConvBwdFilter", 63, 92300, major=12),
)


@functools.cache
def _errata(path: str | None) -> tuple[Erratum, ...]:
    """As in PyTorch, the file is read once, and a rule that names shapes holds for every shape."""
    if not path:
        return _PYTORCHS
    try:
        return _PYTORCHS + tuple(
            Erratum(
                str(rule["operation"]),
                int(rule["engine"]),
                int(rule.get("cudnn_version_start", 0)) % _VERSIONS,
                int(rule.get("cudnn_version_end", -1)) % _VERSIONS,
                tuple(map(str, [knobs] if isinstance(knobs := rule.get("knob", ()), str) else knobs)),
            )
            for rule in json.loads(Path(path).read_bytes())["rules"]
        )
    except OSError as error:
        compat.warn_once(f"{VARIABLE} can't be read ({error})", "it blocks no engine")
        return _PYTORCHS
    except (KeyError, OverflowError, TypeError, ValueError) as error:
        raise Unsupported(f"{path}, which {VARIABLE} names, is no errata file: {error!r}") from error


def is_blocked(problem: Problem, engine: int, knobs: Iterable[tuple[int, int]]) -> bool:
    errata = [erratum for erratum in _errata(os.environ.get(VARIABLE)) if erratum.engine == engine]
    if not errata:
        return False
    modes = [mode.name for node in pointwise_nodes(problem) for mode in node.modes]
    operation = "_".join([_CONVOLUTIONS[problem.kind], *modes])
    tag = f"{operation}_eng{engine}" + "".join(f"_k{knob}={value}" for knob, value in knobs)
    return any(
        erratum.operation == operation
        and erratum.start <= library.load().version < erratum.end
        and all(knob in tag for knob in erratum.knobs)
        and erratum.rank in (None, problem.rank)
        and erratum.major in (None, problem.device.capability[0])
        for erratum in errata
    )
