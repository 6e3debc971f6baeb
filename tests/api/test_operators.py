"""The public functions under tracing, compilation and torch.func."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.fx.experimental import _config as fx_config
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import faltung
from faltung import Activation, Sum

pytestmark = pytest.mark.host
POLICY = faltung.Policy(force={"forward": "gemm"}, search="heuristic", tune_budget=float("inf"))


@pytest.fixture
def device():
    return "cpu"


@pytest.fixture
def tensors(randn):
    x = randn(2, 8, 4).transpose(1, 2).requires_grad_()
    return x, randn(6, 2, 3, grad=True), randn(6, grad=True), randn(6, grad=True), randn(6, 1, grad=True)


def fused(x, w, bias, scale, addend):
    post_ops = [Sum(addend, 0.5), Activation("leaky_relu", 0.1)]
    return faltung.conv(x, w, bias, 2, "same", groups=2, scale=scale, post_ops=post_ops, policy=POLICY)


def step(function, tensors):
    y = function(*tensors)
    return y, *torch.autograd.grad(y.square().sum(), tensors)


class OperatorCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "faltung":
            self.calls.setdefault(operator, args)
        return operator(*args, **kwargs or {})


def test_opcheck(tensors):
    with OperatorCalls() as seen:
        step(fused, tensors)
    assert len(seen.calls) == 2

    def leaf(value):
        if isinstance(value, list):
            return [leaf(entry) for entry in value]
        return value.detach().requires_grad_() if torch.is_tensor(value) else value

    for operator, arguments in seen.calls.items():
        assert set(torch.library.opcheck(operator, tuple(map(leaf, arguments))).values()) == {"SUCCESS"}


@fx_config.patch(use_duck_shape=False)
def test_one_graph_serves_all_sizes_with_its_policy(tensors, randn, ran):
    torch.compiler.reset()
    compiled = torch.compile(fused, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_close(step(compiled, tensors), step(fused, tensors), check_stride=True)
    larger = (randn(3, 14, 4).transpose(1, 2).requires_grad_(), *tensors[1:])
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(step(compiled, larger), step(fused, larger), check_stride=True)
    assert {plan.candidate.algorithm for plan in ran if plan.problem.kind == "forward"} == {"gemm"}


def test_integers_gradients_and_autocast_compile(randn):
    def function(x, w, quantised):
        with torch.autocast("cpu", torch.bfloat16):
            y = faltung.conv(x, w, padding=[(1, 2), 0])
        return (
            y,
            faltung.conv_input_grad(y.float(), w, x.shape, padding=[(1, 2), 0]),
            faltung.conv_weight_grad(y.float(), x, (2, 2, 3, 3), padding=[(1, 2), 0]),
            faltung.conv(quantised, quantised, scale=0.01, input_zero_point=3, out_dtype=torch.int8),
        )

    arguments = randn(1, 2, 5, 5), randn(2, 2, 3, 3), torch.randint(0, 20, (2, 2, 3), dtype=torch.uint8)
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    assert_close(compiled(*arguments), function(*arguments), rtol=0, atol=0)


def test_inductor_calls_the_operator(tensors):
    def function(x, w):
        return faltung.conv(x, w, groups=2, post_ops=[Activation("relu")], policy=POLICY)

    with torch.no_grad():
        actual = torch.compile(function, fullgraph=True)(*tensors[:2])
        assert_close(actual, function(*tensors[:2]), check_stride=True)


def test_per_sample_gradients_with_torch_func(tensors):
    x, w, bias, scale, addend = (tensor.detach() for tensor in tensors)

    def loss(w, sample):
        return fused(sample[None], w, bias, scale, addend).square().sum()

    expected = [torch.autograd.grad(loss(tensors[1], sample), tensors[1])[0] for sample in x]
    assert_close(torch.vmap(torch.func.grad(loss), (None, 0))(w, x), torch.stack(expected))


def test_forward_mode_raises_rather_than_giving_zeros(randn):
    x, w = randn(1, 2, 5), randn(2, 2, 3)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda x: faltung.conv(x, w), (x,), (x,))
    with forward_ad.dual_level():
        assert_close(faltung.conv(x, w), F.conv1d(x, w))
        with pytest.raises(NotImplementedError, match="forward-mode"):
            faltung.conv(x, forward_ad.make_dual(w, w))
        with OperatorCalls(), pytest.raises(NotImplementedError, match="forward-mode"):
            faltung.conv_weight_grad(forward_ad.make_dual(x, x), x, (2, 2, 1))
