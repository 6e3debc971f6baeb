"""Activations stay channels-last inside a graph, and nothing outside it can tell."""

import pytest
import torch
import torch.nn.functional as F

from faltung import selection
from faltung.calls import replay
from support.fusing import check, maker, targets


@pytest.fixture
def problems(monkeypatch):
    """Those of the calls that reach Faltung. None is replayed, which Python wouldn't see."""
    seen, call = [], selection.Plan.__call__
    monkeypatch.setattr(replay.replayer, "takes", lambda call: False)
    monkeypatch.setattr(
        selection.Plan, "__call__", lambda plan, *rest: seen.append(plan.problem) or call(plan, *rest)
    )
    return seen


def network(x, first, second, bias):
    convolve = getattr(F, f"conv{x.dim() - 2}d")
    hidden = F.silu(F.group_norm(convolve(x, first, bias, padding=1), 2, bias, bias))
    return convolve(convolve(hidden, second, padding=1).relu(), second, bias, padding=1) + hidden


def network_tensors(new, *size):
    kernel = [3] * len(size)
    return new(2, 3, *size), new(4, 3, *kernel), new(4, 4, *kernel), new(4)


@pytest.mark.parametrize("size", [(7,), (5, 6), (4, 5, 6)], ids=["1d", "2d", "3d"])
def test_every_pass_is_channels_last(size, device, graphs, problems):
    check(network, *network_tensors(maker(device, grad=True), *size))
    assert len(problems) == 9
    assert all(spec.is_channels_last for problem in problems for spec in (problem.x, problem.w, problem.y))
    saved = [node.meta["val"] for node in graphs[0].output_node().args[0][1:]]
    activations = [tensor for tensor in saved if tensor.shape == (2, 4, *size)]
    assert len(activations) >= 3 and all(tensor.stride(1) == 1 for tensor in activations)


def test_a_view_is_saved_as_the_convolution_read_it(device, graphs):
    new = maker(device, grad=True)
    check(lambda x, w: F.conv1d(F.instance_norm(x).tanh_(), w), new(2, 4, 6), new(4, 4, 3))
    (call,) = graphs[0].find_nodes(op="call_function", target=torch.ops.faltung.packed_conv.default)
    assert graphs[0].output_node() in call.args[0].users


@pytest.mark.parametrize("grad", [False, True], ids=["inference", "training"])
def test_one_graph_serves_all_sizes(grad, device, graphs, problems):
    def strided(x, w):
        y = F.conv2d(F.pad(x, (1, 0)), w, stride=2).relu()
        return F.conv_transpose2d(y, w, stride=2, output_padding=1) + x.mean((2, 3), keepdim=True)

    new, compiled = maker(device, grad=grad), torch.compile(strided, dynamic=True)
    for shape in ((2, 4, 9, 11), (5, 4, 8, 14)):
        check(strided, new(*shape), new(6, 4, 3, 3), compiled=compiled)
    assert len(graphs) == 1 + grad and "aten.convolution.default" not in targets(graphs[0])
    assert problems and all(problem.x.is_channels_last for problem in problems)


@torch.library.custom_op("faltung_tests::in_memory_order", mutates_args=())
def in_memory_order(x: torch.Tensor) -> torch.Tensor:
    return x.view(-1).clone()


in_memory_order.register_fake(lambda x: x.view(-1).clone())
in_memory_order.register_autograd(
    lambda ctx, dy: dy.view(ctx.shape),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "shape", inputs[0].shape),
)


class ReadsSavedMemory(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y):
        ctx.save_for_backward(y)
        return y * 2

    @staticmethod
    def backward(ctx, dy):
        (y,) = ctx.saved_tensors
        return y.as_strided(y.shape, (1, 2, 3, 4)) * (y * dy).as_strided(y.shape, (4, 3, 2, 1))


def overwrite_a_reshaped_copy(y, x):
    flat = y.flatten(1).index_put((torch.tensor([0], device=y.device),), x.new_ones(()))
    return flat.sin(), y.cos()


def update_the_input(y, x):
    x.detach().mul_(2)
    return y.sin() + x


