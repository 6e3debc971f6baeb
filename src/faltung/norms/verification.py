"""Compare a pass's binaries with float64 before they first serve.

Sizes are run-time arguments, so a small trial runs the very binaries of a call of any size. It has ragged
tiles, several parts and several channels in a group. Every element is compared.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from faltung.activations import ACTIVATIONS
from faltung.launch.compiler import CompileError
from faltung.launch.kernel import Compilations, collecting
from faltung.norms.forms import BackwardForm, Dense, Form, ForwardForm, Sizes
from faltung.norms.passes import pass_of
from faltung.norms.tiling import Tiling
from faltung.problem import Device

_TOLERANCE = 2.0**-15  # for float32 arithmetic, as a share of a result's root mean square
_MOMENTUM, _EPS = 0.25, 0.125  # large, so that losing either shows
_KINK = 2.0**-10
Operands = dict[str, Any]


class Trial(NamedTuple):
    """Calls with equal trials have the same binaries."""

    form: Form
    sizes: Sizes
    tiling: Tiling
    device: Device


class Verdict(NamedTuple):
    compilations: Compilations
    fault: str | None


verdicts: dict[Trial, Verdict] = {}


def trial_for(form: Form, sizes: Sizes, tiling: Tiling, device: Device) -> Trial:
    reducing, mapping = tiling.reducing.with_steps(2), tiling.mapping.with_steps(2)
    return _trial(
        form, Tiling(reducing, mapping, *tiling[2:]), sizes.across_batch, sizes.group_size > 1, device
    )


@functools.cache
def _trial(form: Form, tiling: Tiling, across_batch: bool, has_groups: bool, device: Device) -> Trial:
    tiles = reducing, mapping = tiling.reducing, tiling.mapping
    channels = 3 * max(reducing.channels // 2, *(tile.channel_run for tile in tiles))
    batch = 1 if across_batch and not (reducing.folded or mapping.folded) else 2
    run = max(tile.position_run for tile in tiles)
    positions = (reducing.part_rows // (batch if across_batch else 1) // run + 3) * run
    group_size = 1 if across_batch and not has_groups else 3
    small = Sizes(batch, channels, positions, channels // group_size, across_batch)
    return Trial(form, small, tiling, device)


def _dense(values: Tensor, kind: Dense) -> Tensor:
    values = values.to(kind.dtype)
    return values.mT.contiguous().mT if kind.channels_last else values


def random_operands(form: Form, sizes: Sizes) -> Operands:
    """A pass's keywords, on the CPU. Its results hold NaN. The caller's generators are left alone."""
    generator = torch.Generator().manual_seed(0)
    normal = functools.partial(torch.randn, generator=generator, dtype=torch.float32, device="cpu")
    shape = (sizes.batch, sizes.channels, sizes.positions)

    def vector(count: int, dtype: torch.dtype | None, least: float | None = None) -> Tensor | None:
        values = normal(count)
        return None if dtype is None else (values if least is None else values.abs() + least).to(dtype)

    # Each channel has a mean of its own, and so has each stretch of positions.
    trend = torch.linspace(-1, 1, sizes.positions, dtype=torch.float32, device="cpu")
    x = normal(shape) + normal((*shape[:2], 1)) + trend
    operands = {"x": _dense(x, form.x), "eps": _EPS}
    operands |= {name: vector(sizes.parameters, getattr(form, name)) for name in ("weight", "bias")}
    if isinstance(form, ForwardForm):
        return operands | {
            "y": _dense(x * torch.nan, form.y),
            **{
                name: vector(sizes.statistics, form.saved, torch.nan) for name in ("saved_mean", "saved_rstd")
            },
            "running_mean": vector(sizes.parameters, form.running),
            "running_var": vector(sizes.parameters, form.running, 0.5),
            "momentum": _MOMENTUM,
        }
    operands |= {
        "mean": vector(sizes.statistics, form.statistics),
        "spread": vector(sizes.statistics, form.statistics, 0.5),
        "dx": form.dx and _dense(x * torch.nan, form.dx),
        "dweight": vector(sizes.parameters, form.dweight, torch.nan),
        "dbias": vector(sizes.parameters, form.dbias, torch.nan),
    }
    dy = normal(shape) + x / 2 + 1
    if form.activation:  # at its kink, float32 and float64 may take different sides
        affine = _affine(_normalized(form, sizes, operands)[0], sizes, operands)
        dy *= affine.abs().reshape(shape) > _KINK
    return operands | {"dy": _dense(dy, form.dy)}


def _float64(sizes: Sizes, operands: Operands, name: str, absent: float = 0.0) -> Any:
    """Tensors become (batch, groups, channels of a group, positions)."""
    if (values := operands[name]) is None:
        return absent
    if values.dim() == 3:
        return values.double().unflatten(1, (sizes.groups, -1))
    is_by_group = sizes.across_batch or name in ("mean", "spread")
    return values.double().view(-1, sizes.groups, 1 if is_by_group else sizes.group_size, 1)


def _normalized(form: BackwardForm, sizes: Sizes, operands: Operands) -> tuple[Tensor, Tensor]:
    """And rstd."""
    x, mean, spread = (_float64(sizes, operands, name) for name in ("x", "mean", "spread"))
    rstd = (spread + operands["eps"]).rsqrt() if form.from_variance else spread
    return (x - mean) * rstd, rstd


def _affine(normalized: Tensor, sizes: Sizes, operands: Operands) -> Tensor:
    return normalized * _float64(sizes, operands, "weight", 1.0) + _float64(sizes, operands, "bias")


def _exact(form: Form, sizes: Sizes, operands: Operands) -> Operands:
    axes, operand = (0, 2, 3) if sizes.across_batch else (2, 3), functools.partial(_float64, sizes, operands)
    x, activation = operand("x"), ACTIVATIONS.get(form.activation)
    if isinstance(form, BackwardForm):
        dy, (normalized, rstd) = operand("dy"), _normalized(form, sizes, operands)
        if activation:
            dy = activation.gradient_at(dy, _affine(normalized, sizes, operands), form.alpha)
        scaled = dy * operand("weight", 1.0)
        through_statistics = scaled.mean(axes, True) + normalized * (scaled * normalized).mean(axes, True)
        dx = rstd * (scaled - through_statistics if form.training else scaled)
        summed = axes if sizes.across_batch else (0, 3)
        return {"dx": dx, "dweight": (dy * normalized).sum(summed), "dbias": dy.sum(summed)}
    mean, variance = running_mean, running_var = operand("running_mean"), operand("running_var")
    if form.training:
        variance, mean = torch.var_mean(x, axes, correction=0, keepdim=True)
        running_mean += operands["momentum"] * (mean - running_mean)
        count = sizes.rows * sizes.group_size
        running_var += operands["momentum"] * (variance * count / max(count - 1, 1) - running_var)
    rstd = (variance + operands["eps"]).rsqrt()
    y = _affine((x - mean) * rstd, sizes, operands)
    return {
        "y": activation.value(y, form.alpha) if activation else y,
        "saved_mean": mean,
        "saved_rstd": rstd,
        "running_mean": running_mean,
        "running_var": running_var,
    }


def _fault(name: str, actual: Tensor, exact: Tensor) -> str | None:
    exact = exact.reshape(actual.shape)
    slack = torch.finfo(actual.dtype).eps * exact.abs() + _TOLERANCE * exact.square().mean().sqrt()
    wrong = (~((actual.double() - exact).abs() <= slack)).nonzero()
    if not len(wrong):
        return None
    at = tuple(wrong[0].tolist())
    return f"{name}{list(at)} is {float(actual[at]):.6g}, not {float(exact[at]):.6g}"


def judge(trial: Trial) -> Verdict:
    """It waits for the compiler and for the device, which must be the current one."""
    run, compilations = collecting(pass_of, *trial)
    operands = random_operands(trial.form, trial.sizes)
    exact = _exact(trial.form, trial.sizes, operands)
    device = trial.device.to_torch()
    placed = {name: each.to(device) if isinstance(each, Tensor) else each for name, each in operands.items()}
    try:
        run(**placed)
    except CompileError as error:
        return Verdict(compilations, f"don't compile: {error}")
    faults = (_fault(name, placed[name].cpu(), exact[name]) for name in exact if placed[name] is not None)
    fault = next(filter(None, faults), None)
    return Verdict(compilations, fault and f"are wrong: {fault}")
