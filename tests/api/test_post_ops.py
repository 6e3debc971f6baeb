"""Scales, post-ops and int8 through `conv`."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import faltung
from faltung import Activation, Sum
from support.reference import ACTIVATIONS

ALPHAS = {"leaky_relu": 0.2, "clipped_relu": 2.0, "elu": 1.5}


def unfused(y, scale, post_ops):
    y = y * (scale.view(-1, 1) if torch.is_tensor(scale) else scale)
    for step in post_ops:
        y = y + step.scale * step.tensor if isinstance(step, Sum) else ACTIVATIONS[step.name](y, step.alpha)
    return y


def two_derivatives(y, tensors):
    first = torch.autograd.grad(y.sin().sum(), tensors, create_graph=True)
    return y, first, torch.autograd.grad(sum(gradient.square().sum() for gradient in first), tensors)


def compare(tensors, scale, post_ops, transposed=False):
    x, w, bias = tensors[:3]
    plain = (F.conv_transpose1d if transposed else F.conv1d)(x, w, bias, padding=1)
    fused = faltung.conv(x, w, bias, padding=1, transposed=transposed, scale=scale, post_ops=post_ops)
    assert_close(two_derivatives(fused, tensors), two_derivatives(unfused(plain, scale, post_ops), tensors))


def leaves(*shapes, device="cpu"):
    return [torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True) for shape in shapes]


LAYER = ((2, 3, 7), (3, 3, 3), (3,))


@pytest.mark.host
@pytest.mark.parametrize("last", [True, False], ids=["after a sum", "before a sum"])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_each_activation_and_its_derivatives(name, last):
    tensors = leaves(*LAYER, (2, 3, 7))
    post_ops = [Sum(tensors[3], -0.5), Activation(name, ALPHAS.get(name))]
    compare(tensors, 0.75, post_ops if last else post_ops[::-1])


@pytest.mark.host
@pytest.mark.parametrize("step", [("leaky_relu", -0.5), ("elu", -1.0), ("clipped_relu", 0.3)])
def test_activations_whose_output_does_not_give_their_slope(step):
    compare(leaves(*LAYER), 1.0, [Activation(*step)])


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("scale_shape", [(3,), ()], ids=["per channel", "one value"])
def test_a_tensor_scale_and_broadcast_sums_get_gradients(scale_shape, transposed, device):
    tensors = leaves(*LAYER, scale_shape, (3, 1), (2, 1, 7), device=device)
    post_ops = [Sum(tensors[4]), Activation("tanh"), Sum(tensors[5], 2), Activation("relu")]
    compare(tensors, tensors[3], post_ops, transposed)


def test_default_alphas_and_a_list_of_scales(randn):
    x, w = (randn(*shape, dtype=torch.float64) for shape in LAYER[:2])
    post_ops = [Activation("elu"), Activation("leaky_relu"), Sum(w.new_ones(())), Activation("clipped_relu")]
    expected = F.relu6(F.leaky_relu(F.elu(F.conv1d(x, w) * x.new_tensor([[1], [2], [3.5]]))) + 1)
    assert_close(faltung.conv(x, w, scale=[1, 2, 3.5], post_ops=post_ops), expected)


def test_backward_after_a_last_relu_does_not_convolve_again(randn, passes):
    x, w = (randn(*shape, dtype=torch.bfloat16, grad=True) for shape in LAYER[:2])
    residual = randn(2, 3, 5, grad=True)
    y = faltung.conv(x, w, post_ops=[Sum(residual), Activation("relu")])
    y.sum().backward()
    assert passes() == ["forward", "dgrad", "wgrad"]
    assert_close(residual.grad, (y > 0).float())


def test_a_wider_output_and_a_float32_bias(randn):
    x, w = (randn(*shape, dtype=torch.bfloat16, grad=True) for shape in LAYER[:2])
    bias = randn(3, grad=True)
    y = faltung.conv(x, w, bias, out_dtype=torch.float32, post_ops=[Activation("gelu")])
    expected = F.gelu(F.conv1d(x.float(), w.float(), bias))
    actual, expected = ((out, torch.autograd.grad(out.sum(), (x, w, bias))) for out in (y, expected))
    assert_close(actual, expected, rtol=2e-2, atol=0.1)


def test_values_may_change_between_calls_of_one_plan(randn):
    x, w, residual = (randn(*shape, dtype=torch.float64) for shape in (*LAYER[:2], (2, 3, 5)))
    for scale, sum_scale in ((1, 1), (2, 1), (3, 2), (1, 0.5), (1, 1)):
        actual = faltung.conv(x, w, scale=scale, post_ops=[Sum(residual, sum_scale)])
        assert_close(actual, scale * F.conv1d(x, w) + sum_scale * residual)


@pytest.mark.host
@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Activation("swish"), ValueError, "one of relu, .* not 'swish'"),
        (lambda: Activation("relu", 0.1), ValueError, "relu takes no alpha, .*0.1"),
        (lambda: Activation("clipped_relu", -1), ValueError, "alpha=-1"),
        (lambda: Activation("elu", "1"), TypeError, "alpha must be a number, not '1'"),
        (lambda: Sum(1.0), TypeError, "must be a tensor, not float"),
        (lambda: Sum(torch.ones(1), torch.ones(1)), TypeError, "scale must be a number"),
    ],
)
def test_bad_post_ops(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.fixture
def integers(device):
    x = torch.randint(0, 256, (2, 4, 6, 6), dtype=torch.uint8, device=device)
    return x, torch.randint(-128, 128, (4, 4, 3, 3), dtype=torch.int8, device=device)


@pytest.mark.parametrize("transposed", [False, True])
def test_integer_sums_are_exact_and_padding_is_the_zero_point(transposed, integers, device):
    x, w = integers
    zero_points = torch.tensor([3, -7, 0, 100], dtype=torch.int8, device=device)
    bias = torch.tensor([2**30, -5, 0, 1], dtype=torch.int32, device=device)
    centred = w.double() - zero_points.view((1, 4, 1, 1) if transposed else (4, 1, 1, 1))
    function = F.conv_transpose2d if transposed else F.conv2d
    expected = function(x.double() - 200, centred, bias.double(), padding=1).round().int()
    actual = faltung.conv(
        x, w, bias, padding=1, transposed=transposed, input_zero_point=200, weight_zero_point=zero_points
    )
    assert_close(actual, expected, rtol=0, atol=0)


def test_an_integer_output_rounds_half_to_even_then_moves_and_saturates(device):
    x = torch.tensor([[[1, 3, 5, -1, -3, 127, -128]]], dtype=torch.int8, device=device)
    residual = x.new_tensor([0, 0, 0, 0, 0, 127, 0])
    y = faltung.conv(
        x, x[..., :1], scale=0.5, post_ops=[Sum(residual, 2)], out_dtype=torch.uint8, output_zero_point=11
    )
    assert (y.dtype, y.flatten().tolist()) == (torch.uint8, [11, 13, 13, 11, 9, 255, 0])


@pytest.mark.host
def test_the_default_dtype_of_an_integer_convolution():
    x = torch.ones(1, 1, 3, dtype=torch.int8)
    for arguments, dtype, value in (
        ({}, torch.int32, 3),
        ({"bias": torch.ones(1, dtype=torch.int32), "weight_zero_point": -1}, torch.int32, 7),
        ({"bias": torch.full((1,), 0.5)}, torch.float32, 3.5),
        ({"scale": 1.0}, torch.float32, 3),
        ({"post_ops": [Activation("clipped_relu", 2.5)]}, torch.float32, 2.5),
    ):
        y = faltung.conv(x, x, **arguments)
        assert (y.dtype, y.item()) == (dtype, value)


@pytest.mark.host
def test_integers_have_no_gradient():
    x, learned = torch.ones(1, 1, 3, dtype=torch.int8), torch.ones(1, requires_grad=True)
    with pytest.raises(RuntimeError, match=r"scale requires a gradient, .* forward only"):
        faltung.conv(x, x, scale=learned)
    with pytest.raises(RuntimeError, match=r"bias requires a gradient, .* to torch\.int8 is forward only"):
        faltung.conv(x.float(), x.float(), learned, out_dtype=torch.int8)
    with torch.no_grad():
        assert faltung.conv(x, x, scale=learned).item() == 3
    assert list(faltung.explain(x, x)) == ["forward"]


@pytest.mark.host
def test_a_repeated_call_sees_changed_tensors_and_new_wishes_for_gradients():
    x, zero_point, scale = torch.full((1, 1, 1), 5, dtype=torch.int8), torch.tensor(1), torch.ones(1)
    for expected in (20, 30):
        assert faltung.conv(x, x, input_zero_point=zero_point, scale=scale).item() == expected
        zero_point += 1
        scale *= 2
    assert faltung.conv(x, x, scale=scale).item() == 100
    with pytest.raises(RuntimeError, match="forward only"):
        faltung.conv(x, x, scale=scale.requires_grad_())
