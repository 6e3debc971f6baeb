"""When the kernels serve, and what happens where they can't."""

import contextlib
import subprocess
import sys
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._decomp import decompositions
from torch.fx.experimental.proxy_tensor import make_fx

import faltung
from faltung import compat
from faltung.calls import serving
from faltung.hooks import scatters
from faltung.scatters import verification
from scatters.checks import (
    assert_rounded,
    channels_last,
    deterministic,
    leaf,
    pytorchs_switch,
    randn,
    results_of,
)
from support.replaying import load_replayer

aten = torch.ops.aten
stretch = partial(F.interpolate, size=9, mode="linear")


def test_only_deterministic_mode_replaces_a_kernel(device, kernels):
    for fields in ({}, {"deterministic": False}):
        with faltung.enabled(**fields):
            results_of(stretch, [leaf(1, 2, 4)], device)
    assert kernels == []
    with faltung.enabled(deterministic=True):
        results_of(stretch, [leaf(1, 2, 4)], device)
    assert kernels == ["interpolation_gradient"]


def test_an_unreduced_loss_stays_with_pytorch(device, kernels, caplog):
    x, labels = randn(1, 1, 2, 2).to(device), torch.zeros(1, 2, 2, dtype=torch.int64, device=device)
    with deterministic():
        assert torch.equal(F.nll_loss(x, labels, reduction="none"), -x[0])
    assert kernels == [] and not caplog.records


def test_faulty_kernels_never_serve_and_the_user_is_told(device, kernels, monkeypatch, caplog):
    monkeypatch.setattr(verification, "verdicts", {})
    monkeypatch.setattr(verification, "judge", lambda *_: verification.Verdict((), "are wrong: all of them"))
    compat.warn_once.cache_clear()
    x = randn(1, 1, 2, 2).to(device)
    indices = torch.arange(4, device=device).view(x.shape)
    with faltung.enabled(deterministic=True):
        assert torch.equal(F.max_unpool2d(x, indices, 2)[0, 0, 0], x.flatten())
    assert "can't make max_unpool2d repeat: its kernels are wrong" in caplog.text
    with deterministic(), pytest.raises(RuntimeError, match="max_unpooling2d"):
        F.max_unpool2d(x, indices, 2)
    assert kernels == []


def test_pytorch_rejects_what_it_would(device, kernels):
    x = torch.ones(1, 2, 4, 4, device=device)
    calls = [
        lambda: aten.upsample_bilinear2d_backward(x, [4, 5], [1, 2, 2, 2], False),
        lambda: aten.replication_pad2d_backward(x, x, [1, 0, 0, 0]),
        lambda: aten.grid_sampler_2d_backward(x, x, x, 0, 0, False, [True, True]),
        lambda: F.nll_loss(x, x[:, 0].long(), x.flatten()[:3]),
        lambda: F.nll_loss(x, x[:, 0].int()),
        lambda: F.max_unpool2d(x, x.int(), 2),
    ]
    for call in calls:
        with pytest.raises(RuntimeError) as stock:
            call()
        with faltung.enabled(deterministic=True), pytest.raises(stock.type):
            call()
    assert kernels == []


@pytest.mark.gpu
@pytest.mark.parametrize("call", ["F.nll_loss(x, wrong[0])", "F.max_unpool2d(x, wrong, 2)"])
def test_a_wrong_index_asserts_on_the_device(call):
    script = (
        "import torch, torch.nn.functional as F, faltung; faltung.repeatable(); "
        f"x = torch.ones(1, 1, 2, 2, device='cuda'); wrong = 16 * x.long(); {call}.cpu()"
    )
    paths = f"import sys; sys.path[:0] = {sys.path!r}; "
    done = subprocess.run([sys.executable, "-c", paths + script], capture_output=True, text=True)
    assert done.returncode and "device-side assert" in done.stderr


def test_cudnns_gradients_come_from_the_kernels(device, kernels):
    x, grid, dy = randn(1, 1, 4, 5), randn(1, 2, 3, 2, seed=1), randn(1, 1, 2, 3, seed=2)
    sample = partial(F.grid_sample, align_corners=True)
    _, *exact = results_of(sample, [x.requires_grad_(), grid.requires_grad_()], "cpu", torch.float64, dy)
    gradients = aten.cudnn_grid_sampler_backward if device == "cuda" else scatters._cudnn_sampling_gradients
    with deterministic(), torch.no_grad():
        ours = gradients(x.to(device), grid.to(device), dy.to(device))
    assert "round_sums" in kernels
    for actual, wanted in zip(ours, exact, strict=True):
        assert_rounded(actual, wanted)


def test_second_derivatives(device, kernels):
    def penalty(x):
        (dx,) = torch.autograd.grad(stretch(x).square().sum(), x, create_graph=True)
        return dx

    _, exact = results_of(penalty, [leaf(1, 2, 4)], "cpu", torch.float64)
    with deterministic():
        assert_rounded(results_of(penalty, [leaf(1, 2, 4)], device)[1], exact)
    assert kernels == 2 * ["interpolation_gradient"]


