"""Under `enable`, PyTorch's operators keep their shapes, dtypes, strides, values and errors."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode

import faltung
from faltung.algorithms.stock import corrupts_heap
from faltung.calls.problems import layer_problems
from faltung.devices import describe
from faltung.problem import TensorSpec, dense_strides

aten = torch.ops.aten
DTYPES = [torch.float32, torch.float32, torch.float64, torch.bfloat16, torch.float16]


def laid_out(tensor, layout):
    if layout == "view":
        return torch.stack([tensor, tensor], -1)[..., 1]
    if layout == "channel slice":
        return laid_out(torch.cat([tensor, tensor], 1), "last")[:, tensor.shape[1] :]
    return tensor.new_empty_strided(tensor.shape, dense_strides(tensor.shape, layout == "last")).copy_(tensor)


def random_layer(seed, randn):
    rng = random.Random(seed)
    rank, groups, transposed = rng.randint(1, 3), rng.choice([1, 1, 2, 4]), rng.random() < 0.3
    channels, filters = (groups * rng.choice([1, 2, 3]) for _ in range(2))
    kernel, stride, dilation = (
        [rng.choice(options) for _ in range(rank)] for options in ([1, 2, 3], [1, 1, 2], [1, 1, 1, 2])
    )
    padding = [rng.randint(0, (k - 1) * d // 2) for k, d in zip(kernel, dilation, strict=True)]
    size = [(k - 1) * d + rng.choice([1, 2, 4]) for k, d in zip(kernel, dilation, strict=True)]
    output_padding = [rng.randrange(s) * transposed for s in stride]
    dtype, layouts = rng.choice(DTYPES), ["first", "first", "last", "last", "view", "channel slice"]
    w_shape = (channels, filters // groups) if transposed else (filters, channels // groups)
    x = laid_out(randn(rng.choice([1, 2, 3]), channels, *size, dtype=dtype), rng.choice(layouts))
    w = laid_out(randn(*w_shape, *kernel, dtype=dtype), rng.choice(layouts))
    bias = randn(filters, dtype=dtype) if rng.random() < 0.6 else None
    return x, w, bias, (stride, padding, dilation, transposed, output_padding, groups), rng.choice(layouts)


def both_directions(x, w, bias, dy, geometry):
    mask = [True, True, bias is not None]
    sizes = None if bias is None else bias.shape
    gradients = aten.convolution_backward(dy, x, w, sizes, *geometry, mask)
    return aten.convolution(x, w, bias, *geometry), *gradients[: sum(mask)]


def stock_strides(stock, tensors, geometry):
    """Where a tensor is in both layouts at once, cuDNN's results may stray from what Inductor asserts."""
    if any(spec.is_channels_first and spec.is_channels_last for spec in map(TensorSpec.of, tensors[::3])):
        FakeTensorMode.cache_clear()  # it outlives a test, and doesn't see which backends are on
        with FakeTensorMode() as mode:
            stock = both_directions(*(t if t is None else mode.from_tensor(t) for t in tensors), geometry)
    return [TensorSpec(tuple(t.shape), t.stride(), t.dtype).live_strides for t in stock]


def would_corrupt_the_heap(x, w, geometry):
    """Stock PyTorch can't be run on such a layer, so there is nothing to compare with."""
    names = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")
    layer = dict(zip(names, geometry, strict=True))
    problems = layer_problems(TensorSpec.of(x), TensorSpec.of(w), describe(x.device), as_stock=True, **layer)
    return corrupts_heap(problems["wgrad"])


def compare_with_stock(seed, randn, passes, **policy):
    x, w, bias, geometry, dy_layout = random_layer(seed, randn)
    if would_corrupt_the_heap(x, w, geometry):
        return
    y = aten.convolution(x, w, bias, *geometry)
    tensors = (x, w, bias, laid_out(torch.randn_like(y), dy_layout))
    stock = both_directions(*tensors, geometry)
    exact = both_directions(*(t if t is None else t.double().contiguous() for t in tensors), geometry)
    with faltung.enabled(**policy):
        ours = both_directions(*tensors, geometry)
    assert passes()[-3:] == ["dgrad", "wgrad", "forward"]
    what = f"seed {seed}: {TensorSpec.of(x)} {TensorSpec.of(w)} {geometry}"
    assert [TensorSpec.of(t).live_strides for t in ours] == stock_strides(stock, tensors, geometry), what
    for actual, expected, truth in zip(ours, stock, exact, strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), what
        eps = max(
            4 * torch.finfo(x.dtype).eps, 64 * torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
        )
        assert (actual - truth).abs().max() <= eps * (truth.abs().max() + 1), what


@pytest.mark.parametrize("first_seed", range(0, 120, 20))
def test_layouts_are_those_of_each_backend(first_seed, randn, passes):
    for seed in range(first_seed, first_seed + 20):
        compare_with_stock(seed, randn, passes, force="torch")


