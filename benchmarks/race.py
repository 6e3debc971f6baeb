"""Time and check algorithms' first candidates on chosen layers: the tool for tuning a kernel or a rule.

    python benchmarks/race.py depthwise --count 8 --out race.jsonl convnext_tiny:conv1,conv3 mednext_3d:conv1

Each candidate gets a line in the output, and a rerun skips what is there. Runs that share an output file take
turns on the GPU, and compile meanwhile.
"""

import argparse
import contextlib
import fcntl
import functools
import itertools
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from faltung import algorithms
from faltung.algorithms.base import Candidate, Runner, Unsupported
from faltung.bench.contest import Contest
from faltung.bench.layers import LAYOUTS, passes_of
from faltung.devices import describe
from faltung.launch import compiler
from faltung.policy import Policy
from faltung.problem import Device, Problem
from faltung.selection.measure.timing import time_interleaved
from faltung.selection.measure.verification import Reference, random_operands
from faltung.workloads import load

Field = list[tuple[Candidate, Runner]]


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("algorithm", choices=algorithms.NAMES)
    parser.add_argument("--beside", choices=algorithms.NAMES, help="race this one's candidates too")
    parser.add_argument("layers", nargs="+", metavar="MODEL[:LAYER,...]")
    parser.add_argument("--count", type=int, default=6)
    parser.add_argument("--layout", choices=LAYOUTS, default=LAYOUTS[0])
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--passes", default="forward,dgrad,wgrad")
    parser.add_argument("--out", type=Path, default=Path("race.jsonl"))
    return parser.parse_args(arguments)


def problems(options: argparse.Namespace, device: Device) -> Iterator[tuple[str, Problem]]:
    contest = Contest(device, getattr(torch, options.dtype), options.layout, Policy(tf32=True))
    for text in options.layers:
        model, _, names = text.partition(":")
        for layer in load(model):
            if not names or layer.name in names.split(","):
                for kind in ["forward"] if contest.is_int8 else passes_of(layer):
                    if kind in options.passes:
                        name = f"{model} {layer.name} {kind} {options.layout} {options.dtype}"
                        yield name, contest.problem(layer, kind)


def build_field(options: argparse.Namespace, problem: Problem) -> Field:
    field: Field = []
    for algorithm in map(algorithms.get, filter(None, (options.algorithm, options.beside))):
        with contextlib.suppress(Unsupported):
            listed = itertools.islice(algorithm.candidates(problem, None), options.count)
            field += [(candidate, algorithm.build(problem, candidate)) for candidate in listed]
    return field


def race(problem: Problem, field: Field) -> Iterator[dict[str, Any]]:
    operands = random_operands(problem)
    reference, rows, calls = Reference(problem, operands), [], []
    for place, (candidate, runner) in enumerate(field):
        row = {"id": candidate.id, "place": place, "workspace": candidate.workspace}
        try:
            verdict = reference.check(runner(*operands), candidate)
        except RuntimeError as error:
            yield row | {"error": str(error)[-300:]}
            torch.cuda.synchronize()  # a device fault ends the run here, with its cause written down
        else:
            rows.append(row if verdict.right else row | {"error": verdict.detail})
            calls.append(functools.partial(runner, *operands))
    for row, microseconds in zip(rows, time_interleaved(calls, problem.device, rounds=2), strict=True):
        yield row | {"us": round(microseconds, 2)}


def main() -> None:
    options, began = parse(), time.time()
    with options.out.open("a+", buffering=1) as out:
        out.seek(0)
        done = {row["problem"] for row in map(json.loads, out) if row["id"].startswith(options.algorithm)}
        fields = [
            (name, problem, build_field(options, problem))
            for name, problem in problems(options, describe("cuda"))
            if name not in done
        ]
        print(
            f"{options.algorithm}: {len(fields)} problems listed in {time.time() - began:.0f} s", flush=True
        )
        compiler.wait_for_all()
        for name, problem, field in fields:
            fcntl.flock(out, fcntl.LOCK_EX)
            for row in race(problem, field):
                print(json.dumps({"problem": name} | row), file=out)
            fcntl.flock(out, fcntl.LOCK_UN)
    print(f"{options.algorithm}: done in {time.time() - began:.0f} s")


if __name__ == "__main__":
    main()
