"""What is raced: the tensors' type and layout, the policies, and one job for each distinct pass."""

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

import faltung
from faltung.bench.ceilings import Ceilings
from faltung.bench.layers import Layout, passes_of, problems_of
from faltung.bench.results import Journal, Report, Row, is_settled, make_report
from faltung.devices import cudnn_version, describe
from faltung.policy import Policy
from faltung.problem import ActivationStep, Device, Epilogue, Pass, Problem, SumStep
from faltung.workloads import Layer
from faltung.workloads.recorded_layer import RecordedLayer

_DEFAULTS = Policy(deterministic=False, tf32=False)
_PLUMBING = ("cache_dir", "tune_budget", "tf32")


def machine(device: torch.device | str) -> dict[str, Any]:
    found = describe(device)
    versions = {"Faltung": faltung.__version__, "PyTorch": str(torch.__version__)}
    if found.is_gpu:
        versions["cuDNN"] = str(cudnn_version())
    name = found.name if found.is_gpu else f"CPU ({found.name}, threads: {torch.get_num_threads()})"
    return {"device": name, "versions": versions}


def _dtype_name(dtype: torch.dtype, tf32: bool) -> str:
    return str(dtype).removeprefix("torch.") + " with TF32" * tf32


def _demands(policy: Policy) -> dict[str, Any]:
    changed = {name: value for name, value in vars(policy).items() if value != getattr(_DEFAULTS, name)}
    return {name: value for name, value in changed.items() if name not in _PLUMBING}


@dataclass(frozen=True)
class Contest:
    """Its policies are resolved. With int8, the rival is Faltung's own floating-point forward pass."""

    device: Device
    dtype: torch.dtype
    layout: Layout
    policy: Policy
    post_ops: bool = False  # bias, sum and ReLU after the forward pass
    variants: tuple[tuple[str, Policy], ...] = ()  # further policies, which take the rivals' place

    @property
    def is_int8(self) -> bool:
        return self.dtype == torch.int8

    @property
    def tf32(self) -> bool:
        return bool(self.policy.tf32) and self.device.is_gpu and self.dtype == torch.float32

    @property
    def floating(self) -> "Contest":
        return replace(self, dtype=torch.bfloat16 if self.device.is_gpu else torch.float32)

    @property
    def dtype_name(self) -> str:
        return _dtype_name(self.dtype, self.tf32)

    def problem(self, layer: Layer, layer_pass: Pass) -> Problem:
        problem = problems_of(layer, self.dtype, self.layout, self.device, self.policy)[layer_pass]
        if self.post_ops:
            steps = (SumStep(problem.result), ActivationStep("relu"))
            return replace(problem, epilogue=Epilogue(bias=problem.dtype, steps=steps))
        if self.is_int8:
            problem = problem.with_specs(
                {"x" if layer.transposed else "y": replace(problem.result, dtype=torch.int8)}
            )
            return replace(problem, epilogue=replace(problem.epilogue, scale="channel"))
        return problem

    def setup(self) -> dict[str, Any]:
        name = "bias + sum + ReLU" if self.post_ops else "int8 in and out" if self.is_int8 else "convolutions"
        return machine(self.device.to_torch()) | {
            "contest": name,
            "dtype": self.dtype_name,
            "layout": self.layout,
            "policy": _demands(self.policy),
            "variants": {name: _demands(policy) for name, policy in self.variants},
        }

    def fingerprint(self) -> str:
        return hashlib.sha256(json.dumps(self.setup(), sort_keys=True).encode()).hexdigest()[:12]


class Job(NamedTuple):
    key: str  # the same for the same pass of equal layers in the same contest
    contest: Contest
    layer: Layer
    layer_pass: Pass


def jobs_of(contest: Contest, layers: Iterable[Layer], passes: Sequence[Pass] | None = None) -> list[Job]:
    """A job for each of the passes; by default, for those of a training step."""
    if contest.post_ops or contest.is_int8:
        passes = ["forward"]
    fingerprint = contest.fingerprint()
    return [
        Job(f"{fingerprint} {name} {layer.describe()}", contest, layer, name)
        for layer in layers
        for name in passes or passes_of(layer)
    ]


def unfinished(jobs: Iterable[Job], journal: Journal) -> list[Job]:
    """Each distinct job that has no right result in the journal."""
    return list({job.key: job for job in jobs if not is_settled(journal.records.get(job.key))}.values())


def report_of(
    jobs: Sequence[Job],
    journal: Journal,
    ceilings: Ceilings,
    notices: list[str],
    ceilings_of: Callable[[Layer], Ceilings] | None = None,
) -> Report:
    """For the jobs of one contest. `ceilings_of` is for layers that have dtypes of their own."""
    rows: list[Row] = []
    for key, _, layer, layer_pass in jobs:
        row = {
            "model": layer.model,
            "name": layer.name,
            "count": layer.count,
            "shape": layer.describe(),
            "layer_pass": layer_pass,
        } | journal.records.get(key, {"failure": "the run ended first"})
        row.pop("seconds", None)
        if "us" in row:
            limits = ceilings_of(layer) if ceilings_of else ceilings
            row["floor_us"] = round(limits.floor_us(row["flops"], row["bytes"]), 2)
        rows.append(row)
    setup = jobs[0].contest.setup() | {"ceilings": ceilings._asdict()}
    recorded = [job.layer for job in jobs if isinstance(job.layer, RecordedLayer)]
    if any(layer.layouts for layer in recorded):
        setup["layout"] = "layouts as recorded"
    if any(layer.dtype for layer in recorded):
        problems = (job.contest.problem(job.layer, job.layer_pass) for job in jobs)
        setup["dtype"] = " and ".join(sorted({_dtype_name(each.dtype, each.tf32) for each in problems}))
    return make_report(setup, notices, rows)
