"""`faltung bench` for every committed configuration, in several processes that take turns on the GPU.

A rerun into the same folder resumes from its journal.jsonl.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import common
import torch
from sharing import Share, Team

from faltung.bench import ceilings, race, results
from faltung.bench.contest import Contest, Job, jobs_of, report_of, unfinished
from faltung.bench.layers import Layout
from faltung.bench.pooling_report import pooling_report
from faltung.bench.rivals import Stock, stock_at_its_best
from faltung.bench.shrinking import shrunk
from faltung.calls.state import resolve
from faltung.devices import describe
from faltung.policy import policy_from_environment
from faltung.selection.measure.operands import random_operands
from faltung.workloads import Layer, load


class Run(NamedTuple):
    workload: str
    dtype: torch.dtype
    layout: Layout
    post_ops: bool = False


RUNS = {
    "bf16-channels-last": Run("models", torch.bfloat16, "channels-last"),
    "post-ops": Run("resnet50", torch.bfloat16, "channels-last", post_ops=True),
    "int8": Run("resnet50", torch.int8, "channels-last"),
    "hard": Run("hard", torch.bfloat16, "channels-first"),
    "bf16-channels-first": Run("models", torch.bfloat16, "channels-first"),
    "tf32-channels-first": Run("models", torch.float32, "channels-first"),
}


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--models", nargs="+", metavar="WORKLOAD", help="in place of all ten models")
    parser.add_argument("--processes", type=int, default=4, help="how many take turns on the GPU")


def layers_of(workload: str, arguments: argparse.Namespace) -> list[Layer]:
    names = arguments.models if workload == "models" and arguments.models else [workload]
    layers = [layer for name in names for layer in load(name)]
    if workload == "hard":  # its layers are independent, so each has a total of its own
        layers = [replace(layer, model=layer.name) for layer in layers]
    if arguments.tiny:
        return shrunk([layer for layer in layers if layer.model == layers[0].model][:2], work=2e7)[0]
    return layers


def contest_of(run: Run, device: str) -> Contest:
    policy = resolve(policy_from_environment(tune_budget=None, tf32=True))
    return Contest(describe(device), run.dtype, run.layout, policy, run.post_ops)


def timed_shares(jobs: list[Job], count: int) -> list[Share]:
    return [Share(jobs[start::count], race.prepare, race.measure, timed=True) for start in range(count)]


def _search_as_stock(job: Job, _: object) -> dict[str, bool]:
    problem = job.contest.problem(job.layer, job.layer_pass)
    with stock_at_its_best(True), torch.no_grad():
        Stock(job.layer, problem).convolution(*random_operands(problem))()
    return {"warm": True}


def fill_cudas_cache(jobs: list[Job], count: int = 12) -> None:
    """PyTorch's search spends most of its time compiling. Other processes do that first, side by side.

    What they pick on a busy GPU ends with them.
    """
    jobs = [
        job for job in jobs if job.contest.device.is_gpu and not (job.contest.is_int8 or job.contest.post_ops)
    ]
    if jobs:
        shares = [Share(jobs[start::count], id, _search_as_stock, timed=False) for start in range(count)]
        with tempfile.TemporaryDirectory() as folder:
            Team(count).run(shares, Path(folder, "journal.jsonl"), lambda _: None)


def print_summary(name: str, report: results.Report) -> None:
    for rival, summary in report["summaries"].items():
        ratios = ", ".join(f"{model} {total['ratio']:.2f}" for model, total in summary["models"].items())
        print(
            f"{name} beside {rival}: mean {summary['geometric_mean']}, {len(summary['slower'])} slower;",
            ratios,
        )
    faults = [row for row in report["rows"] if "wrong" in row or "failure" in row]
    for row in sorted(faults, key=lambda row: "wrong" not in row)[:5]:
        print(
            f"  {results.label(row)}: {'WRONG ' + row['wrong'] if 'wrong' in row else row['failure'][:200]}"
        )
    if faults:
        print(f"  {len(faults)} of {len(report['rows'])} passes are wrong or not measured")


def race_convolutions(names: list[str], arguments: argparse.Namespace) -> dict[str, results.Report]:
    team, path = Team(arguments.processes), arguments.out / "journal.jsonl"
    contests = {name: contest_of(RUNS[name], arguments.device) for name in names}
    jobs = {name: jobs_of(each, layers_of(RUNS[name].workload, arguments)) for name, each in contests.items()}
    limits = {name: ceilings.measure(each.device, each.dtype, each.tf32) for name, each in contests.items()}
    torch.cuda.empty_cache()
    reports: dict[str, results.Report] = {}

    def save(journal: results.Journal) -> None:
        for name in jobs:
            reports[name] = report_of(jobs[name], journal, limits[name], [])
            if reports[name]["summaries"]:
                common.save(arguments.out / f"{name}.json", reports[name])

    left = unfinished((job for run in jobs.values() for job in run), results.Journal(path))
    fill_cudas_cache(left)
    team.run(timed_shares(left, arguments.processes), path, save)
    return reports


def main() -> None:
    parser, names = common.options(__doc__), [*RUNS, "pooling"]
    parser.add_argument("--runs", nargs="+", choices=names, default=names, help="in this order; pooling last")
    add_options(parser)
    arguments = common.parse(parser)
    convolutions = [name for name in arguments.runs if name in RUNS]
    reports = race_convolutions(convolutions, arguments) if convolutions else {}
    if "pooling" in arguments.runs:
        contest = contest_of(RUNS["bf16-channels-last"], arguments.device)
        reports["pooling"] = pooling_report(contest, results.Journal(arguments.out / "journal.jsonl"))
        common.save(arguments.out / "pooling.json", reports["pooling"])
    for name, report in reports.items():
        print_summary(name, report)
    print(f"wrote {arguments.out}")
    raise SystemExit(any("wrong" in row for report in reports.values() for row in report["rows"]))


if __name__ == "__main__":
    main()
