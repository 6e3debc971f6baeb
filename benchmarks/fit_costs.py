"""Fit the rates of implicit GEMM's cost model to the output of race.py, and print them. Needs SciPy."""

import collections
import json
import math
import sys
from pathlib import Path

import torch
from scipy.optimize import least_squares

from faltung.algorithms.implicit_gemm import cost, tiles
from faltung.algorithms.implicit_gemm.config import NAME, Config
from faltung.algorithms.implicit_gemm.layout import collapsed, with_copies
from faltung.bench.contest import Contest
from faltung.policy import Policy
from faltung.problem import Device, Problem
from faltung.workloads import load

H100 = Device("cuda", 0, "H100", (9, 0), 132, 232448)
Sample = tuple[tuple[Problem, Config, cost.Work, int], float]


def read(paths: list[str]) -> dict[str, list[Sample]]:
    layers = {(layer.model, layer.name): layer for name in ("models", "hard") for layer in load(name)}
    races = collections.defaultdict(list)
    for row in (json.loads(line) for path in paths for line in Path(path).read_text().splitlines()):
        if row["id"].startswith(NAME) and "us" in row:
            model, name, layer_pass, layout, dtype = row["problem"].split()
            contest = Contest(H100, getattr(torch, dtype), layout, Policy(tf32=True))
            problem, config = contest.problem(layers[model, name], layer_pass), Config.parse(row["id"])
            staged = with_copies(problem, config.copies)
            seen = collapsed(staged)
            inputs = (seen, config, cost.work_of(seen, config), tiles.copied_bytes(problem, staged))
            races[row["problem"]].append((inputs, row["us"]))
    return races


def errors(race: list[Sample], rates: cost.Rates) -> list[float]:
    """The order within a race matters more than its level, and its leaders more than the rest."""
    logs = [math.log(cost.microseconds(*inputs, rates) / time) for inputs, time in race]
    level, best = sum(logs) / len(logs), min(time for _, time in race)
    return [(log - 0.6 * level) * math.sqrt(best / time) for log, (_, time) in zip(logs, race, strict=True)]


def main() -> None:
    races = read(sys.argv[1:])

    def scaled(logs: list[float]) -> cost.Rates:
        return cost.Rates(
            *(float(f"{rate * math.exp(log):.8g}") for rate, log in zip(cost.RATES, logs, strict=True))
        )

    def residuals(logs: list[float]) -> list[float]:
        rates = scaled(logs)
        return [error for race in races.values() for error in errors(race, rates)] + [
            0.4 * log for log in logs
        ]

    fit = least_squares(
        residuals, [0.01] * len(cost.RATES), loss="soft_l1", f_scale=0.1, diff_step=0.01, max_nfev=25
    )
    for title, rates in (("now", cost.RATES), ("fitted", scaled(fit.x))):
        losses = [
            min(race, key=lambda sample: cost.microseconds(*sample[0], rates))[1]
            / min(time for _, time in race)
            for race in races.values()
        ]
        print(f"{title}: first guess / best: mean {sum(losses) / len(losses):.3f}, worst {max(losses):.2f}")
    print({name: float(f"{rate:.3g}") for name, rate in rates._asdict().items()})


if __name__ == "__main__":
    main()
