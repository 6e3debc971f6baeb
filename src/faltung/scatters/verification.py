"""Compare a pass's binaries with float64 before they first serve, in a small trial of the same ones."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from faltung.launch.compiler import CompileError
from faltung.launch.kernel import Compilations, collecting
from faltung.problem import Device, TensorSpec
from faltung.scatters.jobs import Pass


class Verdict(NamedTuple):
    compilations: Compilations
    fault: str | None


verdicts: dict[tuple[Pass, Device], Verdict] = {}


def random_like(spec: TensorSpec, generator: torch.Generator) -> Tensor:
    """Contiguous and on the CPU."""
    values = torch.randn(spec.shape, generator=generator, dtype=torch.float64, device="cpu")
    return (values if spec.dtype.is_floating_point else 50 * values.abs()).to(spec.dtype)


def _fault(actual: Tensor, exact: Tensor) -> str | None:
    """It allows for the result's own rounding, and for its sums' as a share of its root mean square."""
    rounding = torch.finfo(actual.dtype).eps if actual.is_floating_point() else 0
    slack = (2.0**-40 if actual.dtype == torch.float64 else 2.0**-15) * float(exact.square().mean().sqrt())
    wrong = (~torch.isclose(actual.double(), exact, rounding, slack)).nonzero()
    if not len(wrong):
        return None
    at = tuple(wrong[0].tolist())
    return f"are wrong: element {list(at)} is {float(actual[at]):.6g}, not {float(exact[at]):.6g}"


def judge(trial: Pass, device: Device) -> Verdict:
    """It waits for the compiler and for the device, which must be the current one."""
    run, compilations = collecting(trial.build, device)
    operands, exact = trial.example(torch.Generator().manual_seed(0))
    place = functools.partial(Tensor.to, device=device.to_torch())
    try:
        results = run(*(None if operand is None else place(operand) for operand in operands))
    except CompileError as error:
        return Verdict(compilations, f"don't compile: {error}")
    pairs = zip(results, exact, strict=True)
    faults = (_fault(actual.cpu(), wanted) for actual, wanted in pairs if wanted is not None)
    return Verdict(compilations, next(filter(None, faults), None))
