"""Each operator through PyTorch's own function, against float64."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from faltung.scatters import grid_sampling, interpolation, nll_loss, replication, unpooling, verification
from scatters.checks import channels_last, check, deterministic, leaf, randn, results_of

F16, F32, F64 = torch.float16, torch.float32, torch.float64
BF16 = pytest.param(torch.bfloat16, marks=pytest.mark.gpu)  # the interpreter doesn't round it to nearest
ALL = slice(None)
INTERPOLATIONS = {
    "linear": ((2, 3, 7), {"mode": "linear", "size": 17}),
    "linear down": ((1, 2, 29), {"mode": "linear", "size": 4}),
    "a factor that is not the ratio": ((1, 2, 5, 9), {"mode": "bilinear", "scale_factor": (1.7, 0.6)}),
    "aligned corners": ((1, 2, 4, 7), {"mode": "bilinear", "size": (9, 4), "align_corners": True}),
    "from one pixel": ((2, 2, 1, 1), {"mode": "bilinear", "size": (5, 6), "align_corners": True}),
    "to one pixel": ((2, 2, 5, 3), {"mode": "bilinear", "size": 1, "align_corners": True}),
    "the same size": ((1, 2, 4, 5), {"mode": "bilinear", "scale_factor": 1.1}),
    "one axis stays": ((1, 2, 3, 4, 2), {"mode": "trilinear", "size": (6, 4, 4)}),
    "bicubic": ((1, 2, 3, 9), {"mode": "bicubic", "size": (4, 4)}),
    "antialiased": ((1, 2, 13, 3), {"mode": "bilinear", "size": (4, 4), "antialias": True}),
    "antialiased bicubic": (
        (1, 2, 3, 11),
        {"mode": "bicubic", "size": (4, 4), "antialias": True, "align_corners": True},
    ),
    "no samples": ((0, 2, 3, 3), {"mode": "bilinear", "size": 4}),
}


@pytest.mark.parametrize("name", INTERPOLATIONS)
def test_interpolation(name, device, kernels):
    shape, settings = INTERPOLATIONS[name]
    check(partial(F.interpolate, **settings), [leaf(*shape)], device, kernels, "interpolation_gradient")


@pytest.mark.parametrize(("mode", "keeps_layout"), [("bilinear", True), ("bicubic", False)])
def test_interpolation_of_a_channels_last_gradient(mode, keeps_layout, device, kernels):
    function, dy = partial(F.interpolate, size=(4, 3), mode=mode), channels_last(randn(2, 4, 4, 3))
    _, dx = check(function, [leaf(2, 4, 3, 4)], device, kernels, "interpolation_gradient", dy)
    assert dx.stride() == (channels_last(dx) if keeps_layout else dx.contiguous()).stride()


@pytest.mark.parametrize("dtype", [F16, BF16, F64])
def test_interpolation_rounds_once(dtype, device, kernels):
    function = partial(F.interpolate, size=(7, 12), mode="bilinear")
    check(function, [leaf(1, 2, 3, 4, dtype=dtype)], device, kernels, "interpolation_gradient")


def test_interpolation_gives_the_same_bits_from_any_memory(device, kernels):
    gradient = partial(torch.ops.aten.upsample_linear1d_backward, output_size=[8], input_size=[1, 3, 5])
    memory = randn(49).to(device)
    with deterministic():
        for dy in (memory[1:25].view(1, 3, 8), memory[1::2].view(1, 3, 8), memory[0].expand(1, 3, 8)):
            assert torch.equal(*(gradient(each, align_corners=False) for each in (dy, dy.clone())))
    assert len(kernels) == 6


@pytest.mark.parametrize(
    ("shape", "padding", "dtype"),
    [
        ((2, 5, 6), (7, 0), F32),
        ((3, 1), (2, 3), F32),
        ((2, 5, 6), (-2, 3, 1, -1), F32),
        ((2, 3, 2, 1, 4), (1, 1, 0, 2, 2, 0), F32),
        ((1, 2, 2, 2), (6, 6, 3, 3), F16),
    ],
)
def test_replicate_padding(shape, padding, dtype, device, kernels):
    function = partial(F.pad, pad=padding, mode="replicate")
    dy = channels_last(randn(*function(randn(*shape)).shape, dtype=dtype))
    _, dx = check(function, [leaf(*shape, dtype=dtype)], device, kernels, "replication_gradient", dy)
    assert dx.is_contiguous()


def sampling(mode="bilinear", padding="zeros", align_corners=False):
    return partial(F.grid_sample, mode=mode, padding_mode=padding, align_corners=align_corners)


def wide_grid(*shape, dtype=F32):
    """A third of each axis's coordinates are outside the image, some by several of its widths."""
    grid = (32 * randn(*shape, seed=2)).floor() / 32 + 1 / 64  # never on a line between pixels
    return grid.to(dtype).requires_grad_()


