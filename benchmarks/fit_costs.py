"""Fit the models that order each algorithm's candidates, on layers that no published figure uses.

    python benchmarks/fit_costs.py --draw fitting.csv
    python benchmarks/race.py halo fitting.csv --layout channels-first    # and so for the others
    python benchmarks/fit_costs.py race.jsonl

It prints the rates to put in the source. Fitting needs SciPy.
"""

import argparse
import collections
import functools
import json
import math
import random
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from faltung.algorithms import depthwise, halo, implicit_gemm, sliding
from faltung.algorithms.implicit_gemm.layout import collapsed, with_copies
from faltung.bench.contest import Contest
from faltung.calls.layouts import looks_channels_last
from faltung.policy import Policy
from faltung.problem import Device, Problem, TensorSpec
from faltung.workloads import Layer, load
from faltung.workloads.table import to_csv

H100 = Device("cuda", 0, "H100", (9, 0), 132, 232448)
CYCLES_PER_MICROSECOND = 1755
KINDS = (
    *("dense", "depthwise", "dense", "pointwise", "strided", "dense"),
    *("depthwise", "dense", "grouped", "dense", "transposed"),
)
WIDTHS = (16, 24, 32, 48, 64, 80, 96, 128, 160, 192, 256, 320, 384, 640)
SIDES = {
    1: (200, 640, 1500, 4096, 12000),
    2: (10, 19, 24, 35, 40, 48, 64, 80, 96, 150, 192),
    3: (12, 24, 30, 40, 48),
}
Guess = Callable[[Any], float]  # microseconds, from the rates
Race = list[tuple[Guess, float]]


