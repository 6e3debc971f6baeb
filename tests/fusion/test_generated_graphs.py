"""Seeded graphs in which the rewrites meet: shared weights, branches, and results that are also outputs."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import faltung
from faltung.fusion import borders, parameters
from support.fusing import maker, step, targets

PADDINGS = [{"mode": "reflect"}, {"mode": "replicate"}, {"mode": "circular"}, {"value": 0.5}]


def steps(rank, pick):
    """Each takes two images, a weight and a vector, and gives an image of the same shape."""
    convolve, before, padding = getattr(F, f"conv{rank}d"), pick.randrange(3), pick.choice(PADDINGS)
    mode, causal = pick.choice(["nearest", ["linear", "bilinear", "trilinear"][rank - 1]]), (0, 1, 1)[:rank]
    return [
        lambda x, y, w, v: convolve(x, w, v, padding=1),
        lambda x, y, w, v: convolve(F.pad(x, (before, 2 - before) * rank, **padding), w),
        lambda x, y, w, v: convolve(F.interpolate(x, scale_factor=2, mode=mode), w, None, 2, 1),
        lambda x, y, w, v: convolve(torch.cat([y[:, :, -2:], x], 2), w, padding=causal),
        lambda x, y, w, v: 2 * (x + y),
        lambda x, y, w, v: (x * v.view(-1, *[1] * rank)).tanh(),
        lambda x, y, w, v: F.batch_norm(x, v.detach(), v.detach().exp(), v, v),
    ]


@pytest.mark.parametrize("seed", range(12))
def test_a_generated_graph_gives_eager_values_and_gradients(seed, device, graphs, monkeypatch):
    monkeypatch.setattr(parameters, "LARGEST_SHARE", 100)
    monkeypatch.setattr(borders, "LARGEST_SHARE", 4)
    monkeypatch.setattr(borders, "FEWEST_BYTES", 0)
    pick, rank, new = random.Random(seed), seed % 3 + 1, maker(device, grad=seed % 2 == 1)
    functions = [*(pick.choice(steps(rank, pick)) for _ in range(pick.randint(3, 6))), steps(rank, pick)[0]]
    plan = [(each, pick.randrange(2 + i), pick.randrange(3)) for i, each in enumerate(functions)]
    shown = pick.randrange(2, 2 + len(plan))

    def graph(x, y, first, second, vector):
        images, weights = [x, y], [first / 5, second / 5, first * second / 5]
        for function, other, weight in plan:
            images.append(function(images[-1], images[other], weights[weight], vector))
        return images[-1], images[shown] + 1

    size = [pick.randint(6, 8) for _ in range(rank)]
    images = new(2, 3, *size), new(2, *size, 3).movedim(-1, 1)
    tensors = *images, new(3, 3, *[3] * rank), new(3, 3, *[3] * rank), new(3)
    with faltung.enabled():
        actual = step(torch.compile(graph), tensors)
    assert_close(actual, step(graph, tensors))
    assert not any("aten.convolution" in target for each in graphs for target in targets(each))
