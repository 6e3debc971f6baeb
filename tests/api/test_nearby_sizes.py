"""On a CPU, sizes near one where PyTorch's kernel won go to it without a plan."""

from unittest import mock

import pytest
import torch
from torch import nn

import faltung
from faltung import selection
from faltung.calls import serving
from faltung.selection import shapes

pytestmark = pytest.mark.host

LAYERS = [
    lambda: nn.Conv1d(4, 6, 3, padding=1),
    lambda: nn.Conv2d(4, 6, 3, stride=2, bias=False).to(memory_format=torch.channels_last),
    lambda: nn.ConvTranspose2d(4, 6, 3, stride=2, output_padding=1, groups=2),
]


def step(layer, size):
    shape = (2, 4, *[size] * len(layer.stride))
    x = torch.randn(shape, generator=torch.Generator().manual_seed(size), requires_grad=True)
    y = layer(x)
    return y, *torch.autograd.grad(y.square().sum(), (x, *layer.parameters()))


@pytest.fixture
def planned():
    with mock.patch.object(serving, "_plan", wraps=serving._plan) as plan:
        yield plan


@pytest.mark.parametrize("make", LAYERS)
def test_they_get_stocks_results_and_the_rows_that_plans_would_give(make, planned):
    layer, sizes = make(), (20, 21, 23, 23, 17)
    expected = [step(layer, size) for size in sizes]
    with faltung.enabled(force="torch"):
        torch.testing.assert_close([step(layer, size) for size in sizes], expected, check_stride=True)
        assert planned.call_count == 4
        rows = faltung.stats().rows
        selection.reset()
        with mock.patch.object(serving, "_has_nearby", return_value=False):
            for size in sizes:
                step(layer, size)
    assert rows == faltung.stats().rows and len(rows) == 12


@pytest.mark.parametrize("policy", [{"deterministic": True}, {"workspace_limit": "1MiB"}, {"force": "gemm"}])
def test_other_choices_are_planned_for_each_size(policy, planned):
    layer = LAYERS[0]()
    with faltung.enabled(**policy):
        for size in (20, 21, 23):
            step(layer, size)
    assert planned.call_count == 6


def test_a_far_size_another_layout_or_a_bad_call_is_not_taken_for_a_nearby_one(planned):
    w = torch.randn(4, 4, 3, 3)
    with faltung.enabled(force="torch"):
        for size in (4, 5, 6):
            torch.conv2d(torch.randn(2, 4, size, size), w)
        assert planned.call_count == 2
        with pytest.raises(RuntimeError, match="Kernel size can't be greater"):
            torch.conv2d(torch.randn(2, 4, 2, 5), w)
        with pytest.raises(RuntimeError, match="to have 4 channels"):
            torch.conv2d(torch.randn(2, 3, 5, 5), w)
        assert torch.conv2d(torch.randn(0, 4, 5, 5), w).shape == (0, 4, 3, 3)
        planned.reset_mock()
        torch.conv2d(torch.randn(2, 4, 6, 6).contiguous(memory_format=torch.channels_last), w)
        torch.conv2d(torch.randn(2, 4, 8, 8), w)
    assert planned.call_count == 2


@pytest.mark.parametrize("make", LAYERS)
def test_a_stored_size_takes_only_the_sizes_that_are_nearer_to_it(make, planned):
    layer = make()
    with faltung.enabled(force="torch", search="measure"):
        with mock.patch.object(shapes, "NEARBY", 1):  # so that both are stored
            for size in (20, 30):
                step(layer, size)
        selection.reset()  # as in the next process
        for size in (20, 21):
            step(layer, size)
        planned.reset_mock()
        for size in (22, 23, 17):
            step(layer, size)
        assert planned.call_count == 0
        step(layer, 30)
    assert {row.source for row in faltung.stats().rows[-3:]} == {"stored"}
