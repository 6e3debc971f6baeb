"""Integer convolutions give their true value or an error."""

import pytest
import torch

import faltung
from support.memory import peak_bytes

pytestmark = pytest.mark.host
FITTING = 33025  # products of 255 by 255


def filled(channels, value=255, dtype=torch.uint8):
    return torch.full((1, channels, 1), value, dtype=dtype)


@pytest.mark.parametrize("out_dtype", [torch.int32, torch.float32])
def test_a_sum_that_would_wrap_raises(out_dtype):
    fitting, too_long = filled(FITTING), filled(FITTING + 1)
    assert faltung.conv(fitting, fitting, out_dtype=out_dtype) == torch.tensor(FITTING * 255**2).to(out_dtype)
    with pytest.raises(OverflowError, match="don't fit in int32"):
        faltung.conv(too_long, too_long, out_dtype=out_dtype)


def test_each_call_of_a_long_layer_is_judged_by_its_true_sums():
    x, small = filled(FITTING + 1), filled(FITTING + 1, 3)
    assert faltung.conv(x, small).item() == (FITTING + 1) * 255 * 3
    one_less = x.clone()
    one_less[0, 0] = 0
    assert faltung.conv(x, one_less).item() == FITTING * 255**2
    with pytest.raises(OverflowError):
        faltung.conv(x, x)


def test_zero_points_transposed_layers_and_compiled_graphs_are_covered():
    x = filled(FITTING + 1, -128, torch.int8)

    def negative(x):
        w = x.transpose(0, 1).bitwise_not()
        return faltung.conv(x, w, transposed=True, input_zero_point=127, weight_zero_point=[-128])

    for function in (negative, torch.compile(negative, backend="aot_eager", fullgraph=True)):
        with pytest.raises(OverflowError):
            function(x)
    assert negative(x[:, 1:]).item() == -FITTING * 255**2


def test_a_bias_counts_towards_its_own_channel():
    x, w = filled(1, 10), torch.tensor([[[10]], [[0]]], dtype=torch.uint8)
    bias = torch.tensor([2**31 - 101, 2**31 - 1], dtype=torch.int32)
    assert faltung.conv(x, w, bias).flatten().tolist() == [2**31 - 1] * 2
    with pytest.raises(OverflowError):
        faltung.conv(x, w, bias.flip(0), scale=0.5)


def test_finding_out_keeps_to_the_limit():
    x = torch.randint(0, 256, (1, FITTING, 4), dtype=torch.uint8)
    w, policy = x[..., :2].contiguous(), faltung.Policy(workspace_limit="256KiB", search="heuristic")
    expected = torch.conv1d(x.double(), w.double()).int()
    assert torch.equal(faltung.conv(x, w, policy=policy), expected)
    assert peak_bytes(lambda: faltung.conv(x, w, policy=policy), "cpu") <= 2**18 + expected.nbytes


@pytest.mark.parametrize(
    "zero_points",
    [torch.tensor([0, 256], dtype=torch.int32), torch.tensor([-1, 0], dtype=torch.int8), torch.tensor(2**32)],
    ids=["int32", "int8", "int64"],
)
def test_a_tensor_of_zero_points_is_checked_like_a_list(zero_points):
    x, w = filled(1), filled(2).transpose(0, 1)
    errors = []
    for given in (zero_points, zero_points.tolist()):
        with pytest.raises(ValueError, match="outside the range of w") as error:
            faltung.conv(x, w, weight_zero_point=given)
        errors.append(str(error.value))
    assert errors[0] == errors[1]


def test_zero_points_are_checked_again_once_they_change_and_in_compiled_graphs():
    def convolve(zero_points):
        return faltung.conv(filled(1, 2), filled(1), weight_zero_point=zero_points)

    compiled = torch.compile(convolve, backend="aot_eager", fullgraph=True)
    for function, error in ((convolve, ValueError), (compiled, RuntimeError)):
        zero_points = torch.tensor([250], dtype=torch.int32)
        assert [function(zero_points).item() for _ in range(2)] == [10, 10]
        with pytest.raises(error, match="outside the range of w"):
            function(zero_points.add_(6))
