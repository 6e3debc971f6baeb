"""The small kernels that prepare parameters, and finish their gradients, are launched together."""

import pytest
import torch
import torch.nn.functional as F

from faltung.fusion import parameters
from support.fusing import check, maker


@pytest.fixture
def ample(monkeypatch):
    monkeypatch.setattr(parameters, "LARGEST_SHARE", 100)


def batches(graph):
    return [len(node.args[0]) for node in graph.nodes if "_foreach_mul" in str(node.target)]


def chain(x, *weights):
    for w in weights:
        x = F.conv2d(x, w, padding="same").tanh()
    return x


def operands(new):
    x = new(2, 4, 6, 6).detach().contiguous(memory_format=torch.channels_last)
    return x, new(5, 4, 3, 3) / 4, new(7, 5, 5, 3) / 4, new(3, 7, 3, 3) / 4


@pytest.mark.parametrize("grad", [False, True], ids=["inference", "training"])
def test_layout_copies_share_a_kernel(grad, ample, device, graphs):
    check(chain, *operands(maker(device, grad=grad)))
    assert [batches(graph) for graph in graphs] == [[3]] * (1 + grad)


def test_folded_batch_norms_share_a_kernel(ample, device, graphs):
    def normed(x, w, mean, variance):
        for shift in (1, 2, 3):
            x = F.batch_norm(F.conv2d(x, w * shift, padding=1), mean, variance + shift).relu()
        return x

    new = maker(device)
    check(normed, operands(new)[0], new(4, 4, 3, 3), new(4), new(4).exp())
    assert batches(graphs[0]) == [9]  # each layer has a weight, a bias and a scale


def test_a_batch_adds_little_memory(device, graphs):
    """The image and a result take 256 KiB, which leaves room for seven of these weights."""
    new = maker(device)
    x = new(1, 4, 64, 64).contiguous(memory_format=torch.channels_last)
    check(chain, x, *(new(4, 4, 3, 3) / 4 for _ in range(10)))
    assert batches(graphs[0]) == [7, 3]


def test_a_deep_model_gets_several_kernels(ample, device, graphs):
    new = maker(device, grad=True)
    check(chain, operands(new)[0], *(new(4, 4, 3, 3) / 4 for _ in range(parameters.MOST_TENSORS + 2)))
    assert [batches(graph) for graph in graphs] == [[parameters.MOST_TENSORS, 2]] * 2


def test_a_tensor_that_another_is_made_from_stays_out(ample, device, graphs):
    def block(x, w, bias):
        first = bias.exp()
        return F.conv2d(F.conv2d(x, w, first).tanh(), w, first + 1)

    new = maker(device)
    check(block, operands(new)[0], new(4, 4, 3, 3), new(4))
    assert batches(graphs[0]) == [2]


def test_a_weight_that_the_graph_overwrites(ample, device, graphs):
    def block(x, w, other):
        y = F.conv2d(x, w).tanh()
        w.mul_(2)
        return F.conv2d(F.conv2d(y, w, padding=1).tanh(), other)

    new = maker(device)
    check(block, operands(new)[0], new(4, 4, 3, 3), new(4, 4, 3, 3))
    assert batches(graphs[0]) == [3]


@pytest.mark.slow
def test_inductors_own_code(ample, device):
    with torch._inductor.config.patch(fx_graph_cache=False):
        check(chain, *operands(maker(device, grad=True)))


def test_a_gradient_that_an_earlier_layer_needs_stays_out(ample, device, graphs):
    def block(x, first, second, addend):
        return F.conv2d(2 * (F.conv2d(x, first * 3, padding=1) + addend), second * 3)

    new = maker(device, grad=True)
    x, addend = operands(new)[0], operands(new)[0].requires_grad_()
    check(block, x, new(4, 4, 3, 3), new(4, 4, 3, 3), addend)
    assert batches(graphs[1]) == [2]
