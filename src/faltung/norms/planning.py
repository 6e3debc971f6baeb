"""Decide whether the kernels serve a call of a norm, and get them ready."""

from __future__ import annotations

import functools
from collections import namedtuple
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from faltung import compat
from faltung.calls import state
from faltung.calls.call import Call, Operator, Planned
from faltung.devices import describe
from faltung.dtypes import KERNEL_FLOATS
from faltung.errors import FaltungError
from faltung.launch import compiler
from faltung.launch.kernel import Compilations, collecting, triton_unavailable
from faltung.norms import verification
from faltung.norms.jobs import Job, made_channels_last, runner, with_planes_as_channels
from faltung.norms.passes import pass_of
from faltung.norms.tiling import tiling_for
from faltung.policy import Policy
from faltung.selection.failures import is_capturing
from faltung.selection.measure.trial import running_on
from faltung.selection.plan import on_device

# Below this many elements a norm takes about as long as its launches, so compiling for it wouldn't pay.
FEWEST_ELEMENTS = 2**18
_CUDNNS_FACTOR = 4  # its batch norm is a single launch, so it stays ahead for longer
_SCALARS = ("momentum", "eps")


def operator_of(
    fields: str, plan: Callable[[Call], Planned | None], otherwise: Callable[[Call], Any]
) -> Operator:
    arguments = namedtuple("Arguments", fields)  # type: ignore[misc]
    return Operator(arguments, plan, otherwise, [name for name in _SCALARS if name in fields.split()])


@functools.cache
def has_kernels(device: torch.device) -> bool:
    return triton_unavailable(describe(device)) is None


def is_small(x: Tensor, operator: str = "") -> bool:
    return x.numel() < FEWEST_ELEMENTS * (_CUDNNS_FACTOR if operator.startswith("cudnn") else 1)


def is_wanted(x: Tensor, policy: Policy | None, operator: str = "") -> bool:
    """Under batch invariance, the batch's size must not decide whose kernels serve."""
    if policy is None or not policy.norms or x.dim() < 2 or x.numel() == 0:
        return False
    return x.dtype in KERNEL_FLOATS and (policy.batch_invariant or not is_small(x, operator))


def note_lapse(policy: Policy | None, x: Tensor, reason: str) -> None:
    if policy and policy.norms and policy.batch_invariant and x.numel():
        compat.warn_once(reason, "PyTorch's own norm serves, which may not be batch-invariant")


def _verdict(
    trial: verification.Trial, compilations: Compilations, policy: Policy
) -> verification.Verdict | None:
    """None while there can be none yet."""
    if verdict := verification.verdicts.get(trial):
        return verdict
    if is_capturing(trial.device):
        if policy.deterministic:
            raise FaltungError(
                "a norm's kernels can't be checked while a CUDA graph is captured, and PyTorch's own "
                "give other bits: run the step once before capturing it"
            )
        return None
    waits = policy.search != "background" or policy.deterministic
    if not (waits or compiler.have_ended(compilations)):
        return None
    with running_on(trial.device):
        return verification.verdicts.setdefault(trial, verification.judge(trial))


def plan_job(job: Job, call: Call, channels_last: bool = False) -> Planned | None:
    """None where the kernels can't serve, or can't yet."""
    job = with_planes_as_channels(made_channels_last(job) if channels_last else job)
    x, policy = call.arguments.x, state.resolve(None, call.settings)
    device = describe(x.device)
    tiling = tiling_for(job.form, job.sizes, device, policy.batch_invariant)
    if (reason := triton_unavailable(device)) or tiling is None:
        note_lapse(policy, x, f"Faltung has no kernels for a norm ({reason or 'too large'})")
        return None
    run_pass, compilations = collecting(pass_of, job.form, job.sizes, tiling, device)
    verdict = _verdict(verification.trial_for(job.form, job.sizes, tiling, device), compilations, policy)
    if verdict is None:
        return None
    fault = verdict.fault or (
        "are not those that were checked" if verdict.compilations != compilations else None
    )
    if fault:
        compat.warn_once(f"the kernels for a norm of {x.dtype} {fault}", "PyTorch's own serve")
        return None
    return Planned(on_device(runner(job, run_pass, device), device))
