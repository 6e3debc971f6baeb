"""Measure Faltung's promises over the ten models, channels-last. The stages:

costs       each policy's time beside the free choice's in bf16, and its peak memory by the allocator's count
hashes      deterministic results in three fresh processes with empty stores, in float32 and bf16
invariance  batch-invariant results at batch 1, 3 and full, in bf16
first-step  ResNet-50's first training step with empty caches, with warm ones, and stock

A rerun into the same folder resumes from its journal.jsonl.
"""

import argparse
import functools
import itertools
import random
import statistics
import tempfile
from dataclasses import replace
from typing import Any

import common
import models
import repeatability
import torch
from sharing import Share, Team
from training_steps import first_step

from faltung.bench import race
from faltung.bench.contest import Contest, Job, jobs_of, machine, unfinished
from faltung.bench.results import Journal

VARIANTS: dict[str, dict[str, Any]] = {
    "limit 0": {"workspace_limit": 0},
    "limit 8 MiB": {"workspace_limit": "8MiB"},
    "limit 64 MiB": {"workspace_limit": "64MiB"},
    "deterministic": {"deterministic": True},
    "batch-invariant": {"batch_invariant": True},
    "heuristic": {"search": "heuristic"},
    "without sliding and halo": {"deny": ("sliding", "halo")},
}
REPEATS = 3
SHARDS = 3  # processes for each repeat, and for the invariance


def _contest(arguments: argparse.Namespace, dtype: torch.dtype = torch.bfloat16, **demands: Any) -> Contest:
    contest = models.contest_of(models.Run("models", dtype, "channels-last"), arguments.device)
    return replace(contest, policy=replace(contest.policy, **demands))


def _save(arguments: argparse.Namespace, **sections: Any) -> None:
    common.update(arguments.out / "promises.json", machine=machine(arguments.device), **sections)


def _where(job: Job) -> str:
    return f"{job.layer.model} {job.layer.name} {job.layer_pass}"


def cost_of(name: str, limit: int | None, jobs: list[Job], journal: Journal) -> dict[str, Any]:
    """One policy's time over the free choice's, for each model, and the calls that passed its limit."""
    sums: dict[str, list[float]] = {}
    faults, peaks = {}, []
    for job in jobs:
        free = journal.records.get(job.key, {})
        entry = free.get("variants", {}).get(name, {})
        if "us" not in entry or "wrong" in entry:
            faults[_where(job)] = entry.get("wrong") or entry.get("failure") or free.get("failure", "not run")
            continue
        total = sums.setdefault(job.layer.model, [0.0, 0.0])
        total[0] += job.layer.count * entry["us"]
        total[1] += job.layer.count * free["us"]
        if entry["peak"] is not None:
            peaks.append(entry["peak"])
    ratios = {model: round(held / free, 3) for model, (held, free) in sums.items()}
    return {
        "policy": name,
        "time_over_free_choice": round(statistics.geometric_mean(ratios.values()), 3) if ratios else None,
        "passes": len(jobs),
        "wrong_or_not_run": len(faults),
        "largest_peak": max(peaks, default=None),
        "calls_over_limit": None if limit is None or not peaks else sum(peak > limit for peak in peaks),
        "by_model": ratios,
        "first_faults": dict(itertools.islice(faults.items(), 5)),
    }


def costs(arguments: argparse.Namespace) -> None:
    team, path = Team(arguments.processes), arguments.out / "journal.jsonl"
    free = _contest(arguments)
    variants = tuple((name, replace(free.policy, **VARIANTS[name])) for name in arguments.policies)
    jobs = jobs_of(replace(free, variants=variants), models.layers_of("models", arguments))

    def save(journal: Journal) -> None:
        _save(arguments, costs=[cost_of(name, policy.limit, jobs, journal) for name, policy in variants])

    team.run(models.timed_shares(unfinished(jobs, Journal(path)), arguments.processes), path, save)


def hashes_of(repeats: list[list[Job]], journal: Journal) -> dict[str, Any]:
    different, compared = [], 0
    for same in zip(*repeats, strict=True):
        found = [journal.records.get(job.key, {}).get("checksums") for job in same]
        if all(found):
            compared += 1
            different += [_where(same[0])] * (len(set(found)) > 1)
    return {
        "dtype": repeats[0][0].contest.dtype_name,
        "fresh_processes": len(repeats),
        "passes": len(repeats[0]),
        "compared": compared,
        "different": len(different),
        "first_different": different[:5],
    }


