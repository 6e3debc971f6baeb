"""The kernels and the portable path, element by element against a window-by-window reference in float64."""

import itertools
import math
import random
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from faltung.pooling import launches, passes
from faltung.pooling.windows import Windows, adaptive, reflected, regular
from support.compiling import recorded_launches
from support.harness import assert_within, place, random_tensor
from support.problems import DEVICE, GPUS, LAYOUTS, spec


class Case(NamedTuple):
    kind: str
    axes: tuple  # of (size, kernel, stride, (before, after), dilation)
    layouts: tuple = ("last", "last")  # of the input and the output
    dtype: torch.dtype = torch.float32
    channels: int = 8
    ceil_mode: bool = False
    count_include_pad: bool = True

    @property
    def windows(self):
        flags = self.ceil_mode, self.count_include_pad
        return Windows(self.kind, tuple(regular(*axis, *flags) for axis in self.axes))


def drawn(seed):
    draw = random.Random(seed)
    rank = 1 + seed % 3
    axes = []
    for _ in range(rank):
        kernel, dilation = draw.randint(1, 5 - rank + rank // 3), draw.choice((1, 1, 1, 2, 3))
        padding = draw.choice((0, 0, 1, 1, 2, 4)), draw.choice((0, 0, 1, 1, 2, 4))
        size = max(1, (kernel - 1) * dilation + 1 - sum(padding)) + draw.randint(0, 12 // rank)
        axes.append((size, kernel, draw.choice((1, 2, 2, 3, 4)), padding, dilation))
    return Case(
        draw.choice(("max", "avg")),
        tuple(axes),
        (draw.choice(LAYOUTS), draw.choice(LAYOUTS)),
        draw.choice((torch.float16, torch.bfloat16, torch.float32, torch.float64)),
        draw.choice((1, 2, 3, 8)),
        draw.random() < 0.5,
        draw.random() < 0.5,
    )


def windows_along(size, kernel, stride, padding, dilation, ceil_mode):
    """The positions of each window's taps, padding included."""
    windows = []
    for start in itertools.count(-padding[0], stride):
        taps = [start + tap * dilation for tap in range(kernel)]
        overhang = taps[-1] + 1 - size - padding[1]
        if overhang > 0 and not (ceil_mode and overhang < stride and start < size):
            return windows
        windows.append(taps)


def reference(case, x, dy):
    """The output, the indices and the input gradient."""
    x, dy = x.cpu().double().flatten(2), dy.cpu().double().flatten(2)
    y, indices, dx = torch.zeros_like(dy), torch.full(dy.shape, -1), torch.zeros_like(x)
    numbers = torch.arange(x.shape[2]).view([axis[0] for axis in case.axes])
    all_windows = list(itertools.product(*(windows_along(*axis, case.ceil_mode) for axis in case.axes)))
    assert len(all_windows) == dy.shape[2]
    for o, window in enumerate(all_windows):
        held = [[p for p in taps if 0 <= p < axis[0]] for taps, axis in zip(window, case.axes, strict=True)]
        at = torch.tensor([numbers[position] for position in itertools.product(*held)], dtype=torch.int64)
        if len(at) == 0:
            y[..., o] = -math.inf if case.kind == "max" else 0
        elif case.kind == "max":
            values = x[..., at]
            last_nan = len(at) - 1 - values.isnan().flip(-1).int().argmax(-1)
            indices[..., o] = at[torch.where(values.isnan().any(-1), last_nan, values.argmax(-1))]
            y[..., o] = values.amax(-1)
            dx.scatter_add_(2, indices[..., o, None], dy[..., o, None])
        else:
            padded = [
                sum(p < a[0] + a[3][1] for p in taps) for taps, a in zip(window, case.axes, strict=True)
            ]
            count = math.prod(padded) if case.count_include_pad else len(at)
            y[..., o] = x[..., at].sum(-1) / count
            dx[..., at] += dy[..., o, None] / count
    return y, indices, dx


def assert_near(actual, expected, magnitude, what):
    """One rounding of the result, and the error of a short sum whose terms' sizes add up to `magnitude`."""
    info, sum_info = torch.finfo(actual.dtype), torch.finfo(torch.promote_types(actual.dtype, torch.float32))
    bound = info.eps * (expected.abs() + info.tiny) + 4 * sum_info.eps * magnitude
    assert_within(actual.cpu().flatten(2), expected, bound, what)


def check(case, device):
    windows, generator = case.windows, torch.Generator().manual_seed(0)
    x_spec = spec((2, case.channels, *windows.input_size), case.dtype, case.layouts[0])
    y_shape = (2, case.channels, *windows.output_size)
    y_spec, index_spec = (spec(y_shape, dtype, case.layouts[1]) for dtype in (case.dtype, torch.int64))
    x, dy = random_tensor(x_spec, device, generator), random_tensor(y_spec, device, generator)
    results = [place(each, device, 77) for each in (y_spec, index_spec, x_spec)]
    y, indices, dx = (tensor for tensor, _ in results)
    if case.kind == "max":  # many ties, and the values that comparisons trip on
        special = torch.rand(x.shape, generator=generator).to(device)
        x.round_().masked_fill_(special < 0.3, -math.inf).masked_fill_(special > 0.93, math.nan)
    else:
        indices = None

    passes.write_forward(windows, x, y, indices)
    passes.write_gradient(windows, dy, indices, dx)

    expected_y, expected_indices, expected_dx = reference(case, x, dy)
    if case.kind == "max":
        torch.testing.assert_close(y.cpu().double().flatten(2), expected_y, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(indices.cpu().flatten(2), expected_indices)
    else:
        assert_near(y, expected_y, reference(case, x.abs(), dy)[0], f"output of {case}")
    assert_near(dx, expected_dx, reference(case, x, dy.abs())[2], f"gradient of {case}")
    for tensor, buffer in results:
        tensor.fill_(77)
        assert (buffer == 77).all(), f"a write outside the result of {case}"


FIRST, MIXED, BF16 = ("first", "first"), ("first", "last"), torch.bfloat16
SHAPED = {
    "cells": Case("max", ((9, 3, 2, (1, 1), 1), (12, 3, 2, (1, 1), 1)), dtype=BF16, channels=40),
    "paired stores": Case("max", ((5, 3, 2, (1, 1), 1),) * 2 + ((6, 3, 2, (1, 1), 1),), FIRST, BF16, 5),
    "a row too odd to pair": Case("avg", ((6, 2, 2, (0, 0), 1), (7, 2, 2, (0, 0), 1)), FIRST, ceil_mode=True),
    "a change of layout": Case("avg", ((6, 3, 2, (0, 1), 1),) * 3, MIXED, BF16, 16, count_include_pad=False),
    "gaps between windows": Case("avg", ((40, 2, 3, (1, 0), 1),), ("view", "view"), torch.float64),
    "a loop at run time": Case("avg", ((7, 5, 1, (2, 2), 1), (8, 3, 1, (1, 3), 2)), dtype=torch.float16),
    "large windows": Case("max", ((17, 6, 5, (1, 0), 1), (20, 7, 6, (0, 0), 1)), FIRST, channels=3),
    "large windows that overlap far": Case("max", ((130, 115, 8, (0, 0), 1),), channels=2),
}
# The interpreter has time for more geometries than a GPU has to compile them.
SEEDS = range(6 if DEVICE == "cuda" else 15)


@pytest.mark.parametrize("name", SHAPED)
def test_each_form_of_the_kernels(name, device, kernels):
    check(SHAPED[name], device)
    assert kernels == ["pool_forward", "sparse_max_gradient" if "large" in name else "pool_gradient"]


@pytest.mark.parametrize("seed", SEEDS)
def test_kernels_on_drawn_geometries(seed, device, kernels):
    check(drawn(seed), device)
    assert len(kernels) == 2


@pytest.mark.host
@pytest.mark.parametrize("seed", range(60))
def test_portable_path_on_drawn_geometries(seed):
    check(drawn(seed), "cpu")


@pytest.mark.parametrize("name", ["cells", "a loop at run time", "large windows"])
def test_wide_arithmetic_gives_the_same_results(name, device, kernels, monkeypatch):
    monkeypatch.setattr(launches, "needs_wide_offsets", lambda *specs: True)
    monkeypatch.setattr(launches, "forward", launches.forward.__wrapped__)
    monkeypatch.setattr(launches, "gradient", launches.gradient.__wrapped__)
    with mock.patch.object(launches, "Launch", wraps=launches.Launch) as make:
        check(SHAPED[name], device)
    assert [call.args[3]["WIDE"] for call in make.call_args_list] == [True, True]


def test_a_gradient_has_the_same_bits_in_every_layout(device, kernels):
    windows, results = Windows("avg", (regular(7, 3, 1, (1, 1)),) * 2), []
    values = torch.randn(2, 8, *windows.output_size, generator=torch.Generator().manual_seed(0))
    for layout in LAYOUTS:
        dy, _ = place(spec(tuple(values.shape), torch.float32, layout), device, 0)
        dx, _ = place(spec((2, 8, *windows.input_size), torch.float32, layout), device, 0)
        passes.write_gradient(windows, dy.copy_(values), None, dx)
        results.append(dx)
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])


@pytest.mark.host
@pytest.mark.parametrize("gpu", GPUS)
def test_kernels_compile(gpu):
    def specs(windows, layout, batch=2, dtype=BF16):
        y_shape = (batch, 32, *windows.output_size)
        indices = spec(y_shape, torch.int64, layout) if windows.kind == "max" else None
        return spec((batch, 32, *windows.input_size), dtype, layout), spec(y_shape, dtype, layout), indices

    cells, loop = SHAPED["cells"].windows, SHAPED["a loop at run time"].windows
    forwards = [(cells, "last", 2, torch.int8), (loop, "first", 2**22)]
    gradients = [(cells, "first"), (loop, "last", 2**22), (Windows("max", (adaptive(64, 6),) * 2), "first")]
    if gpu == "sm_90":
        forwards.append((loop, "view", 2, torch.float64))
        gradients.append((Windows("avg", (adaptive(13, 6),) * 2), "last", 2, torch.float64))
        gradients.append((Windows("reflect", (reflected(9, 2, 3),)), "first"))
    with recorded_launches() as made:
        for windows, *rest in forwards:
            launches.forward.__wrapped__(windows, *specs(windows, *rest), GPUS[gpu])
        for windows, *rest in gradients:
            x, y, indices = specs(windows, *rest)
            launches.gradient.__wrapped__(windows, y, indices, x, GPUS[gpu])
    assert len(made) == len(forwards) + len(gradients)
    assert all(launch.binary().cubin for launch in made)
