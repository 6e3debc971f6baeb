"""Group and instance norms in compiled graphs go to Faltung's kernels, with their activations."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import faltung
from faltung.fusion import norms
from faltung.norms import grouped, planning, verification
from support.fusing import live_strides, maker, step, targets
from support.launches import served_kernels

CONVOLVE = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}
NORMS = {
    "group": lambda x, weight, bias: F.group_norm(x, 2, weight, bias),
    "bare group": lambda x, weight, bias: F.group_norm(x, 4, eps=0.25),
    "instance": lambda x, weight, bias: F.instance_norm(x, weight=weight, bias=bias),
}
ACTIVATIONS = {
    "nothing": lambda y: y,
    "relu": lambda y: y.relu_(),
    "leaky_relu": lambda y: F.leaky_relu(y, 0.25, inplace=True),
    "silu": lambda y: F.dropout(F.silu(y), 0.0),
}
OPERATOR = "faltung.group_norm.default"


@pytest.fixture(autouse=True)
def launched(device, monkeypatch):
    """The launches that map a norm's elements. Norms of any size are taken."""
    monkeypatch.setattr(planning, "FEWEST_ELEMENTS", 0)
    monkeypatch.setattr(verification, "verdicts", {})
    if device == "cpu":
        monkeypatch.setattr(verification, "judge", lambda trial: verification.Verdict((), None))
    return served_kernels(
        monkeypatch, verification, lambda kernel: kernel.__name__ in ("normalize", "input_gradient")
    )


def block(norm, activation):
    def run(x, w, weight, bias):
        convolve = CONVOLVE[x.dim() - 2]
        return convolve(activation(norm(convolve(x, w, padding=1), weight, bias)), w, padding=1)

    return run


def operands(device, rank=2, grad=True):
    new = maker(device, torch.float32, grad)
    return new(2, 8, *[4] * rank), (new(8, 8, *[3] * rank) / 8).detach().requires_grad_(grad), new(8), new(8)


def check(function, tensors, compiled=None, **fields):
    """As close to float64 as eager mode, give or take."""
    exact, eager = step(function, [each.double() for each in tensors]), step(function, tensors)
    with faltung.enabled(**fields):
        actual = step(compiled or torch.compile(function), tensors)
    for ours, stock, true in zip(actual, eager, exact, strict=True):
        assert (ours.dtype, live_strides(ours)) == (stock.dtype, live_strides(stock))
        assert (ours - true).norm() <= 2 * (stock - true).norm() + 2.0**-20 * true.norm()


@pytest.mark.parametrize(
    ("norm", "activation", "rank"),
    [("group", "silu", 2), ("group", "relu", 3), ("instance", "leaky_relu", 3), ("bare group", "nothing", 1)],
)
def test_a_norm_between_convolutions_trains(norm, activation, rank, device, graphs, said, launched):
    check(block(NORMS[norm], ACTIVATIONS[activation]), operands(device, rank))
    assert f"Faltung's norm, fused with {activation}" in said()
    assert launched == ["normalize", "input_gradient"]
    calls = [node for graph in graphs for node in graph.nodes if node.target in norms.OPERATORS]
    assert [node.args[0].meta["val"].stride(1) for node in calls] == [1, 1]
    # It reads the convolution's result, and no copy of it.
    assert str(calls[0].args[0].target) == "faltung.packed_conv.default"


def test_autocasts_copies_go(device, graphs, launched):
    def run(*tensors):
        with torch.autocast(device, torch.bfloat16):
            # Only a GPU's autocast widens group norm's input by itself.
            widened = (
                NORMS["group"]
                if device == "cuda"
                else lambda x, *rest: NORMS["group"](x.to(rest[0].dtype), *rest)
            )
            return block(widened, F.silu)(*tensors)

    check(run, operands(device))
    forward, backward = (next(n for n in graph.nodes if n.target in norms.OPERATORS) for graph in graphs)
    assert forward.meta["val"][0].dtype == backward.args[0].meta["val"].dtype == torch.bfloat16
    assert device == "cpu" or forward.args[0].meta["val"].dtype == torch.bfloat16
    assert launched == ["normalize", "input_gradient"]


def test_dynamic_sizes_and_checkpoints(device, graphs, launched):
    inner = block(NORMS["instance"], F.silu)

    def run(*tensors):
        return checkpoint(inner, *tensors, use_reentrant=False)

    compiled, (_, *parameters) = torch.compile(run), operands(device, 1)
    for length in (6, 9):
        x = maker(device, torch.float32, True)(2, 8, length)
        torch._dynamo.mark_dynamic(x, 2)
        check(run, (x, *parameters), compiled)
    assert launched == ["normalize", "normalize", "input_gradient"] * 2


@pytest.mark.parametrize("activation", ["relu", "leaky_relu", "silu"])
def test_pytorch_serves_a_call_that_the_kernels_decline(activation, device, graphs, launched, monkeypatch):
    for module in (grouped, planning):  # on a GPU, the second decides for PyTorch's own operator
        monkeypatch.setattr(module, "is_wanted", lambda *_: False)
    check(block(NORMS["group"], ACTIVATIONS[activation]), operands(device))
    assert OPERATOR in targets(graphs[0]) and launched == []


def test_a_result_that_is_also_an_output_keeps_its_strides(device, graphs, launched):
    def run(x, w, weight, bias):
        y = F.group_norm(F.conv2d(x, w), 2, weight, bias)
        return F.conv2d(y, w, padding=1), y, F.silu(y)

    check(run, operands(device))
    assert launched == ["normalize", "input_gradient"]


@pytest.mark.parametrize(
    ("norm", "activation", "fields"),
    [
        (NORMS["group"], lambda y: F.silu(2 * y), {}),
        (NORMS["group"], F.silu, {"norms": False}),
        (
            lambda x, weight, bias: F.instance_norm(x, torch.zeros_like(bias), torch.ones_like(bias)),
            F.silu,
            {},
        ),
        (lambda x, weight, bias: torch.vmap(lambda one: F.group_norm(one, 2))(x[None])[0], F.silu, {}),
    ],
    ids=["scaled", "no norms", "running statistics", "transformed"],
)
def test_other_norms_stay_with_inductor(norm, activation, fields, device, graphs, launched):
    check(block(norm, activation), operands(device, grad=False), **fields)
    assert OPERATOR not in targets(graphs[0]) and launched == []


@pytest.mark.slow
def test_inductors_own_code_calls_the_norm(device, said, launched):
    with torch._inductor.config.patch(fx_graph_cache=False):
        check(block(NORMS["group"], F.silu), operands(device))
    assert "Faltung's norm, fused with silu" in said() and launched == ["normalize", "input_gradient"]