@pytest.mark.parametrize(
    ("size", "mode", "padding", "align_corners", "dtype"),
    [
        ((4, 5), "bilinear", "zeros", True, F32),  # cuDNN's on a GPU
        ((4, 1), "bilinear", "reflection", True, F32),
        ((4, 5), "bilinear", "border", False, F16),
        ((4, 5), "bilinear", "reflection", False, F64),
        ((4, 5), "nearest", "reflection", False, F32),
        ((4, 5), "bicubic", "reflection", False, F32),
        ((3, 4, 5), "bilinear", "zeros", False, F32),
        ((3, 4, 5), "nearest", "border", True, F32),
        pytest.param((4, 5), "bilinear", "zeros", True, torch.bfloat16, marks=pytest.mark.gpu),
    ],
)
def test_grid_sampling(size, mode, padding, align_corners, dtype, device, kernels):
    channels = 1 if mode == "bicubic" and device == "cpu" else 2  # the interpreter is slow
    x = channels_last(leaf(2, channels, *size, dtype=dtype))
    grid = wide_grid(2, len(size), *(2, 5, 6)[-len(size) :], dtype=dtype).movedim(1, -1)
    check(sampling(mode, padding, align_corners), [x, grid], device, kernels, "scatter_input_gradient")


def test_a_fixed_image_gets_no_gradient(device, kernels):
    check(sampling(), [randn(1, 2, 4, 5), wide_grid(1, 3, 3, 2)], device, kernels, "grid_gradient")
    assert kernels == ["grid_gradient"]


def test_nearest_sampling_rounds_ties_to_even(device, kernels):
    grid = torch.tensor([-1, -0.5, 0, 0.5, 1]).view(1, 1, 5, 1).expand(1, 1, 5, 2)
    check(sampling("nearest"), [leaf(1, 1, 4, 4), grid], device, kernels, "round_sums")


def test_all_points_on_one_pixel_give_the_same_bits_in_any_order(device, kernels):
    count = 2**18 if device == "cuda" else 128
    x, grid = leaf(1, 1, 3, 3), torch.zeros(1, 1, count, 2)
    dy = (randn(1, 1, 1, count) * (3 * randn(count, seed=1)).exp()).abs()
    _, dx = check(sampling(), [x, grid], device, kernels, "round_sums", dy)
    with deterministic():
        assert torch.equal(dx, results_of(sampling(), [x, grid], device, dy=dy.flip(-1))[1])
    assert dx.count_nonzero() == 1


def to_pixels(*pixels):
    """A grid for an image that is one row of 8."""
    return torch.tensor([[(2 * pixel + 1) / 8 - 1, 0] for pixel in pixels]).view(1, 1, -1, 2)


@pytest.mark.parametrize("dtype", [F32, F64])
def test_each_pixel_has_its_own_precision_and_its_own_infinities(dtype, device, kernels):
    huge, tiny, inf, nan = torch.finfo(dtype).max / 4, torch.finfo(dtype).tiny, math.inf, math.nan
    terms = [[huge, huge / 3], [tiny, tiny / 8], [1, 2**-20], [inf, -1], [-inf, -inf], [inf, -inf], [nan, 1]]
    dy = torch.tensor(terms, dtype=dtype)
    grid = to_pixels(*sorted(2 * list(range(len(terms))))).to(dtype)
    with deterministic():
        _, dx = results_of(
            sampling("nearest"), [leaf(1, 1, 1, 8, dtype=dtype), grid], device, dy=dy.view(1, 1, 1, -1)
        )
    assert "round_sums" in kernels
    torch.testing.assert_close(dx.cpu().flatten(), F.pad(dy.sum(1), (0, 1)), rtol=0, atol=0, equal_nan=True)


def test_points_that_are_nowhere_give_no_gradient(device, kernels):
    grid = torch.tensor([[math.nan, 0], [0, math.inf], [-1e30, 0], [3e9, 3e9], [2, 0]]).view(1, 1, 5, 2)
    dy = torch.tensor([1, 1, 1, 1, math.nan]).view(1, 1, 1, 5)
    with deterministic():
        _, dx, dgrid = results_of(sampling(), [leaf(1, 1, 4, 4), grid.requires_grad_()], device, dy=dy)
    assert "round_sums" in kernels and not dx.any() and not dgrid.any()


@pytest.mark.parametrize(("batch", "points"), [(0, 3), (2, 0)])
def test_an_empty_grid(batch, points, device, kernels):
    arguments = [leaf(batch, 1, 4, 5), wide_grid(batch, 2, points, 2)]
    check(sampling("nearest"), arguments, device, kernels, "round_sums")


def labels_of(classes, *shape):
    return torch.randint(classes, shape, generator=torch.Generator().manual_seed(3))


