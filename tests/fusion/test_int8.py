"""The operators that PyTorch's PT2E flow leaves round a convolution become one int8 call."""

import random

import pytest
import torch
import torch.ao.quantization.fx._decomposed  # it defines the operators
import torch.nn.functional as F
from torch.testing import assert_close

import faltung
from support.fusing import targets

Q = torch.ops.quantized_decomposed


def byte_range(dtype):
    return torch.iinfo(dtype).min, torch.iinfo(dtype).max


def generated(seed, device, activation=F.relu, narrow=False):
    pick, rank, by_channel = random.Random(seed), seed % 3 + 1, seed % 2
    dtype, out_dtype = (pick.choice([torch.int8, torch.uint8]) for _ in range(2))
    x_zero, y_zero = (byte_range(each)[0] + pick.randrange(100) for each in (dtype, out_dtype))
    stride, groups, has_residual = pick.randint(1, 2), pick.randint(1, 2), seed % 4 >= 2
    least, most = byte_range(out_dtype)

    def block(x, w, scales, zero_points, bias):
        x = Q.dequantize_per_tensor.default(x, 0.02, x_zero, *byte_range(dtype), dtype)
        if by_channel:
            w = Q.dequantize_per_channel.default(w, scales, zero_points, 0, -127, 127, torch.int8)
        else:
            w = Q.dequantize_per_tensor.default(w, 0.001, seed, -127, 127, torch.int8)
        y = getattr(F, f"conv{rank}d")(x, w, bias, stride, 1, 1, groups)
        y = activation(y + x[(..., *[slice(None, None, stride)] * rank)] if has_residual else y)
        return Q.quantize_per_tensor.default(y, 0.05, y_zero, least, most - 200 * narrow, out_dtype)

    x = torch.randint(*byte_range(dtype), (2, 8, *[5] * rank), dtype=dtype)
    w = torch.randint(-127, 127, (8, 8 // groups, *[3] * rank), dtype=torch.int8)
    tensors = x, w, 0.001 + torch.rand(8) / 1000, torch.randint(-3, 3, (8,)), torch.randn(8)
    return block, [tensor.to(device) for tensor in tensors], ["int8", *["sum"] * has_residual]


def assert_within_a_step(block, tensors):
    """Only a value that lies on the edge between two steps may round the other way."""
    with faltung.enabled():
        actual = torch.compile(block)(*tensors)
    expected = block(*tensors)
    assert_close(actual.int(), expected.int(), atol=1, rtol=0)
    assert (actual != expected).float().mean() < 0.01 and len(expected.unique()) > 10
    assert actual.dtype == expected.dtype and actual.stride() == expected.stride()
    assert [row.problem.is_integer for row in faltung.stats()] == [True]


@pytest.mark.parametrize("seed", range(8))
def test_a_generated_block_becomes_one_call(seed, device, graphs, said):
    name, activation = ("relu", F.relu) if seed < 6 else ("clipped_relu", lambda y: F.hardtanh(y, 0, 2))
    block, tensors, parts = generated(seed, device, activation)
    assert_within_a_step(block, tensors)
    assert said() == [f"fused with {', '.join(parts)}, {name}, quantise"]


@pytest.mark.parametrize(("name", "settings"), [("silu", {"activation": F.silu}), ("relu", {"narrow": True})])
def test_the_quantiser_stays_if_the_epilogue_cant_be_it(name, settings, device, graphs, said):
    assert_within_a_step(*generated(1, device, **settings)[:2])
    assert said() == [f"fused with int8, {name}"]


def test_a_quantised_residual_is_read_as_bytes(device, graphs):
    def block(x, w):
        x = Q.quantize_per_tensor.default(x, 0.02, 0, 0, 255, torch.uint8)
        x = Q.dequantize_per_tensor.default(x, 0.02, 0, 0, 255, torch.uint8)
        y = F.conv1d(x, Q.dequantize_per_tensor.default(w, 0.001, 0, -127, 127, torch.int8), padding=1)
        return Q.quantize_per_tensor.default(y + x, 0.03, 3, -128, 127, torch.int8)

    w = torch.randint(-127, 127, (8, 8, 3), dtype=torch.int8, device=device)
    assert_within_a_step(block, [torch.randn(2, 8, 40, device=device), w])
    (row,) = faltung.stats()
    assert [step.tensor.dtype for step in row.problem.epilogue.sums] == [torch.uint8]


def test_a_residual_from_another_layer_is_read_as_bytes(device, graphs):
    def layer(x, w):
        x = Q.dequantize_per_tensor.default(x, 0.02, 0, -128, 127, torch.int8)
        return F.conv1d(x, Q.dequantize_per_tensor.default(w, 0.001, 0, -127, 127, torch.int8))

    def block(x, w):
        y = layer(x, w)
        skipped = Q.quantize_per_tensor.default(layer(x, w.flip(0)), 0.01, 0, -128, 127, torch.int8)
        y += Q.dequantize_per_tensor.default(skipped, 0.01, 0, -128, 127, torch.int8)
        return Q.quantize_per_tensor.default(y, 0.03, 0, -128, 127, torch.int8)

    x, w = (
        torch.randint(-127, 127, shape, dtype=torch.int8, device=device) for shape in ((2, 8, 40), (8, 8, 1))
    )
    with faltung.enabled():
        actual = torch.compile(block)(x, w)
    assert_close(actual.int(), block(x, w).int(), atol=1, rtol=0)
    assert not any("quantize" in target for target in targets(graphs[0]))


PICKING = {
    "pool": lambda x, y: F.max_pool2d(x, 3, 2, 1),
    "cat": lambda x, y: torch.cat([x, y], 2),
    "view": lambda x, y: x.view(2, 8, 4, 16),
}


@pytest.mark.parametrize(("name", "scale"), [*((name, 0.02) for name in PICKING), ("cat", 0.03)])
def test_steps_that_only_pick_values_stay_in_bytes(name, scale, device, graphs):
    def through_bytes(x, scale):
        x = Q.quantize_per_tensor.default(x, scale, 100, 0, 255, torch.uint8)
        return Q.dequantize_per_tensor.default(x, scale, 100, 0, 255, torch.uint8)

    def block(x, w):
        picked = PICKING[name](through_bytes(x, 0.02), through_bytes(-x, 0.02))
        w = Q.dequantize_per_tensor.default(w, 0.001, 0, -127, 127, torch.int8)
        y = F.conv2d(through_bytes(picked, scale), w)
        return Q.quantize_per_tensor.default(y, 0.03, 3, -128, 127, torch.int8)

    w = torch.randint(-127, 127, (8, 8, 3, 3), dtype=torch.int8, device=device)
    assert_within_a_step(block, [torch.randn(2, 8, 8, 8, device=device), w])
    assert any("dequantize" in target for target in targets(graphs[0])) == (scale != 0.02)


class Quantized(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        self.register_buffer("w", torch.randint(-127, 127, (8, 8, 3), dtype=torch.int8, device=device))
        self.register_buffer("scales", 0.001 + torch.rand(8, device=device) / 1000)
        self.register_buffer("zero_points", torch.zeros(8, dtype=torch.int64, device=device))

    def forward(self, x):
        w = Q.dequantize_per_channel.default(self.w, self.scales, self.zero_points, 0, -127, 127, torch.int8)
        return F.conv1d(Q.dequantize_per_tensor.default(x, 0.02, 0, -128, 127, torch.int8), w)


@pytest.mark.parametrize("change", ["written", "loaded", "replaced", "another model"])
def test_zero_points_are_dropped_only_while_they_are_zero(change, device, graphs):
    model, x = Quantized(device), torch.randint(-128, 127, (2, 8, 9), dtype=torch.int8, device=device)
    compiled, ones = torch.compile(lambda model, x: model(x)), torch.ones_like(model.zero_points)

    def check():
        expected = model(x)
        with faltung.enabled():
            assert_close(compiled(model, x), expected, atol=1e-4, rtol=1e-4)

    check()
    check()
    if change == "written":
        model.zero_points[3] = 5
    elif change == "loaded":
        model.load_state_dict({"zero_points": ones}, strict=False)
    else:
        model = Quantized(device) if change == "another model" else model
        model.zero_points = ones
    check()
    assert [row.problem.epilogue.weight_zero_point for row in faltung.stats()] == [None, "channel"]
    assert len(graphs) == 2


@pytest.mark.slow
def test_inductor_lowers_a_weight_that_no_convolution_takes(device):
    class Beside(Quantized):
        def forward(self, x):
            w = Q.dequantize_per_channel.default(
                self.w, self.scales, self.zero_points, 0, -127, 127, torch.int8
            )
            return super().forward(x), w

    model, x = Beside(device), torch.randint(-128, 127, (2, 8, 9), dtype=torch.int8, device=device)
    expected = model(x)
    with faltung.enabled():
        assert_close(torch.compile(model)(x), expected, atol=1e-4, rtol=1e-4)
