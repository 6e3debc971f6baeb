"""Each rewrite fires where it should, and gives eager mode's values, gradients and strides."""

import random

import pytest
import torch
import torch.nn.functional as F

import faltung
from support.fusing import check, maker, targets

CONVOLVE = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}
TRANSPOSED = {1: F.conv_transpose1d, 2: F.conv_transpose2d, 3: F.conv_transpose3d}
ACTIVATIONS = {
    "relu": F.relu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "clipped_relu": lambda y: F.hardtanh(y, 0, 1.5),
    "leaky_relu": lambda y: F.leaky_relu(y, 0.3),
    "elu": lambda y: F.elu(y, 0.7),
    "silu": F.silu,
    "gelu": F.gelu,
}
ALONE = "fused with nothing; channels-last"


def generated(seed, device, grad):
    """A block, its tensors, and what its convolution should be fused with in inference."""
    pick, rank, new = random.Random(seed), seed % 3 + 1, maker(device, grad=grad)
    before = ["padding", "upsampling", None, "transposed"][seed % 4]
    groups, kernel = pick.choice([1, 1, 2]), [pick.randint(1, 3) for _ in range(rank)]
    settings = {"groups": groups, "padding": [pick.randrange(size) for size in kernel]}
    if before != "upsampling":
        settings |= {name: [pick.randint(1, 2) for _ in kernel] for name in ("stride", "dilation")}
    if before == "transposed":
        settings["output_padding"] = [pick.randrange(stride) for stride in settings["stride"]]
    amounts = [1 + pick.randrange(2), *(pick.randrange(3) for _ in range(2 * pick.randint(1, rank) - 1))]
    factors = [float(pick.choice([2, 3, 4][: 4 - rank])), *(float(pick.randint(1, 2)) for _ in kernel[1:])]
    mode, activation = pick.choice(["nearest", "nearest-exact"]), list(ACTIVATIONS)[seed % len(ACTIVATIONS)]
    has_bias, has_norm, has_residual, has_scale = (pick.random() < 0.6 for _ in range(4))

    def convolve(x, w, bias):
        if before == "padding":
            x = F.pad(x, amounts)
        elif before == "upsampling":
            x = F.interpolate(x, scale_factor=factors, mode=mode)
        return (TRANSPOSED if before == "transposed" else CONVOLVE)[rank](x, w, bias, **settings)

    def block(x, w, bias, mean, variance, gamma, beta, residual):
        y = convolve(x, w, bias if has_bias else None)
        y = F.batch_norm(y, mean, variance, gamma, beta) if has_norm else y
        y = torch.sub(y, residual, alpha=0.5) if has_residual else y
        return ACTIVATIONS[activation](y / 3 if has_scale else y)

    x = new(pick.randint(1, 2), 4, *(pick.randint(5, 6) for _ in kernel))
    w = new(4, 6 // groups, *kernel) if before == "transposed" else new(6, 4 // groups, *kernel)
    shape = [size if pick.random() < 0.8 else 1 for size in convolve(x, w, None).shape]
    gamma = (new(6).detach() * torch.arange(6, device=device)).requires_grad_(grad)  # one of them is 0
    tensors = x, w, new(6), new(6).detach(), new(6).detach().exp(), gamma, new(6), new(*shape)
    parts = [before] * (before in ("padding", "upsampling")) + ["sum", "scale", "scale", "sum"] * has_norm
    return block, tensors, [*parts, *["sum"] * has_residual, *["scale"] * has_scale, activation]


@pytest.mark.parametrize("seed", range(24))
def test_a_generated_block_becomes_one_call(seed, device, graphs, said):
    block, tensors, parts = generated(seed, device, grad=False)
    check(block, *tensors)
    assert said() == [f"fused with {', '.join(parts)}"]
    assert "aten.convolution.default" not in targets(graphs[0])


@pytest.mark.parametrize("seed", range(100, 108))
def test_a_generated_block_trains(seed, device, graphs):
    block, tensors, _ = generated(seed, device, grad=True)
    check(block, *tensors)
    forward, backward = (
        [name for name in targets(graph) if "conv" in name.replace("convert", "")] for graph in graphs
    )
    assert (forward, backward) == (["faltung.packed_conv.default"], ["faltung.packed_conv_backward.default"])


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_half_precision_fuses_through_inductors_casts(name, device, graphs, said):
    new = maker(device, torch.bfloat16)

    def block(x, w, bias, mean, variance):
        return ACTIVATIONS[name](F.batch_norm(F.conv1d(x, w, bias, padding=1), mean, variance) + x)

    tensors = new(2, 8, 9), new(8, 8, 3) / 8, new(8), new(8), new(8).exp()
    exact = block(*(tensor.double() for tensor in tensors))
    with faltung.enabled():
        y = torch.compile(block)(*tensors)
    assert said() == [f"fused with sum, scale, sum, {name}"]
    assert y.dtype == torch.bfloat16 and (y - exact).norm() <= (block(*tensors) - exact).norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_upsampling_in_float32_keeps_a_cast_that_rounds(dtype, device, graphs, said):
    """With one tap of 1, the layer is exact."""

    def block(x, w):
        return F.conv1d(F.interpolate(x.float(), scale_factor=2).to(dtype), w)

    x, w = maker(device, dtype)(2, 1, 9) / 3, torch.ones(1, 1, 1, dtype=dtype, device=device)
    with faltung.enabled():
        assert torch.equal(torch.compile(block)(x, w), block(x, w))
    assert said() == ["fused with upsampling"]


def conv(x, w):
    return F.conv2d(x, w, padding=1)


# Each takes x, w and a vector v. Beside it is what the log says.
LIMITS = {
    "read twice": (lambda x, w, v: ((y := conv(x, w)).relu(), y), [ALONE]),
    "read halfway": (lambda x, w, v: ((y := conv(x, w) + x).relu(), y), ["fused with sum"]),
    "inner step read": (lambda x, w, v: ((y := conv(x, w)) * (s := y.sigmoid()), s), [ALONE]),
    "added to itself": (lambda x, w, v: (y := conv(x, w)) + y, [ALONE]),
    "subtrahend": (lambda x, w, v: x - conv(x, w), [ALONE]),
    "scaled addend": (lambda x, w, v: torch.add(x, conv(x, w), alpha=2), [ALONE]),
    "broadcast itself": (lambda x, w, v: conv(x[:1], w) + x, [ALONE]),
    "scale along a row": (lambda x, w, v: conv(x, w) * v, [ALONE]),
    "sum along a row": (lambda x, w, v: conv(x, w) + v, ["fused with sum"]),
    "shift after a scale": (lambda x, w, v: conv(x, w) * 2 + v[:, None, None], ["fused with scale, sum"]),
    "two activations": (lambda x, w, v: (conv(x, w).relu() + x).tanh(), ["fused with relu, sum, tanh"]),
    "other floor": (lambda x, w, v: F.hardtanh(conv(x, w), -1, 1), [ALONE]),
    "filled with ones": (lambda x, w, v: conv(F.pad(x, (1, 1), value=1.0), w), [ALONE]),
    "cropped": (lambda x, w, v: conv(F.pad(x, (2, -1)), w), [ALONE]),
    "padded channels": (lambda x, w, v: conv(F.pad(x[:, 1:], (1, 0, 0, 0, 1, 0)), w), [ALONE]),
    "reflected": (lambda x, w, v: conv(F.pad(x, (2, 2, 2, 2), mode="reflect"), w), [ALONE]),
    "uneven upsampling": (lambda x, w, v: conv(F.interpolate(x, scale_factor=2.5), w), [ALONE]),
    "two layers": (lambda x, w, v: conv(x, w) + conv(x.sin(), w), ["fused with sum", ALONE]),
}
LEFT = "what follows stays in the elementwise kernel that reads it"
LIMITS |= {
    "scale after relu": (lambda x, w, v: conv(x, w).relu() * -2, [LEFT, ALONE]),
    "vector after a sum": (lambda x, w, v: (conv(x, w) + x) * v[:, None, None], [LEFT, ALONE]),
}


@pytest.mark.parametrize("case", LIMITS)
def test_a_rewrite_stops_where_it_must(case, device, graphs, said):
    new, (function, expected) = maker(device), LIMITS[case]
    check(function, new(2, 4, 4, 4), new(4, 4, 3, 3), new(4))
    assert said() == expected


def test_a_bias_gradient_that_was_split_off_joins_the_weights(device, graphs, said):
    def gradients(dy, x, w):
        settings = [1, 1], [1, 1], [1, 1], False, [0, 0], 1, [True, True, False]
        of_bias = dy.sum([0, 2, 3]).exp()
        dx, dw, _ = torch.ops.aten.convolution_backward(dy, x, w, None, *settings)
        return dx, dw, of_bias, dy.sum([0, 1, 2]), conv(x, w)

    new = maker(device)
    check(gradients, new(2, 4, 4, 4), new(2, 4, 4, 4), new(4, 4, 3, 3))
    assert "fused with the bias gradient" in said()
    assert targets(graphs[0]).count("aten.sum.dim_IntList") == 1


def test_a_sum_that_the_gradients_depend_on_stays(device, graphs, said):
    def gradients(dy, x, w):
        settings = [1, 1], [1, 1], [1, 1], False, [0, 0], 1, [False, True, False]
        x = x * dy.sum([0, 2, 3])[:, None, None]
        return torch.ops.aten.convolution_backward(dy, x, w, None, *settings)[1]

    new = maker(device)
    check(gradients, new(2, 4, 4, 4), new(2, 4, 4, 4), new(4, 4, 3, 3))
    assert said() == [ALONE]


@pytest.mark.parametrize(
    ("dtype", "size", "sums"), [(torch.float64, 8, 0), (torch.float64, 2, 1), (torch.float16, 8, 1)], ids=str
)
def test_batch_norm_goes_into_weights_that_are_small_and_not_float16(dtype, size, sums, device, graphs):
    def block(x, w, bias, mean, variance, beta):
        return F.batch_norm(F.conv2d(x, w, bias, padding=1), mean, variance, variance - 1, beta).relu()

    new = maker(device, dtype)
    tensors = new(1, 4, size, size), new(4, 4, 3, 3), new(4), new(4), new(4).exp(), new(4)
    with faltung.enabled():
        y = torch.compile(block)(*tensors)
    exact = block(*(tensor.double() for tensor in tensors))
    assert (y - exact).norm() <= 8 * torch.finfo(dtype).eps * exact.norm()
    (call,) = graphs[0].find_nodes(op="call_function", target=torch.ops.faltung.packed_conv.default)
    assert (call.args[3] is not None, len(call.args[5])) == (bool(sums), sums)


@pytest.mark.parametrize("learns", [False, True], ids=["frozen", "learning"])
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("convolve", [CONVOLVE, TRANSPOSED], ids=["plain", "transposed"])
def test_an_input_gradient_takes_the_sum_with_another(convolve, rank, learns, device, graphs, said):
    def block(x, w):
        return convolve[rank](x, w, stride=2, padding=1, groups=2), x.sin()

    check(block, maker(device, grad=True)(2, 4, *[6] * rank), maker(device, grad=learns)(4, 2, *[3] * rank))
    assert "its input gradient is fused with sum" in said()
    assert "aten.add.Tensor" not in targets(graphs[1])
    assert ("faltung.packed_conv_backward.default" in targets(graphs[1])) == learns
