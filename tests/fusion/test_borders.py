"""Padding by anything but zeros becomes the layer's own, and a strip for each padded axis."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map

import faltung
from faltung.fusion import borders
from faltung.fusion.graphs import value
from support import fusing
from support.fusing import maker, targets

MODES = {
    "reflect": {"mode": "reflect"},
    "replicate": {"mode": "replicate"},
    "circular": {"mode": "circular"},
    "constant": {"value": 1.5},
}
ALONE = "fused with nothing; channels-last"


@pytest.fixture
def at_any_size(monkeypatch):
    monkeypatch.setattr(borders, "FEWEST_BYTES", 0)
    monkeypatch.setattr(borders, "LARGEST_SHARE", 4)


def check(function, *tensors):
    """PyTorch's own padding has other strides in a graph than in eager mode, so those aren't compared."""
    fusing.check(lambda *given: tree_map(lambda y: y.contiguous(), function(*given)), *tensors)


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


@pytest.mark.parametrize("seed", range(24))
def test_a_generated_block_makes_no_padded_copy(seed, at_any_size, device, graphs, said):
    pick, rank, mode, new = random.Random(seed), seed % 3 + 1, list(MODES.values())[seed % 4], maker(device)
    pairs = [[pick.randrange(3), pick.randrange(3)] for _ in range(rank)]
    pairs[pick.randrange(rank)][0] = pick.randint(1, 2)
    amounts = [amount for pair in reversed(pairs) for amount in pair]
    kernel, stride, dilation = ([pick.randint(1, most) for _ in pairs] for most in (3, 2, 2))
    padding, groups = [0 if any(pair) else pick.randrange(2) for pair in pairs], pick.randint(1, 2)

    def convolve(x, w, bias):
        return getattr(F, f"conv{rank}d")(
            F.pad(x, amounts, **mode), w, bias, stride, padding, dilation, groups
        )

    def block(x, w, bias, residual):
        return (convolve(x, w, bias) + residual).tanh()

    x, w = channels_last(new(2, 4, *(pick.randint(7, 9) for _ in pairs))), new(6, 4 // groups, *kernel)
    shape = [size if pick.random() < 0.8 else 1 for size in convolve(x, w, None).shape]
    check(block, x, w, new(6), new(*shape))
    assert said() == ["fused with borders, sum, tanh"]
    whole, *strips = graphs[0].find_nodes(op="call_function", target=torch.ops.faltung.packed_conv.default)
    assert value(whole.args[0]).shape == x.shape and 1 <= len(strips) <= sum(map(any, pairs))
    # Each strip is written in place.
    assert targets(graphs[0]).count("aten.index_put_.default") == len(strips)


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_a_layers_own_mode_in_half_precision(mode, at_any_size, device, graphs, said):
    layers = [torch.nn.Conv2d(4, 4, 3, padding=1, padding_mode=mode) for _ in range(2)]
    model = torch.nn.Sequential(layers[0], torch.nn.ReLU(), layers[1]).to(device, torch.bfloat16)
    x = maker(device, torch.bfloat16)(2, 4, 8, 9)
    with torch.no_grad():
        with faltung.enabled():
            y = torch.compile(model)(x)
        exact = model.double()(x.double())
    # The first layer's input needs a channels-last copy anyway.
    assert said() == ["fused with borders", "fused with relu"]
    assert (y - exact).abs().max() <= 2 * torch.finfo(y.dtype).eps * exact.abs().max()


def reflected(x):
    return F.pad(x, (1, 1, 1, 1), mode="reflect")


STAYS = {
    "written by Inductor": lambda x, w: F.conv2d(reflected(x.sin()), w),
    "read twice": lambda x, w: (F.conv2d(padded := reflected(x), w), padded),
    "zeros outside it": lambda x, w: F.conv2d(reflected(x), w, padding=1),
    "cropped": lambda x, w: F.conv2d(F.pad(x, (2, -1, 0, 0), mode="replicate"), w),
    "transposed": lambda x, w: F.conv_transpose2d(reflected(x), w),
    "two modes": lambda x, w: F.conv2d(F.pad(reflected(x), (1, 1, 0, 0), mode="replicate"), w),
    "resized": lambda x, w: F.conv2d(F.interpolate(x, size=(9, 10)), w),
}


@pytest.mark.parametrize("case", STAYS)
def test_what_is_no_plain_border_stays(case, at_any_size, device, graphs, said):
    check(STAYS[case], channels_last(maker(device)(2, 4, 8, 8)), maker(device)(4, 4, 3, 3))
    assert said() == [ALONE]


@pytest.mark.parametrize(("size", "fewest", "fuses"), [(64, 0, True), (32, 0, False), (64, 2**17, False)])
def test_only_thin_borders_of_large_tensors_pay(size, fewest, fuses, device, graphs, said, monkeypatch):
    monkeypatch.setattr(borders, "FEWEST_BYTES", fewest)
    x, w = channels_last(maker(device)(1, 4, size, size)), maker(device)(4, 4, 3, 3)
    check(lambda x, w: F.conv2d(reflected(x), w), x, w)
    assert said() == ["fused with borders" if fuses else ALONE]


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_inductors_own_code(mode, at_any_size, device, said):
    def block(x, w):
        y = F.conv2d(x, w, padding=1).relu()
        return F.conv2d(F.pad(y, (1, 1, 2, 0), **MODES[mode]), w) + y

    with torch._inductor.config.patch(fx_graph_cache=False):
        check(block, maker(device)(2, 4, 8, 9), maker(device)(4, 4, 3, 3))
    assert said() == ["fused with borders, sum", "fused with relu"]