def test_layouts_without_the_vendor_libraries(randn, passes, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    for seed in range(40):
        compare_with_stock(seed, randn, passes, force="torch")


@pytest.mark.parametrize("seed", range(300, 306))
def test_own_algorithms_give_the_same(seed, randn, passes):
    compare_with_stock(seed, randn, passes, deny=["torch"])


INVALID = {
    "channels": {"w": (4, 3, 3, 3)},
    "rank": {"x": (2, 4, 6)},
    "flat weight": {"w": (4, 4)},
    "four spatial axes": {"x": (1, 4, 3, 3, 3, 3), "w": (4, 4, 1, 1, 1, 1)},
    "kernel too large": {"w": (4, 4, 7, 7)},
    "empty image": {"x": (2, 4, 0, 6), "padding": [2]},
    "no filters": {"w": (0, 4, 3, 3)},
    "bias size": {"bias": (5,)},
    "bias rank": {"bias": (4, 1)},
    "zero stride": {"stride": [0]},
    "long stride": {"stride": [1, 1, 1]},
    "negative padding": {"padding": [-1]},
    "negative dilation": {"dilation": [-1]},
    "zero groups": {"groups": 0},
    "uneven groups": {"groups": 3},
    "output padding": {"transposed": True, "output_padding": [1]},
    "cropped away": {"transposed": True, "padding": [5]},
    "weight dtype": {"w_dtype": torch.float64},
}


@pytest.mark.parametrize("policy", [{}, {"workspace_limit": "1MiB"}], ids=["free", "limited"])
@pytest.mark.parametrize("case", INVALID)
def test_what_pytorch_rejects_raises_the_same(case, policy, randn):
    given = {"x": (2, 4, 6, 6), "w": (4, 4, 3, 3), "bias": (4,), "w_dtype": torch.float32} | INVALID[case]
    defaults = {"stride": [1], "padding": [0], "dilation": [1], "transposed": False, "output_padding": [0]}
    arguments = (
        randn(*given["x"]),
        randn(*given["w"], dtype=given["w_dtype"]),
        randn(*given["bias"]),
        *(given.get(name, default) for name, default in (defaults | {"groups": 1}).items()),
    )
    with pytest.raises(Exception) as stock:
        aten.convolution(*arguments)
    with faltung.enabled(**policy), pytest.raises(Exception) as ours:
        aten.convolution(*arguments)
    assert ours.type is stock.type


def test_an_invalid_call_after_a_valid_one_still_raises(randn):
    x, w = randn(1, 2, 5, 5), randn(2, 2, 3, 3)
    with faltung.enabled(force="torch"):
        F.conv2d(x, w, randn(2))
        for bias in (randn(3), randn(2, 1)):
            with pytest.raises(RuntimeError, match="bias"):
                F.conv2d(x, w, bias)


def test_one_element_lists_stand_for_every_axis(randn, passes):
    arguments = (randn(2, 3, 7, 7), randn(4, 3, 3, 3), None, [2], [1], [1], False, [0], 1)
    expected = aten.convolution(*arguments)
    with faltung.enabled():
        torch.testing.assert_close(aten.convolution(*arguments), expected)
    assert passes() == ["forward"]


def test_unbatched_same_padded_and_complex_calls(randn, passes):
    x, w = randn(3, 9, dtype=torch.complex128), randn(2, 3, 3, dtype=torch.complex128)
    expected = F.conv1d(x, w, padding="same")
    with faltung.enabled():
        torch.testing.assert_close(F.conv1d(x, w, padding="same"), expected)
    assert passes() == ["forward"] * 3


def test_a_strided_bias(randn):
    x, w, bias = randn(2, 3, 7), randn(4, 3, 3), randn(8)[::2]
    expected = F.conv1d(x, w, bias)
    with faltung.enabled(force="gemm"):
        torch.testing.assert_close(F.conv1d(x, w, bias), expected)


@pytest.mark.host
def test_integer_and_mkldnn_tensors_go_to_pytorch(ran):
    x, w = torch.randint(-9, 9, (2, 3, 6, 6)), torch.randint(-9, 9, (2, 3, 3, 3))
    expected = F.conv2d(x, w)
    with faltung.enabled(deterministic=True, deny=["gemm"]):
        assert torch.equal(F.conv2d(x, w), expected)
        assert torch.equal(F.conv2d(x.float().to_mkldnn(), w.float()).to_dense(), expected.float())
    assert not ran


@pytest.mark.host
@pytest.mark.parametrize(
    "demand",
    [{"workspace_limit": 0}, {"batch_invariant": True}, {"deny": ["fft", "spreads_nan"]}, {"force": "gemm"}],
)
def test_pytorch_is_not_a_way_round_the_policy(demand):
    x = torch.ones(1, 1, 3, 3, dtype=torch.int64)
    with faltung.enabled(**demand), pytest.raises(faltung.NoCandidateError, match=next(iter(demand))):
        F.conv2d(x, x)


@pytest.mark.parametrize("wanted", ["x", "w", "b", "xb", "wb"])
def test_each_gradient_alone(wanted, randn, passes):
    shapes = {"x": (2, 4, 5, 5), "w": (4, 3, 3, 3), "b": (3,)}
    tensors = [randn(*shape, dtype=torch.float64, grad=name in wanted) for name, shape in shapes.items()]
    leaves = [tensor for tensor in tensors if tensor.requires_grad]

    def gradients():
        return torch.autograd.grad(F.conv_transpose2d(*tensors, stride=2).square().sum(), leaves)

    expected = gradients()
    with faltung.enabled():
        torch.testing.assert_close(gradients(), expected)
    assert passes() == ["forward"] + ["dgrad"] * ("x" in wanted) + ["wgrad"] * ("w" in wanted)