def invariance_of(jobs: list[Job], journal: Journal) -> dict[str, Any]:
    records = {_where(job): journal.records.get(job.key, {}) for job in jobs}
    different = [where for where, record in records.items() if "wrong" in record]
    return {
        "dtype": jobs[0].contest.dtype_name,
        "passes": len(jobs),
        "compared": sum("batches" in record for record in records.values()),
        "different": len(different),
        "first_different": different[:5],
    }


def bits(arguments: argparse.Namespace, scratch: str) -> None:
    """Nothing here is timed, so all of it runs at once."""
    shards, path = 1 if arguments.tiny else SHARDS, arguments.out / "journal.jsonl"
    with_hashes, with_invariance = ("hashes" in arguments.stages, "invariance" in arguments.stages)
    team = Team(
        shards * (REPEATS * with_hashes + with_invariance), PYTORCH_ALLOC_CONF="expandable_segments:True"
    )
    layers, journal = models.layers_of("models", arguments), Journal(path)
    shares, sections = [], {}

    def tagged(tag: str, contest: Contest) -> list[Job]:
        contest = replace(contest, policy=replace(contest.policy, cache_dir=f"{scratch}/{tag}"))
        return [job._replace(key=f"{tag} {job.key}") for job in jobs_of(contest, layers)]

    if with_hashes:
        by_dtype = [
            [
                tagged(f"hash{repeat}", _contest(arguments, dtype, deterministic=True))
                for repeat in range(REPEATS)
            ]
            for dtype in (torch.bfloat16, torch.float32)
        ]
        for repeat in range(REPEATS):
            left = []
            for repeats in by_dtype:  # each repeat meets the layers in an order of its own
                jobs = unfinished(repeats[repeat], journal)
                left += random.Random(repeat).sample(jobs, len(jobs))
            shares += [
                Share(left[i::shards], race.prepare, repeatability.checksums, False) for i in range(shards)
            ]
        sections["hashes"] = lambda journal: [hashes_of(repeats, journal) for repeats in by_dtype]
    if with_invariance:
        invariant = tagged("invariance", _contest(arguments, batch_invariant=True))
        invariant = [job for job in invariant if job.layer_pass != "wgrad"]
        left = unfinished(invariant, journal)
        share = functools.partial(Share, prepare=repeatability.prepare_batches, measure=repeatability.batches)
        shares += [share(left[i::shards], timed=False) for i in range(shards)]
        sections["invariance"] = lambda journal: [invariance_of(invariant, journal)]
    team.run(
        shares,
        path,
        lambda journal: _save(arguments, **{key: make(journal) for key, make in sections.items()}),
    )


def first_steps(arguments: argparse.Namespace, scratch: str) -> None:
    caches = common.empty_caches(scratch)
    processes = {name: common.FreshProcess(**caches) for name in ("empty caches", "warm caches", "stock")}
    for process in processes.values():
        process.call(int)  # none is timed while another still imports
    rows = []
    for name, process in processes.items():
        network = "unet_3d" if arguments.tiny else "resnet50"
        rows.append({"case": name} | process.call(first_step, network, arguments.device, name != "stock"))
        process.close()
        _save(arguments, first_step=rows)


def main() -> None:
    stages = ["costs", "hashes", "invariance", "first-step"]
    parser = common.options(__doc__)
    parser.add_argument("--stages", nargs="+", choices=stages, default=stages)
    parser.add_argument("--policies", nargs="+", choices=VARIANTS, default=list(VARIANTS), help="for costs")
    models.add_options(parser)
    arguments = common.parse(parser)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        if "costs" in arguments.stages:
            costs(arguments)
        if {"hashes", "invariance"} & set(arguments.stages):
            bits(arguments, scratch)
        if "first-step" in arguments.stages:
            first_steps(arguments, scratch)
    for section, rows in common.load(arguments.out / "promises.json").items():
        for row in rows if isinstance(rows, list) else ():
            print(f"{section}: {common.flat(row)}")
    print(f"wrote {arguments.out}")


if __name__ == "__main__":
    main()