EDGES = {
    "views": lambda y, x: (y.view(2, -1), y[:, 1:3], y.transpose(1, 3), *y.chunk(2, 1)),
    "as_strided": lambda y, x: y.sin().as_strided((3, 5), (7, 2), 1).cos(),
    "dtype view": lambda y, x: y.detach().view(torch.complex128).abs().sum() + y,
    "custom operator": lambda y, x: in_memory_order(y.sin()),
    "saved": lambda y, x: ReadsSavedMemory.apply(y),
    "attention": lambda y, x: F.scaled_dot_product_attention(y, y.sin(), y).clone(),
    "in place": overwrite_a_reshaped_copy,
    "changed input": update_the_input,
    "returned and read": lambda y, x: ((z := y.sin()), F.conv2d(z, x[:, :, :1, :1].sin())),
}


def edge(case):
    return lambda x, w: EDGES[case](F.conv2d(x.cos(), w, padding=1), x)


@pytest.mark.parametrize("case", EDGES)
def test_what_can_see_strides_sees_eager_modes(case, device, graphs):
    new = maker(device, grad=True)
    check(edge(case), new(2, 4, 5, 6).detach(), new(4, 4, 3, 3))
    assert "faltung.packed_conv.default" in targets(graphs[0])


@pytest.mark.slow
@pytest.mark.parametrize("grad", [False, True], ids=["inference", "training"])
def test_inductors_own_code_agrees(grad, device, said):
    """One graph, as each costs a run of the C++ compiler."""

    def everything(x, w):
        # On its own, torch 2.11 can't compile attention's float64 gradient.
        left_out = {"changed input", "attention" if grad and torch.__version__ < "2.14" else None}
        cases = [case for case in EDGES if case not in left_out]
        results = [edge(case)(x + index, w) for index, case in enumerate(cases)]
        return [y for each in results for y in (each if isinstance(each, tuple) else [each])]

    new = maker(device, grad=grad)
    with torch._inductor.config.patch(fx_graph_cache=False):
        check(everything, new(2, 4, 5, 6).detach(), new(4, 4, 3, 3))
    assert len(said()) >= len(EDGES)


@pytest.mark.slow
def test_inductors_own_code_trains_at_changing_sizes(device, said):
    new, compiled = maker(device, grad=True), torch.compile(network, dynamic=True)
    with torch._inductor.config.patch(fx_graph_cache=False):
        for length in (7, 12):
            check(network, *network_tensors(new, length), compiled=compiled)
    assert sum(line.startswith("fused") for line in said()) == 6


@pytest.mark.slow
def test_inductor_lowers_a_copy_whose_strides_are_products_of_symbols(device, said):
    new = maker(device)
    with torch._inductor.config.patch(fx_graph_cache=False):
        check(
            F.conv2d,
            new(2, 4, 9, 11),
            new(6, 4, 3, 3),
            compiled=torch.compile(lambda x, w: F.conv2d(x, w), dynamic=True),
        )
    assert said() == ["fused with nothing; channels-last"]


GATHERS = {
    "trilinear": (3, lambda x: F.interpolate(x, scale_factor=2, mode="trilinear")),
    "nearest": (2, lambda x: F.interpolate(x, scale_factor=2.5)),
    "linear": (1, lambda x: F.interpolate(x, scale_factor=3, mode="linear")),
    "one axis": (2, lambda x: x[:, :, torch.arange(7, device=x.device) // 2]),
}


@pytest.mark.parametrize("name", GATHERS)
def test_a_gathers_gradient_adds_into_channels_last_memory(name, device, graphs):
    (rank, gather), new = GATHERS[name], maker(device, grad=True)
    convolve = getattr(F, f"conv{rank}d")
    check(lambda x, w: convolve(gather(convolve(x, w)), w), new(2, 3, *[5] * rank), new(3, 3, *[2] * rank))
    sums = [node.meta["val"] for node in graphs[1].nodes if "index_put" in str(node.target)]
    assert sums and all(each.shape[-1] == 3 and each.is_contiguous() for each in sums)


def test_dynamic_sizes_add_no_reader_to_a_tensor(device, graphs):
    """With one, Inductor would write the joined tensor whole before its channels-last copy."""

    def causal(x, past, w):
        y = F.conv2d(torch.cat([past, x.sin()], 2), w, stride=2)
        return F.conv2d(y.sin(), w)

    new, compiled = maker(device), torch.compile(causal, dynamic=True)
    for length in (11, 14):
        check(causal, new(2, 4, length, 9), new(2, 4, 5, 9), new(4, 4, 3, 3), compiled=compiled)
    (graph,) = graphs
    assert "faltung.packed_conv.default" in targets(graph) and "aten.sym_size.int" not in targets(graph)
