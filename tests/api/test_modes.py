"""A layer's first call is tuned and checked, whatever mode its caller is in."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd.functional import hessian, jacobian
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import faltung

pytestmark = pytest.mark.host


@pytest.fixture
def device():
    return "cpu"


@pytest.fixture
def layer(randn):
    return tuple(randn(*shape, dtype=torch.float64) for shape in ((1, 2, 4), (2, 2, 3), (2,)))


def batched_gradients(function, tensors):
    leaves = [tensor.clone().requires_grad_() for tensor in tensors]
    y = function(*leaves)
    return torch.autograd.grad(y, leaves, torch.stack([y, y * y]).detach(), is_grads_batched=True)


DERIVATIVES = {
    "jacobian": lambda function, tensors: jacobian(function, tensors, vectorize=True),
    "hessian": lambda function, tensors: hessian(
        lambda *leaves: function(*leaves).square().sum(), tensors, vectorize=True
    ),
    "is_grads_batched": batched_gradients,
}


@pytest.mark.parametrize("function", [F.conv1d, faltung.conv], ids=["enable", "conv"])
@pytest.mark.parametrize("derivative", DERIVATIVES.values(), ids=DERIVATIVES)
def test_vectorised_derivatives(derivative, function, layer, ran):
    expected = derivative(F.conv1d, layer)
    with faltung.enabled(force="gemm"):
        assert_close(derivative(function, layer), expected)
    assert {plan.problem.kind for plan in ran} == {"forward", "dgrad", "wgrad"}
    assert faltung.stats().checked >= 3


def test_a_vectorised_jacobian_through_post_ops_and_pooling(layer):
    def fused(x, w, bias):
        y = faltung.conv(x, w, bias, post_ops=[faltung.Sum(x[..., :2]), faltung.Activation("gelu")])
        return faltung.avg_pool(y, 2)

    def plain(x, w, bias):
        return F.avg_pool1d(F.gelu(F.conv1d(x, w, bias) + x[..., :2]), 2)

    assert_close(jacobian(fused, layer, vectorize=True), jacobian(plain, layer))


class SeenByFunctions(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.names.append(getattr(function, "__name__", ""))
        return function(*args, **kwargs or {})


class SeenByDispatch(TorchDispatchMode):
    __torch_dispatch__ = SeenByFunctions.__torch_function__


@pytest.mark.parametrize("kind", [SeenByFunctions, SeenByDispatch])
def test_no_mode_sees_the_trials(kind, layer):
    mode = kind()
    mode.names = []
    with mode:
        faltung.explain(*layer, policy=faltung.Policy(search="measure"))
    assert faltung.stats().timed and faltung.stats().checked
    assert not [name for name in mode.names if name.startswith(("normal", "bmm"))]
