"""The public functions: geometry, layouts, gradients and errors."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import faltung
from faltung.calls.problems import layer_problems
from faltung.problem import TensorSpec, dense_strides
from support import reference
from support.harness import random_tensor
from support.problems import random_problem

GEMM = faltung.Policy(force="gemm", search="heuristic")


@pytest.mark.parametrize("seed", range(16))
def test_the_three_passes_against_their_definition(seed, device):
    problem = random_problem(seed, "forward", dtype=torch.float64, bias=False)
    generator = torch.Generator().manual_seed(seed)
    x, w, y = (random_tensor(problem.spec(role), device, generator) for role in "xwy")
    results = {
        kind: reference.convolve(replace(problem, kind=kind), *operands)
        for kind, operands in (("forward", (x, w)), ("dgrad", (y, w)), ("wgrad", (x, y)))
    }
    geometry = {
        "stride": problem.stride,
        "padding": list(zip(problem.padding, problem.padding_after, strict=True)),
        "dilation": problem.dilation,
        "groups": problem.groups,
        "flip": problem.flip,
        "transposed": problem.transposed,
    }
    output, input_grad = results["forward"], results["dgrad"]
    if problem.transposed:
        x, y, output, input_grad = y, x, input_grad, output
    assert_close(faltung.conv_input_grad(y, w, x.shape, **geometry), input_grad)
    assert_close(faltung.conv_weight_grad(y, x, w.shape, **geometry), results["wgrad"])
    actual = faltung.conv(x.requires_grad_(), w.requires_grad_(), **geometry)
    assert_close((actual, *torch.autograd.grad(actual, (x, w), y)), (output, input_grad, results["wgrad"]))


@pytest.mark.parametrize(
    ("size", "kernel", "stride", "dilation", "pads"),
    [
        (8, 3, 1, 1, (1, 1)),
        (8, 4, 1, 1, (1, 2)),
        (9, 3, 2, 2, (2, 2)),
        (8, 3, 2, 1, (0, 1)),
        (8, 1, 4, 1, (0, 0)),
    ],
)
def test_same_padding(size, kernel, stride, dilation, pads, randn):
    x, w = randn(1, 2, size, dtype=torch.float64), randn(2, 2, kernel, dtype=torch.float64)
    geometry = {"stride": stride, "dilation": dilation}
    expected = F.conv1d(F.pad(x, pads), w, **geometry)
    assert expected.shape[2] == -(-size // stride)
    assert_close(faltung.conv(x, w, padding="same", **geometry), expected)
    assert_close(faltung.conv(x, w, padding="valid", **geometry), F.conv1d(x, w, **geometry))
    # Transposed, it is the adjoint of the "same" layer that takes input × stride.
    adjoint = faltung.conv_input_grad(x, w, (1, 2, size * stride), padding="same", **geometry)
    assert_close(faltung.conv(x, w, padding="same", transposed=True, **geometry), adjoint)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_results_keep_the_inputs_layout(rank, channels_last, randn, ran):
    x, w = randn(2, *[5] * rank, 4, dtype=torch.float64).movedim(-1, 1), randn(6, 4, *[2] * rank).double()
    x = (x if channels_last else x.contiguous()).requires_grad_()
    y = faltung.conv(x, w.requires_grad_())
    for result in (y, *torch.autograd.grad(y, (x, w), torch.ones_like(y))):
        assert result.stride() == dense_strides(result.shape, channels_last)
    problems = layer_problems(TensorSpec.of(x), TensorSpec.of(w), ran[0].problem.device)
    assert [plan.problem for plan in ran] == list(problems.values())
    assert faltung.conv(x.to("meta"), w.to("meta")).stride() == y.stride()


@pytest.mark.parametrize("transposed", [False, True])
def test_first_and_second_derivatives(transposed, randn):
    x, w, bias = (
        randn(*shape, dtype=torch.float64, grad=True) for shape in ((2, 2, 4, 3), (2, 1, 2, 2), (2,))
    )
    geometry = {"stride": (2, 1), "padding": [(1, 0), (-1, 1)], "groups": 2, "flip": True, "policy": GEMM}
    geometry["transposed"] = transposed
    dy = torch.randn_like(faltung.conv(x, w, **geometry)).requires_grad_()
    for function, tensors in (
        (lambda x, w, bias: faltung.conv(x, w, bias, **geometry), (x, w, bias)),
        (lambda dy, w: faltung.conv_input_grad(dy, w, list(x.shape), **geometry), (dy, w)),
        (lambda dy, x: faltung.conv_weight_grad(dy, x, w.shape, **geometry), (dy, x)),
    ):
        assert torch.autograd.gradcheck(function, tensors, fast_mode=True)
        assert torch.autograd.gradgradcheck(function, tensors, fast_mode=True)


def test_a_given_policy_replaces_the_enabled_one_also_in_backward(randn, ran):
    x, w = randn(1, 2, 6, grad=True), randn(2, 2, 3, grad=True)
    with faltung.enabled(force="torch", deny=["gemm"]):
        faltung.conv(x, w)
        y = faltung.conv(x, w, policy=GEMM)
    y.sum().backward()
    assert [plan.candidate.algorithm for plan in ran] == ["torch", "gemm", "gemm", "gemm"]


@pytest.mark.host
def test_a_repeated_call_is_not_checked_or_planned_again(monkeypatch):
    x, w = torch.ones(1, 2, 6), torch.ones(2, 2, 3)

    def call(x):
        return faltung.conv(x, w, padding=[(2, 0)], post_ops=[faltung.Sum(x), faltung.Activation("relu")])

    expected = call(x)
    monkeypatch.delattr("faltung.api.eager.prepare")
    assert_close(call(2 * x), 2 * expected)


def test_without_a_policy_the_environment_governs(randn, ran, monkeypatch):
    monkeypatch.setenv("FALTUNG_FORCE", "gemm")
    faltung.conv(randn(1, 2, 6), randn(2, 2, 3))
    assert ran[0].candidate.algorithm == "gemm"


def test_autocast_is_followed(randn, device):
    x, w, bias = randn(2, 8, 9, 9), randn(8, 8, 3, 3, grad=True), randn(8)
    with torch.autocast(device, torch.bfloat16):
        y, expected = faltung.conv(x, w, bias, padding=1), F.conv2d(x, w, bias, padding=1)
        assert faltung.conv(x.double(), w.double()).dtype == torch.float64
    assert_close(y, expected, rtol=2e-2, atol=0.1)
    assert torch.autograd.grad(y.sum(), w)[0].dtype == torch.float32


def test_the_output_may_be_changed_in_place(randn):
    x, w = randn(1, 2, 6, grad=True), randn(2, 2, 3)
    y = faltung.conv(x, w, policy=faltung.Policy(force="torch")).relu_()
    assert_close(torch.autograd.grad(y.sum(), x), torch.autograd.grad(F.conv1d(x, w).relu().sum(), x))


def test_tensors_whose_memory_is_not_their_values(randn):
    w = randn(2, 2, 3, dtype=torch.float64, grad=True)
    negated = torch.view_as_complex(randn(1, 2, 6, 2, dtype=torch.float64)).conj().imag
    y = faltung.conv(negated, w, policy=GEMM)
    assert_close(y, F.conv1d(negated, w))
    y.sgn().sum().backward()  # its gradient is a zero tensor with no memory
    assert not w.grad.any()


def test_explain_covers_each_pass_and_stats_counts_calls(randn):
    x, w = randn(1, 2, 6, dtype=torch.float64), randn(2, 2, 3, dtype=torch.float64)
    explanation = faltung.explain(x, w, None, 2, padding=1)
    assert list(explanation) == ["forward", "dgrad", "wgrad"]
    assert all(word in str(explanation) for word in ("forward", "dgrad", "wgrad", "gemm", "torch"))
    for _ in range(3):
        faltung.conv(x, w, policy=GEMM)
    assert [row.calls for row in faltung.stats()] == [3]


X, W = torch.ones(2, 4, 6, 6), torch.ones(8, 4, 3, 3)
BAD = [
    ({"x": [1.0]}, TypeError, "x must be a tensor, not list"),
    ({"x": X[0]}, ValueError, r"x must have 4 axes .* \(4, 6, 6\)"),
    ({"x": X[:, :3]}, ValueError, "has 3 channels, .* takes 4"),
    ({"x": X[:, :, :0]}, ValueError, r"only the batch may be empty, .* \(2, 4, 0, 6\)"),
    ({"x": X.long(), "w": W.long()}, TypeError, "x must be .* not torch.int64"),
    ({"x": X.to_sparse()}, ValueError, "x must be a strided tensor"),
    ({"w": W[0, 0]}, ValueError, r"w must have 3, 4 or 5 axes .* \(3, 3\)"),
    ({"w": W.half()}, TypeError, "w is torch.float16, .* torch.float32"),
    ({"w": W.to("meta")}, ValueError, "w is on meta, .* cpu"),
    ({"bias": torch.ones(4)}, ValueError, r"bias must have shape \(8,\), .* \(4,\)"),
    ({"bias": torch.ones(8).long()}, TypeError, "bias must be .* not torch.int64"),
    ({"stride": 0}, ValueError, "stride must be at least 1, not 0"),
    ({"stride": 1.0}, TypeError, "stride must be an int .* not 1.0"),
    ({"stride": (1, 2, 3)}, ValueError, r"stride must have one entry .* \(1, 2, 3\)"),
    ({"dilation": 4}, ValueError, r"too small .* dilation=\(4, 4\)"),
    ({"padding": "full"}, ValueError, "padding .* not 'full'"),
    ({"padding": [(1, 2, 3), 1]}, ValueError, r"padding .* \(1, 2, 3\)"),
    ({"groups": 3}, ValueError, "groups=3 must divide"),
    ({"output_padding": 1}, ValueError, "output_padding=1 needs transposed=True"),
    ({"w": W[:4], "transposed": True, "output_padding": 1}, ValueError, "output_padding=1 must be smaller"),
    ({"scale": torch.ones(3)}, ValueError, r"scale must have one value, or 8 .* \(3,\)"),
    ({"scale": "2"}, TypeError, "scale must be a number.* not '2'"),
    ({"post_ops": ["relu"]}, TypeError, "post_ops .* not 'relu'"),
    ({"post_ops": faltung.Activation("relu")}, TypeError, "post_ops must be a list"),
    ({"post_ops": [faltung.Sum(X)]}, ValueError, r"\(2, 4, 6, 6\) doesn't broadcast .* \(2, 8, 4, 4\)"),
    ({"out_dtype": torch.int64}, TypeError, "out_dtype .* not torch.int64"),
    ({"input_zero_point": 3}, ValueError, "input_zero_point=3 is for integers"),
    ({"output_zero_point": 3}, ValueError, "output_zero_point=3 is for integers"),
    ({"x": X.char(), "w": W.char(), "input_zero_point": 128}, ValueError, "input_zero_point=128 is outside"),
    (
        {"x": X.char(), "w": W.char(), "weight_zero_point": torch.ones(8)},
        TypeError,
        "weight_zero_point .*float32",
    ),
    ({"policy": {"search": "measure"}}, TypeError, "policy must be a faltung.Policy"),
]


@pytest.mark.host
@pytest.mark.parametrize(("arguments", "error", "message"), BAD, ids=[message for _, _, message in BAD])
def test_bad_arguments_are_named_with_their_values(arguments, error, message):
    with pytest.raises(error, match=message):
        faltung.conv(**{"x": X, "w": W} | arguments)


@pytest.mark.host
def test_bad_arguments_of_the_gradients():
    with pytest.raises(ValueError, match=r"dy must have .* \(2, 8, 4, 4\), not \(2, 4, 6, 6\)"):
        faltung.conv_input_grad(X, W, X.shape)
    with pytest.raises(TypeError, match="weight_shape must be a list or tuple of sizes, not 3"):
        faltung.conv_weight_grad(X, X, 3)
    with pytest.raises(TypeError, match="forward only"):
        faltung.conv_weight_grad(X.char(), X.char(), W.shape)