def drawn_layers() -> Iterator[Layer]:
    """Seeded. None has the channels, kernel and stride of a built-in layer."""

    def traits(layer: Layer) -> tuple[Any, ...]:
        return layer.in_channels, layer.out_channels, layer.kernel, layer.stride

    rng, taken = random.Random(0), {traits(layer) for layer in load("models") + load("hard")}
    # Half of a real network's layers wait for memory: pointwise ones, and narrow ones.
    narrow = [("pointwise", WIDTHS[:9]), ("pointwise", WIDTHS[:11]), ("dense", WIDTHS[:6])]
    for number, (kind, widths) in enumerate([(kind, WIDTHS) for kind in KINDS] * 6 + narrow * 8):
        while True:
            rank, (channels, filters) = rng.choice((1, 2, 2, 2, 3)), rng.choices(widths, k=2)
            taps = rng.choice((3, 5, 7, 9) if rank == 1 else (3, 3, 5, 7) if kind == "depthwise" else (3,))
            groups = {"depthwise": channels, "grouped": 4}.get(kind, 1)
            kernel = {"pointwise": 1, "transposed": rng.choice((2, 4))}.get(kind, taps)
            stride = 2 if kind in ("strided", "transposed") or (groups > 1 and rng.random() < 0.25) else 1
            layer = Layer(
                model="fitting",
                name=f"conv{number + 1}",
                count=1,
                batch=rng.choice((2, 8, 32, 96)),
                in_channels=channels,
                out_channels=channels if groups > 1 else filters,
                size=(rng.choice(SIDES[rank]),) * rank,
                kernel=(kernel,) * rank,
                stride=(stride,) * rank,
                padding=(((kernel - 1) // 2,) * 2,) * rank,
                dilation=(1,) * rank,
                groups=groups,
                transposed=kind == "transposed",
                output_padding=(0,) * rank,
                bias=rng.random() < 0.3,
            )
            elements = math.prod(layer.input_shape) + math.prod(layer.output_shape)
            is_plausible = max(channels, filters) <= 4 * min(channels, filters) and layer.flops < 3e11
            if is_plausible and 2**22 < elements < 2**27 and traits(layer) not in taken:
                break
        yield layer


def implicit_gemm_guess(problem: Problem, candidate_id: str) -> Guess:
    config = implicit_gemm.Config.parse(candidate_id)
    staged = with_copies(problem, config.copies)
    seen, copied = collapsed(staged), implicit_gemm.tiles.copied_bytes(problem, staged)
    work = implicit_gemm.cost.work_of(seen, config)
    return functools.partial(implicit_gemm.cost.microseconds, seen, config, work, copied)


def hopper_guess(package: Any, problem: Problem, candidate_id: str) -> Guess:
    seen, config = collapsed(package.kernel_problem(problem)), package.Config.parse(candidate_id)
    tiling = package.tiles.fitted(seen, config)
    return lambda rates: package.tiles.cycles(seen, config, tiling, rates) / CYCLES_PER_MICROSECOND


def depthwise_guess(problem: Problem, candidate_id: str) -> Guess:
    tile = depthwise.Tile.parse(candidate_id)
    tiling = depthwise.Tiling(depthwise.inner_problem(problem, tile.staged), tile)
    copied = depthwise.copied_specs(problem, tile.staged)
    return lambda rates: depthwise.cost.clocks(tiling, copied, rates) / CYCLES_PER_MICROSECOND


# The present rates, the guess, and how far to ignore a race's level, which some models' copies are not in.
MODELS = {
    "implicit_gemm": (implicit_gemm.cost.RATES, implicit_gemm_guess, 0.6),
    "depthwise": (depthwise.cost.RATES, depthwise_guess, 0.6),
    "sliding": (sliding.tiles.RATES, functools.partial(hopper_guess, sliding), 1.0),
    "halo": (halo.tiles.RATES, functools.partial(hopper_guess, halo), 0.6),
}


def as_with_cudnn(geometry: Any, x: TensorSpec, w: TensorSpec, device: Device) -> bool:
    """Without a GPU, PyTorch would answer for a backend that has no channels-last in 3D."""
    return len(x.shape) > 3 and any(looks_channels_last(spec.shape, spec.strides) for spec in (x, w))


@mock.patch("faltung.calls.problems.stock_is_channels_last", as_with_cudnn)
def read(paths: list[Path]) -> dict[str, dict[str, Race]]:
    """By algorithm and problem."""
    layers = functools.cache(lambda workload: {layer.name: layer for layer in load(workload)})
    races: dict[str, dict[str, Race]] = collections.defaultdict(lambda: collections.defaultdict(list))
    for row in (json.loads(line) for path in paths for line in path.read_text().splitlines()):
        if (algorithm := row["id"].partition(":")[0]) in MODELS and "us" in row:
            workload, name, layer_pass, layout, dtype = row["problem"].split()
            contest = Contest(H100, getattr(torch, dtype), layout, Policy(tf32=True))
            guess = MODELS[algorithm][1](contest.problem(layers(workload)[name], layer_pass), row["id"])
            races[algorithm][row["problem"]].append((guess, row["us"]))
    return races


def errors(race: Race, rates: Any, levelling: float) -> list[float]:
    """The order within a race matters more than its level, and its leaders more than the rest."""
    logs = [math.log(guess(rates) / time) for guess, time in race]
    level, best = statistics.mean(logs), min(time for _, time in race)
    return [
        (log - levelling * level) * math.sqrt(best / time) for log, (_, time) in zip(logs, race, strict=True)
    ]


def fitted(races: list[Race], start: Any, levelling: float) -> Any:
    """A rate that the races say little of stays near where it was."""
    from scipy.optimize import least_squares

    def scaled(logs: list[float]) -> Any:
        return start._make(rate * math.exp(log) for rate, log in zip(start, logs, strict=True))

    def residuals(logs: list[float]) -> list[float]:
        rates = scaled(logs)
        return [error for race in races for error in errors(race, rates, levelling)] + [
            0.4 * log for log in logs
        ]

    fit = least_squares(
        residuals, [0.01] * len(start), loss="soft_l1", f_scale=0.1, diff_step=0.01, max_nfev=25
    )
    return start._make(float(f"{rate:.3g}") for rate in scaled(fit.x))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("races", nargs="*", type=Path, help="what race.py wrote")
    parser.add_argument("--draw", type=Path, metavar="FILE", help="write the layers to race")
    arguments = parser.parse_args()
    if arguments.draw:
        arguments.draw.write_text(to_csv(drawn_layers()), encoding="utf-8")
    for algorithm, by_problem in read(arguments.races).items():
        races, (start, _, levelling) = list(by_problem.values()), MODELS[algorithm]
        for title, rates in (("now", start), ("fitted", fitted(races, start, levelling))):
            losses = [
                min(race, key=lambda each: each[0](rates))[1] / min(time for _, time in race)
                for race in races
            ]
            mean, worst = statistics.mean(losses), max(losses)
            print(f"{algorithm} {title}: first guess / best: mean {mean:.3f}, worst {worst:.2f}")
        print(rates)


if __name__ == "__main__":
    main()