def by_indexing(device):
    """What `F.interpolate` and `F.pad` call on a GPU under PyTorch's switch, with the kernel of each."""
    if device == "cuda":
        resize, pad = partial(F.interpolate, size=(4, 4), mode="bilinear"), partial(F.pad, mode="replicate")
        return {"interpolation_gradient": resize, "replication_gradient": lambda x: pad(x, (1, 0, 0, 1))}
    return {
        "interpolation_gradient": lambda x: decompositions._upsample_linear_vec(x, [4, 4], False, None),
        "replication_gradient": lambda x: decompositions._replication_pad(x, (1, 0, 0, 1)),
    }


@pytest.mark.parametrize("kernel", ["interpolation_gradient", "replication_gradient"])
def test_the_switchs_decompositions_give_way_in_eager_code_alone(kernel, device, kernels):
    function, x = by_indexing(device)[kernel], leaf(1, 2, 3, 4)
    with pytorchs_switch():
        stock = results_of(function, [x], device)
    with deterministic():
        traced = make_fx(lambda x: function(x))(x.detach().to(device))
        torch.testing.assert_close(results_of(traced, [x], device), stock)
        assert function(x.detach().to(device).int()).shape == stock[0].shape
        assert kernels == []
        torch.testing.assert_close(results_of(function, [x], device), stock)
    assert kernel in kernels


@pytest.mark.gpu
@pytest.mark.parametrize("channels", [4, 16])
def test_interpolation_keeps_the_decompositions_dtype_and_strides(channels, kernels):
    x = channels_last(randn(2, channels, 3, 5).to("cuda", torch.bfloat16))
    with pytorchs_switch(), torch.autocast("cuda", torch.bfloat16):
        stock = F.interpolate(x, scale_factor=2, mode="bilinear")
        with faltung.enabled():
            ours = F.interpolate(x, scale_factor=2, mode="bilinear")
    torch.testing.assert_close(ours, stock, check_stride=True)


def test_unpooling_can_be_traced_for_inductor(hooks):
    hooks()
    x = randn(1, 1, 2, 2)
    indices = torch.arange(4).view(x.shape)
    with pytorchs_switch(), pytest.raises(RuntimeError, match="max_unpooling2d"):
        decompositions.max_unpool2d(x, indices, [2, 2])
    with deterministic():
        assert torch.equal(decompositions.max_unpool2d(x, indices, [2, 2]), x)


def everything(x, grid, labels, indices):
    x = F.max_unpool2d(x, indices, 2)
    x = F.interpolate(F.pad(x, (1, 0, 0, 0), "replicate"), size=(3, 5), mode="bilinear", antialias=True)
    return F.nll_loss(F.grid_sample(x, grid, "nearest", align_corners=False), labels)


def operands_of_everything(seed):
    labels, indices = torch.zeros(1, 2, 3, dtype=torch.int64), torch.tensor([5, 2, 8, 14]).view(1, 1, 2, 2)
    return [leaf(1, 1, 2, 2, seed=seed), randn(1, 2, 3, 2, seed=seed).tanh(), labels, indices]


def test_repeated_calls_are_replayed(device, hooks, monkeypatch):
    load_replayer(device, monkeypatch)
    hooks()
    no_python = mock.patch.object(serving, "Call", side_effect=AssertionError("the call reached Python"))
    for seed, context in enumerate([contextlib.nullcontext(), no_python]):
        exact = results_of(everything, operands_of_everything(seed), "cpu", torch.float64)
        with deterministic(), context:
            ours = results_of(everything, operands_of_everything(seed), device)
        for actual, wanted in zip(ours, exact, strict=True):
            assert_rounded(actual, wanted)


@pytest.mark.gpu
def test_cuda_graphs(kernels):
    x, *rest = (each.detach().cuda() for each in operands_of_everything(0))
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def step():
        watched = x.detach().requires_grad_()
        return torch.autograd.grad(everything(watched, *rest), watched)[0]

    stream.wait_stream(torch.cuda.current_stream())
    with deterministic():
        with torch.cuda.stream(stream):
            expected = step()
        kernels.clear()
        with torch.cuda.graph(graph, stream=stream):
            dx = step()
    graph.replay()
    assert "round_sums" in kernels and torch.equal(dx, expected)


@pytest.mark.gpu
def test_compiled_graphs_reach_the_kernels(device, kernels):
    exact = results_of(everything, operands_of_everything(0), "cpu", torch.float64)
    with deterministic():
        ours = results_of(torch.compile(everything), operands_of_everything(0), device)
    assert "round_sums" in kernels
    for actual, wanted in zip(ours, exact, strict=True):
        assert_rounded(actual, wanted)
