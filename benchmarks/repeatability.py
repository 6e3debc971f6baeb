"""The jobs of promises.py that compare bits and need no timing."""

from dataclasses import replace
from typing import Any

import torch
from checksums import bits, checksum

from faltung import selection
from faltung.bench.contest import Job
from faltung.bench.schedule import Stopwatch
from faltung.problem import Problem
from faltung.selection.measure.operands import empty, random_operands


def checksums(job: Job, watch: Stopwatch) -> dict[str, Any]:
    problem = job.contest.problem(job.layer, job.layer_pass)
    with watch("choosing"):
        plan = selection.plan_for(problem, job.contest.policy)
    with watch("hashing"):
        operands = random_operands(problem)
        results = [plan(*operands), *[operands.extras.bias_grad] * problem.bias_grad]
        return {"winner": plan.candidate.id, "checksums": " ".join(map(checksum, results))}


def _by_batch(job: Job) -> list[Problem]:
    """The largest batch first."""
    sizes = sorted({1, 3, job.layer.batch}, reverse=True)
    return [job.contest.problem(replace(job.layer, batch=batch), job.layer_pass) for batch in sizes]


def prepare_batches(job: Job) -> None:
    for problem in _by_batch(job):
        selection.prefetch(problem, job.contest.policy)


def batches(job: Job, watch: Stopwatch) -> dict[str, Any]:
    """A smaller batch is the end of the largest, so that its samples also change places."""
    problems = _by_batch(job)
    with watch("choosing"):
        largest, *smaller = [selection.plan_for(problem, job.contest.policy) for problem in problems]
    record: dict[str, Any] = {"winner": largest.candidate.id, "batches": [each.batch for each in problems]}
    with watch("comparing"):
        first, second, extras = random_operands(largest.problem)
        whole = largest(first, second, extras)
        for plan in smaller:
            batch = plan.problem.batch
            part = plan(empty(plan.problem.first, first.device).copy_(first[-batch:]), second, extras)
            if not torch.equal(bits(part), bits(whole[-batch:])):
                record["wrong"] = f"the bits at batch {batch} differ"
    return record