@pytest.mark.parametrize(
    ("size", "settings", "weighted", "dtype"),
    [
        ((23, 29), {}, False, F32),
        ((3, 4, 5), {"ignore_index": 2}, True, F32),
        ((7,), {"reduction": "sum", "ignore_index": -(2**40)}, True, F32),
        ((4, 5), {"label_smoothing": 0.25}, True, F32),
        ((4, 5), {}, False, F64),
    ],
)
def test_cross_entropy(size, settings, weighted, dtype, device, kernels):
    labels, weight = labels_of(4, 2, *size), randn(4, dtype=dtype).abs() if weighted else None
    labels[0, 0] = settings.get("ignore_index", -100)
    arguments = [leaf(2, 4, *size, dtype=dtype), labels, weight]
    check(partial(F.cross_entropy, **settings), arguments, device, kernels, "merge_losses", parts=ALL)


def test_a_loss_reads_its_tensors_where_they_lie(device, kernels, monkeypatch):
    monkeypatch.setattr(nll_loss, "_MERGED_ROWS", 2)  # so that merging takes several steps
    monkeypatch.setattr(verification, "verdicts", {})

    def loss(x, labels, weight):
        return F.nll_loss(x[:, 1:, :, ::2], labels.mT, weight[1::2])

    arguments = [leaf(2, 4, 30, 73), labels_of(3, 2, 37, 30), randn(6).abs()]
    check(loss, arguments, device, kernels, "merge_losses", parts=ALL)


def test_a_half_precision_loss_is_summed_in_float32(device, kernels):
    """The sum is beyond float16."""
    arguments = [(-100 * randn(1, 2, 32, 32).abs()).half().requires_grad_(), labels_of(2, 1, 32, 32)]
    check(F.nll_loss, arguments, device, kernels, "merge_losses", parts=slice(1))


@pytest.mark.parametrize("batch", [2, 0])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_all_labels_ignored(batch, reduction, device, kernels):
    x, labels = torch.full((batch, 3, 4, 5), -math.inf, requires_grad=True), torch.full((batch, 4, 5), 255)
    function = partial(F.nll_loss, ignore_index=255, reduction=reduction)
    loss, dx = check(function, [x, labels], device, kernels, "merge_losses", parts=ALL)
    assert (loss.isnan() if reduction == "mean" else loss == 0) and not dx.any()


@pytest.mark.parametrize(("size", "dtype"), [((9,), F32), ((6, 7), F32), ((4, 5, 4), F16)])
def test_unpooling(size, dtype, device, kernels):
    """The windows overlap, so they share winners."""
    pool, unpool = (getattr(F, f"max_{name}{len(size)}d") for name in ("pool", "unpool"))
    x, indices = pool(randn(2, 3, *size), 3, 1, return_indices=True)
    arguments = [channels_last(x.to(dtype)).requires_grad_(), indices]
    check(partial(unpool, kernel_size=3, stride=1), arguments, device, kernels, "copy_winners", parts=ALL)


def test_the_last_of_equal_indices_wins(device, kernels):
    x = torch.arange(1200, device=device).view(1, 1, 30, 40)
    with deterministic():
        y = F.max_unpool2d(x, x % 2, 2)
    assert "claim_outputs" in kernels and y.flatten()[:2].tolist() == [1198, 1199] and y.count_nonzero() == 2


def test_64_bit_offsets(device, kernels, monkeypatch):
    for module in (grid_sampling, interpolation, nll_loss, replication, unpooling):
        monkeypatch.setattr(module, "needs_wide_offsets", lambda *specs: True)
    x, labels = leaf(2, 1, 3, 4), labels_of(1, 2, 3, 4)
    smooth = partial(F.interpolate, size=(2, 4), mode="bilinear", antialias=True)
    check(smooth, [x], device, kernels, "filter_norms")
    check(partial(F.pad, pad=(1, 2, 1, 0), mode="replicate"), [x], device, kernels, "replication_gradient")
    check(sampling(), [x, wide_grid(2, 3, 3, 2)], device, kernels, "round_sums")
    check(F.nll_loss, [x, labels], device, kernels, "merge_losses", parts=ALL)
    indices = torch.arange(12).view(3, 4).expand(x.shape)
    check(partial(F.max_unpool2d, kernel_size=2), [x, indices], device, kernels, "copy_winners", parts=ALL)


@pytest.mark.gpu
def test_many_programs_repeat(kernels):
    """At sizes where PyTorch's own kernels give other bits on each run."""

    def loss(x, grid, labels):
        x = F.pad(F.interpolate(x, scale_factor=2, mode="trilinear"), (1,) * 6, "replicate")
        return F.cross_entropy(F.grid_sample(x, grid, align_corners=False), labels)

    arguments = [leaf(2, 5, 15, 15, 15), wide_grid(2, 40, 50, 60, 3), labels_of(5, 2, 40, 50, 60)]
    first = check(loss, arguments, "cuda", kernels, "round_sums", parts=slice(2))
    with deterministic():
        for _ in range(3):
            assert all(map(torch.equal, first, results_of(loss, arguments, "cuda")))
