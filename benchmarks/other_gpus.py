"""Compile what the default search would time of Faltung's kernels for other GPUs, and check their limits.

    python benchmarks/other_gpus.py [--gpu sm_100] [--sample 200] [--seed 1]

It covers every pass of the built-in models' layers, in bfloat16 and float32 with TF32 and in both layouts,
and needs no GPU. A rerun finds what is done in Triton's cache. The search passes over a candidate that is
refused, so that is only reported. The exit code is 1 on any other error, or if a pass is left with no
candidate of Faltung's own.
"""

import argparse
import collections
import itertools
import random
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

import torch
from fingerprint import problems_of

from faltung import algorithms, workloads
from faltung.algorithms.base import Candidate, Unsupported
from faltung.launch.compiler import CompileError
from faltung.launch.kernel import Launch
from faltung.problem import Device, Problem
from faltung.selection import rules

GPUS = {
    "sm_80": Device("cuda", 0, "A100", (8, 0), 108, 166912),
    "sm_86": Device("cuda", 0, "RTX 3090", (8, 6), 82, 101376),
    "sm_89": Device("cuda", 0, "RTX 4090", (8, 9), 128, 101376),
    "sm_100": Device("cuda", 0, "B200", (10, 0), 148, 232448),
    "sm_120": Device("cuda", 0, "RTX 5090", (12, 0), 170, 101376),
}
OWN = ("depthwise", "implicit_gemm", "sliding", "halo")
AHEAD = 8  # passes whose kernels compile while an earlier one is checked


class Case(NamedTuple):
    name: str
    problem: Problem


class Built(NamedTuple):
    id: str
    launches: list[Launch]


def cases(gpus: list[str], seed: int) -> Iterator[Case]:
    """In a seeded order in which the GPUs take turns, so that any first part is a fair sample."""
    passes = [
        Case(f"{layer.model}:{layer.name} {problem.layer_pass} {dtype} channels-{layout}", problem)
        for layer in workloads.load("models")
        for dtype, layout in itertools.product((torch.bfloat16, torch.float32), ("first", "last"))
        for problem in problems_of(layer, dtype, layout == "last")
    ]
    orders = [random.Random(f"{seed}{gpu}").sample(passes, len(passes)) for gpu in gpus]
    for turn in zip(*orders, strict=True):
        for gpu, (name, problem) in zip(gpus, turn, strict=True):
            yield Case(f"{gpu} {name}", replace(problem, device=GPUS[gpu]))


def short_list(problem: Problem) -> Iterator[Candidate]:
    for name, timed in rules.preferences(problem):
        if name in OWN:
            try:
                yield from itertools.islice(algorithms.get(name).candidates(problem, None), timed)
            except Unsupported:
                continue


def build(problem: Problem, candidate: Candidate) -> Built:
    """A launch that runners share is made only once, but each of them asks for its compilation."""
    launches: list[Launch] = []
    start = Launch.start_compiling

    def start_and_keep(launch: Launch) -> None:
        start(launch)
        if launch not in launches:
            launches.append(launch)

    with mock.patch.object(Launch, "start_compiling", start_and_keep):
        algorithms.get(candidate.algorithm).build(problem, candidate)
    return Built(candidate.id, launches)


def check(case: Case, candidates: list[Built], counts: collections.Counter[str]) -> None:
    fitting = 0
    for candidate in candidates:
        try:
            for launch in candidate.launches:
                launch.binary()
            fitting += 1
        except CompileError as error:
            print(f"refused: {case.name}: {candidate.id}: {str(error).splitlines()[0]}", flush=True)
    if not fitting:
        print(f"NO CANDIDATE: {case.name}", flush=True)
    counts.update(
        passes=1, candidates=len(candidates), refused=len(candidates) - fitting, unserved=not fitting
    )


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--gpu", action="append", choices=GPUS, help="may be repeated; all by default")
    parser.add_argument("--sample", type=int, help="check only this many passes")
    parser.add_argument("--candidates", type=int, help="check only this many of each pass")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(argv)
    counts: collections.Counter[str] = collections.Counter()
    started: collections.deque[tuple[Case, list[Built]]] = collections.deque()
    try:
        for case in itertools.islice(cases(options.gpu or list(GPUS), options.seed), options.sample):
            listed = itertools.islice(short_list(case.problem), options.candidates)
            started.append((case, [build(case.problem, candidate) for candidate in listed]))
            if len(started) > AHEAD:
                check(*started.popleft(), counts)
        while started:
            check(*started.popleft(), counts)
    finally:
        print(", ".join(f"{count:d} {what}" for what, count in counts.items()))
    return int(counts["unserved"] > 0)


if __name__ == "__main__":
    sys.exit(main())
