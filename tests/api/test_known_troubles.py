"""Cases that have hurt the users of other convolution libraries."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import faltung


@pytest.fixture(params=["conv", "enable"])
def conv2d(request):
    """Both ways in, and never by PyTorch's own kernel."""

    def run(x, w, bias=None, *, policy=(), transposed=False, **geometry):
        faltung.enable(**{"deny": ["torch"], **dict(policy)})
        if request.param == "conv":
            return faltung.conv(x, w, bias, transposed=transposed, **geometry)
        return (F.conv_transpose2d if transposed else F.conv2d)(x, w, bias, **geometry)

    return run


def exact(x, w, **geometry):
    faltung.disable()
    return F.conv2d(x.double(), w.double(), **geometry).float()


def assert_near(actual, expected):
    assert_close(actual, expected, rtol=1e-4, atol=1e-3)


def test_a_kernel_larger_than_its_input(conv2d, randn):
    x, w = randn(1, 209, 2, 2), randn(209, 209, 3, 3)
    y = conv2d(x, w, stride=2, padding=1)
    assert y.shape == (1, 209, 1, 1)
    assert_near(y, exact(x, w, stride=2, padding=1))


def test_strides_of_unit_axes(conv2d, randn):
    x, w = randn(1, 1, 100, 100), randn(64, 1, 3, 3)
    expected = exact(x, w)
    for layouts in itertools.product((torch.contiguous_format, torch.channels_last), repeat=2):
        operands = (
            torch.empty_like(t, memory_format=f).copy_(t) for t, f in zip((x, w), layouts, strict=True)
        )
        assert_near(conv2d(*operands), expected)


def test_unaligned_views_after_an_aligned_call(conv2d, randn, ran):
    x, w = randn(2, 3, 5, 5)[1:], randn(1 + 4 * 27)[1:].view(4, 3, 3, 3)
    assert_near([conv2d(x.clone(), w.clone()), conv2d(x, w)], [exact(x, w)] * 2)
    assert [(plan.problem.x.aligned, plan.problem.w.aligned) for plan in ran] == [
        (True, True),
        (False, False),
    ]


@pytest.mark.parametrize("limit", [None, "1MiB"])
def test_a_broadcast_gradient(limit, conv2d, randn, ran):
    x, w, bias = randn(2, 8, 9, 9, grad=True), randn(8, 8, 3, 3, grad=True), randn(8, grad=True)
    expected = torch.autograd.grad(exact(x, w, padding=1).sum(), (x, w))
    conv2d(x, w, bias, padding=1, policy={"workspace_limit": limit}).sum().backward()
    assert_near((x.grad, w.grad, bias.grad), (*expected, torch.full_like(bias, 2 * 81)))
    assert [any(plan.problem.y.strides) for plan in ran[1:]] == [limit is None] * 2


def test_the_input_is_also_summed(randn):
    x, w = randn(2, 8, 9, 9, grad=True), randn(8, 8, 3, 3)
    results = faltung.conv(x, w, padding=1, post_ops=[faltung.Sum(x)]), exact(x, w, padding=1) + x
    assert_near(*((y, torch.autograd.grad(y.square().mean(), x)) for y in results))


def test_non_finite_values_stay_in_their_receptive_field(conv2d, device):
    x, w = torch.ones(1, 2, 12, 12, device=device), torch.ones(2, 2, 3, 3, device=device)
    policy = {"deny": ["spreads_nan"]}
    assert (conv2d(x * torch.inf, w, padding=1, policy=policy) == torch.inf).all()
    x[0, 0, 0, 0] = torch.nan
    expected = torch.zeros_like(x, dtype=torch.bool)
    expected[..., :2, :2] = True
    assert torch.equal(conv2d(x, w, padding=1, policy=policy).isnan(), expected)


def test_output_padding_as_large_as_the_stride(conv2d, device):
    x, w = (torch.ones(shape, device=device, requires_grad=True) for shape in ((1, 4, 1, 1), (4, 1, 3, 3)))
    y = conv2d(x, w, transposed=True, dilation=2, output_padding=1)
    y.sum().backward()
    assert y.shape == (1, 1, 6, 6)
    assert_near((x.grad, w.grad), (9 * x, w))


def test_same_padding_with_a_stride(randn, ran):
    x, w = randn(1, 3, 16, 16), randn(64, 3, 7, 7)
    assert_near(faltung.conv(x, w, stride=2, padding="same"), exact(F.pad(x, (2, 3, 2, 3)), w, stride=2))
    problem = ran[0].problem
    assert (problem.x.shape, problem.padding, problem.padding_after) == (x.shape, (2, 2), (3, 3))


def test_an_empty_batch(conv2d, randn, ran):
    x, w, bias = randn(0, 3, 3, 3, grad=True), randn(3, 3, 3, 3, grad=True), randn(3, grad=True)
    y = conv2d(x, w, bias, policy={"workspace_limit": 0})
    y.sum().backward()
    assert (y.shape, x.grad.shape) == ((0, 3, 1, 1), x.shape)
    assert not (w.grad.any() or bias.grad.any() or ran)


def test_int8_sums_do_not_wrap(device):
    x, w = (torch.full((1, 1, 3, 3), value, dtype=torch.int8, device=device) for value in (100, 2))
    assert faltung.conv(x, w).item() == 1800
    assert faltung.conv(x, w, out_dtype=torch.int8).item() == 127


def test_a_sample_alone_has_the_same_bits(conv2d, randn):
    x, w = randn(3, 128, 8, 8), randn(128, 128, 3, 3)
    batch, alone = (conv2d(part, w, padding=1, policy={"batch_invariant": True}) for part in (x, x[:1]))
    assert torch.equal(batch[:1], alone)
    assert_near(batch, exact(x, w, padding=1))


@pytest.mark.host
@pytest.mark.parametrize("force", [None, "gemm"])
def test_a_transposed_stride_of_2_to_the_32(force):
    x, w = torch.randn(1, 2, 1, requires_grad=True), torch.randn(2, 2, 3, requires_grad=True)
    y = faltung.conv(x, w, stride=2**32, transposed=True, policy=faltung.Policy(force=force))
    expected = F.conv_transpose1d(x, w)
    assert_near(*((each, torch.autograd.grad(each.square().sum(), (x, w))) for each in (y, expected)))


@pytest.mark.host
def test_onednn_never_gets_the_weight_gradient_that_corrupts_its_heap(ran, monkeypatch):
    def refuse(*_):
        pytest.fail("PyTorch's kernel was called")

    monkeypatch.setattr("faltung.algorithms.stock._OneCall._backward", refuse)
    layer = torch.nn.Conv2d(4, 8, 1, stride=2).to(memory_format=torch.channels_last)
    x = torch.randn(32, 4, 32, 32).contiguous(memory_format=torch.channels_last)
    with faltung.enabled(search="measure"):
        layer(x).sum().backward()
    assert_near(layer.weight.grad, x[..., ::2, ::2].sum((0, 2, 3)).view(1, 4, 1, 1).expand(8, 4, 1, 1))
    assert (ran[-1].problem.kind, ran[-1].candidate.algorithm) == ("wgrad", "gemm")
