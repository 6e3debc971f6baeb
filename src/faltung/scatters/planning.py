"""Get a job's kernels ready."""

from __future__ import annotations

from faltung.calls.call import Planned
from faltung.launch.kernel import Compilations, collecting, triton_unavailable
from faltung.problem import Device
from faltung.scatters import verification
from faltung.scatters.jobs import Job, Pass, runner
from faltung.selection.failures import is_capturing
from faltung.selection.measure.trial import running_on
from faltung.selection.plan import on_device


class CannotServe(Exception):
    """Its message is the reason."""


def _check(trial: Pass, compilations: Compilations, device: Device) -> None:
    if (trial, device) not in verification.verdicts:
        if is_capturing(device):
            raise CannotServe(
                "its kernels can't be checked during a CUDA graph's capture; run the step once first"
            )
        with running_on(device):
            verification.verdicts[trial, device] = verification.judge(trial, device)
    verdict = verification.verdicts[trial, device]
    if verdict.fault:
        raise CannotServe(f"its kernels {verdict.fault}")
    if verdict.compilations != compilations:
        raise CannotServe("its sizes need other kernels than those that were checked")


def plan_job(job: Job, device: Device) -> Planned:
    """It always waits for the compiler, since PyTorch's kernel can't stand in meanwhile."""
    if reason := triton_unavailable(device):
        raise CannotServe(f"its kernels can't run ({reason})")
    built = [collecting(each.build, device) for each in job.passes]  # all compile at once
    for each, (_, compilations) in zip(job.passes, built, strict=True):
        _check(each.trial(), compilations, device)
    return Planned(on_device(runner(job, [run_pass for run_pass, _ in built], device), device))
