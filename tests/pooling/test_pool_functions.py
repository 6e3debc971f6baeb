"""`faltung.max_pool` and `faltung.avg_pool`, as their users call them."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

import faltung
from faltung import avg_pool, max_pool
from support.onnx_cases import node_cases

ONNX_CASES = node_cases("MaxPool", "AveragePool")
POOLS = {"max": max_pool, "avg": avg_pool}
both_pools = pytest.mark.parametrize("kind", POOLS)


def randn(*shape, **options):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(**options)


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


@pytest.fixture(params=["kernels", pytest.param("portable", marks=pytest.mark.host)])
def place(request, device):
    """The device of a test that runs once by each path."""
    if request.param == "portable":
        yield "cpu"
    else:
        kernels = request.getfixturevalue("kernels")
        yield device
        assert kernels


def test_onnx_has_all_its_cases():
    assert len(ONNX_CASES) == 43


@pytest.mark.parametrize("case", ONNX_CASES, ids=lambda case: case.name)
def test_onnx(case, device):
    x, attributes = case.inputs[0].to(device), case.attributes
    rank, auto_pad = x.dim() - 2, attributes.get("auto_pad", "NOTSET")
    spatial = list(range(2, x.dim()))
    mirrored = spatial if auto_pad == "SAME_LOWER" else []  # the odd element goes before
    kernel, ceil_mode = attributes["kernel_shape"], attributes.get("ceil_mode", 0)
    stride, dilation = (attributes.get(name, [1] * rank) for name in ("strides", "dilations"))
    padding = "same" if auto_pad.startswith("SAME") else case.pads(rank)
    if ceil_mode and attributes.get("count_include_pad"):
        # ONNX's expected values count a last window's overhang as padding. PyTorch and Faltung don't.
        axes = zip(x.shape[2:], case.outputs[0].shape[2:], kernel, stride, dilation, padding, strict=True)
        padding = [
            (before, max(after, (out - 1) * s + (k - 1) * d + 1 - size - before))
            for size, out, k, s, d, (before, after) in axes
        ]
    arguments = x.flip(mirrored), kernel, stride, padding, dilation, ceil_mode
    if case.operator == "AveragePool":
        y = avg_pool(*arguments, attributes.get("count_include_pad", 0))
    else:
        y, indices = max_pool(*arguments, return_indices=True)
    # Some expected values are printed to four places.
    torch.testing.assert_close(y.flip(mirrored).cpu(), case.outputs[0], rtol=1e-3, atol=1e-7)
    if len(case.outputs) == 2:
        numbers = torch.arange(x.numel()).view(x.shape[2:])
        if attributes.get("storage_order"):
            numbers = numbers.view(x.shape[:1:-1]).T
        assert torch.equal(numbers.flatten()[indices.cpu()], case.outputs[1])


def test_ceil_mode_counts_padding_but_not_the_overhang(place):
    y = avg_pool(torch.ones(1, 1, 9, device=place), 7, 3, 3, ceil_mode=True)
    assert torch.equal(y.cpu().flatten(), torch.tensor([4 / 7, 1, 6 / 7, 3 / 6]))


def test_channels_last_gradient_at_the_borders(place):
    x = channels_last(randn(1, 2, 4, 4, device=place)).requires_grad_()
    avg_pool(x, 2, 1, 1).sum().backward()
    assert torch.equal(x.grad, torch.ones_like(x))


def test_a_window_of_padding_alone(place):
    x = randn(1, 2, 1, 4, device=place).requires_grad_()
    y, indices = max_pool(x, 3, 6, 1, 2, ceil_mode=True, return_indices=True)
    assert y.shape == (1, 2, 1, 1) and (y == -math.inf).all() and (indices == -1).all()
    dy = torch.ones_like(y, requires_grad=True)
    (dx,) = torch.autograd.grad(y, x, dy, create_graph=True)
    assert not dx.any()
    assert not torch.autograd.grad(dx.sum(), dy)[0].any()


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
def test_integer_maxima(dtype, place):
    info = torch.iinfo(dtype)
    x = torch.tensor([[[info.min, info.min, 5, info.max, 3]]], dtype=dtype, device=place)
    y = max_pool(x, 2, padding=[(2, 1)])
    assert y.dtype == dtype and y.flatten().tolist() == [info.min, info.min, info.max, 3]


def test_sums_are_wider_than_half_precision(place):
    x = torch.full((1, 1, 8), 60000.0, dtype=torch.float16, device=place)
    assert avg_pool(x, 8).item() == 60000


@pytest.mark.host
@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_same_results_as_pytorch(rank, ceil_mode):
    x = randn(2, 3, *(8, 7, 6)[:rank], dtype=torch.float64).round()
    x.view(-1)[::11] = math.nan
    for geometry in ((2, None, 0), (3, 2, 1), (2, 3, 1)):
        ours = max_pool(x, *geometry, 2, ceil_mode, return_indices=True)
        stock = getattr(F, f"max_pool{rank}d")(x, *geometry, 2, ceil_mode, return_indices=True)
        torch.testing.assert_close(ours, stock, rtol=0, atol=0, equal_nan=True)
        torch.testing.assert_close(max_pool(x, *geometry, 2, ceil_mode), stock[0], equal_nan=True)
        for counted in (False, True):
            stock = getattr(F, f"avg_pool{rank}d")(x, *geometry, ceil_mode, counted)
            torch.testing.assert_close(avg_pool(x, *geometry, 1, ceil_mode, counted), stock, equal_nan=True)


@pytest.mark.host
@both_pools
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_results_keep_the_layout(kind, rank):
    dense = randn(2, 3, *[6] * rank)
    for arrange in (torch.Tensor.contiguous, channels_last):
        x = arrange(dense).requires_grad_()
        y = POOLS[kind](x, 2)
        assert y.stride() == arrange(y).stride()
        assert torch.autograd.grad(y.sum(), x)[0].stride() == x.stride()


@both_pools
@pytest.mark.parametrize("shape", [(0, 3, 4, 4), (2, 0, 4, 4)])
def test_empty_tensors(kind, shape, device):
    x = torch.empty(shape, device=device, requires_grad=True)
    y = POOLS[kind](x, 2)
    y.sum().backward()
    assert y.shape == (*shape[:2], 2, 2) and x.grad.shape == shape


@pytest.mark.host
@both_pools
def test_first_and_second_gradients(kind):
    x = randn(1, 2, 5, 4, dtype=torch.float64).requires_grad_()

    def pool(x):
        return POOLS[kind](x, (3, 2), (2, 1), [(1, 2), (0, 1)], (1, 2), True).tanh()

    assert torch.autograd.gradcheck(pool, x, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(pool, x)


@pytest.mark.host
@both_pools
def test_torch_func(kind):
    x = randn(3, 2, 2, 7, dtype=torch.float64)

    def losses(pool):
        return lambda sample: pool(sample, 3, 2, 1).square().sum()

    ours, stock = losses(POOLS[kind]), losses(getattr(F, f"{kind}_pool1d"))
    vmap, grad = torch.func.vmap, torch.func.grad
    for transform in (
        lambda loss: vmap(grad(loss), 1),
        lambda loss: grad(lambda x: vmap(loss)(x).sum()),
        lambda loss: lambda x: torch.func.jacrev(grad(loss))(x[0]),
    ):
        torch.testing.assert_close(transform(ours)(x), transform(stock)(x))


@pytest.mark.host
@both_pools
def test_forward_mode_raises_rather_than_dropping_tangents(kind):
    x = randn(1, 1, 4)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda x: POOLS[kind](x, 2), (x,), (x,))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        POOLS[kind](forward_ad.make_dual(x, x), 2)


@pytest.mark.host
def test_operators_pass_opcheck():
    x, dy = channels_last(randn(2, 3, 7, 6)).requires_grad_(), randn(2, 3, 4, 3).requires_grad_()
    geometry = [3, 2], [2, 2], [1, 1, 0, 1], [1, 1], False
    ops = torch.ops.faltung
    indices = ops.max_pool(x, True, torch.int64, *geometry)[1]
    for operator, arguments in (
        (ops.max_pool, (x, True, torch.int32, *geometry)),
        (ops.max_pool, (x, False, None, *geometry)),
        (ops.max_pool_backward, (dy, indices, [7, 6], True, *geometry)),
        (ops.avg_pool, (x, True, *geometry, False)),
        (ops.avg_pool_backward, (dy, [7, 6], False, *geometry, True)),
    ):
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


@pytest.mark.host
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiles_without_a_graph_break(dynamic):
    def model(x):
        return faltung.avg_pool(faltung.max_pool(x, 3, 2, "same"), 2, ceil_mode=True).square().sum()

    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for size in (9, 13):
        x = channels_last(randn(2, 3, size, size + 1)).requires_grad_()
        assert torch.equal(*(torch.autograd.grad(run(x), x)[0] for run in (compiled, model)))


@pytest.mark.host
@both_pools
@pytest.mark.parametrize(
    ("x", "arguments", "error", "message"),
    [
        (torch.ones(4, 4), {}, ValueError, r"x must have a batch.*\(4, 4\)"),
        (torch.ones(1, 1, 0), {}, ValueError, r"may be empty.*\(1, 1, 0\)"),
        (torch.ones(1, 1, 4, dtype=torch.int64), {}, TypeError, "x must .* not torch.int64"),
        ([1.0], {}, TypeError, "x must be a tensor"),
        (torch.ones(1, 1, 4), {"kernel": 5}, ValueError, r"too small for kernel=\(5,\)"),
        (torch.ones(1, 1, 4), {"kernel": (2, 2)}, ValueError, r"kernel .*\(2, 2\)"),
        (torch.ones(1, 1, 4), {"stride": 0}, ValueError, "stride must be at least 1, not 0"),
        (torch.ones(1, 1, 4), {"dilation": 1.5}, TypeError, "dilation .*1.5"),
        (torch.ones(1, 1, 4), {"padding": [(0, -1)]}, ValueError, r"padding must not be negative.*-1"),
        (torch.ones(1, 1, 4), {"padding": "full"}, ValueError, "padding .*'full'"),
    ],
)
def test_bad_arguments_are_named(kind, x, arguments, error, message):
    with pytest.raises(error, match=message):
        POOLS[kind](x, **{"kernel": 2, **arguments})


@pytest.mark.gpu
@both_pools
def test_no_workspace_and_capture_in_a_graph(kind):
    x = randn(2, 8, 16, 16, device="cuda")
    expected = POOLS[kind](x, 2)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    POOLS[kind](x, 2)
    assert torch.cuda.max_memory_allocated() - before == expected.nbytes
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = POOLS[kind](x, 2)
    x.mul_(2)
    graph.replay()
    assert torch.equal(y, 2 * expected)


@pytest.mark.large
@both_pools
def test_more_elements_than_int32_counts(kind):
    x = torch.empty(9, 16, 4096, 4096, dtype=torch.bfloat16, device="cuda").normal_().requires_grad_()
    results = []
    for part in (x, x[-1:].detach().requires_grad_()):
        y = POOLS[kind](part, 3, 2, 1)
        results.append((y[-1].detach().clone(), torch.autograd.grad(y, part, y.detach())[0][-1].clone()))
    torch.testing.assert_close(*results, rtol=0, atol=0)
