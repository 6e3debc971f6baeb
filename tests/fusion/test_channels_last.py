"""`channels_last=True`: eager convolutions give channels-last results, and graphs get PyTorch's strides."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import faltung
from faltung.problem import TensorSpec
from support.fusing import check, maker, step


def is_channels_last(tensor):
    spec = TensorSpec.of(tensor)
    return spec.is_channels_last and not spec.is_channels_first


@pytest.mark.parametrize("name", ["conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose3d"])
def test_results_are_channels_last_at_each_size(name, device):
    """On a CPU the second size is near enough to the first to be handed straight to PyTorch's kernel."""
    new, rank, convolve = maker(device, grad=True), int(name[-2]), getattr(F, name)
    for length in (16, 17):
        tensors = new(2, 4, *[4] * (rank - 1), length), new(4, 4, *[3] * rank), new(4)
        expected = step(convolve, tensors)
        with faltung.enabled(channels_last=True):
            actual = step(convolve, tensors)
        assert_close(actual, expected)
        assert is_channels_last(actual[0]) and is_channels_last(actual[1])
    with faltung.enabled():
        assert convolve(*tensors).is_contiguous()


def test_a_parameters_gradient_keeps_the_parameters_strides(device):
    model = torch.nn.Conv2d(4, 4, 3).to(device)
    with faltung.enabled(channels_last=True):
        model(torch.randn(2, 4, 6, 6, device=device)).sum().backward()
    assert model.weight.grad.stride() == model.weight.stride()


def flattened(x, w):
    """Each view needs PyTorch's strides: of the output, and of the input's gradient."""
    return F.conv2d(x.view(2, 4, 3, 12), w).view(2, -1)


@pytest.mark.parametrize("first", ["before", "under"])
def test_a_graph_gets_pytorchs_strides_between_eager_calls(first, device):
    new, compiled = maker(device, grad=True), torch.compile(flattened, backend="aot_eager")
    x, w = new(2, 144), new(4, 4, 3, 3)
    if first == "before":
        step(compiled, (x, w))
    for _ in range(2):
        check(flattened, x, w, compiled=compiled, fuse=False, channels_last=True)
        with faltung.enabled(channels_last=True):
            assert is_channels_last(F.conv2d(x.view(2, 4, 3, 12), w))


def test_inductors_assertions_hold(device):
    """The graphs are calls alone, so nothing needs the C++ compiler."""
    new, options = maker(device, grad=True), {"layout_optimization": False, "pattern_matcher": False}
    compiled = torch.compile(lambda x, w: F.conv1d(x, w), options=options)
    check(F.conv1d, new(2, 4, 9), new(4, 4, 3), compiled=compiled, fuse=False, channels_last=True)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.*")
def test_exported_and_traced_programs_get_pytorchs_strides(device):
    model, x = torch.nn.Conv2d(4, 4, 3).to(device), torch.randn(2, 4, 6, 6, device=device)
    programs = torch.export.export(model, (x,)).module(), torch.jit.trace(model, x)
    with faltung.enabled(channels_last=True):
        assert [is_channels_last(run(x)) for run in (model, *programs)] == [True, False, False]


def test_a_checkpoint_repeats_the_layout_for_a_compiled_backward_pass(device):
    new, compiled, seen = maker(device, grad=True), torch.compile(torch.sin, backend="aot_eager"), []

    def region(x, w):
        y = F.conv2d(x, w)
        seen.append(is_channels_last(y))
        return compiled(y)

    with faltung.enabled(channels_last=True):
        checkpoint(region, new(2, 4, 6, 6), new(4, 4, 3, 3), use_reentrant=False).sum().backward()
    assert seen == [True, True]


def test_second_derivatives(device):
    new = maker(device, grad=True)
    with faltung.enabled(channels_last=True):
        assert torch.autograd.gradgradcheck(F.conv1d, (new(2, 2, 4), new(2, 2, 2), new(2)), fast_mode=True)


@pytest.mark.gpu
@pytest.mark.parametrize(("rank", "groups"), [(2, 1), (2, 2), (2, 8), (3, 1), (3, 8)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_channels_last_input_stays_so_whoever_calls(rank, groups, dtype):
    new, convolve = maker("cuda", dtype, grad=True), getattr(F, f"conv{rank}d")
    tensors = new(2, *[5] * rank, 8).movedim(-1, 1), new(8, 8 // groups, *[3] * rank)
    with faltung.enabled(channels_last=True):
        y, dx, *_ = step(lambda x, w: convolve(x, w, groups=groups), tensors)
    assert is_channels_last(y) and is_channels_last(dx)
