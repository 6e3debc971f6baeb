"""ATen's norms under `enable`, against float64. On a GPU their dtypes and strides must be stock's."""

import pytest
import torch
import torch.nn.functional as F

import faltung
from norms.checks import BACKWARD, FORWARD, assert_rounded, exactly, laid_out, randn

aten = torch.ops.aten
F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
ALL = [True, True, True]


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


def served(operator, *values):
    """Faltung's results. Stock gets copies of the vectors, since it may update them."""
    if values[0].is_cuda:
        stock = operator(*[v.clone() if torch.is_tensor(v) and v.dim() == 1 else v for v in values])
    with faltung.enabled():
        results = operator(*values)
    if values[0].is_cuda:
        for ours, theirs in zip(results[:3], stock[:3], strict=True):
            assert (ours is None) == (theirs is None)
            if ours is not None:
                assert (ours.shape, ours.dtype, ours.stride()) == (
                    theirs.shape,
                    theirs.dtype,
                    theirs.stride(),
                )
    return results


def assert_all_rounded(results, exact):
    for index, (actual, expected) in enumerate(zip(results, exact, strict=True)):
        assert (actual is None) == (expected is None)
        if actual is not None:
            assert_rounded(actual, expected, f"result {index}")


def operands(shape, dtype, layouts, device):
    """Each channel has a mean of its own, and dy is correlated with x."""
    x = 2 * randn(*shape) + randn(*shape[:2], *[1] * (len(shape) - 2), seed=1)
    pair = (x, randn(*shape, seed=2) + x / 4)
    return [
        laid_out(each.to(device, dtype), layout) for each, layout in zip(pair, layouts.split(), strict=True)
    ]


def vectors(channels, dtype, device):
    weight, bias, running_mean, running_var = randn(4, channels, seed=3).to(device, dtype)
    return weight, bias, running_mean, running_var.abs() + 0.5


@pytest.mark.parametrize(
    ("shape", "groups", "dtype", "layouts", "affine"),
    [
        ((2, 12, 5, 7), 1, F32, "first first", True),
        ((1, 2, 12, 28, 28), 1, F32, "first first", False),
        ((2, 72, 24), 3, BF16, "first first", True),
        ((2, 40, 6, 8), 8, F16, "last first", True),
        ((1, 6, 9, 10), 6, F32, "sliced last", True),
        ((5, 24), 2, F32, "first first", True),
        on_gpu((1, 128, 256, 256), 32, BF16, "first first", True),
        on_gpu((1, 32, 64, 64, 64), 1, F32, "first first", True),
        on_gpu((300, 48, 15, 15), 4, F16, "first first", True),
    ],
)
def test_group_norm(shape, groups, dtype, layouts, affine, device, kernels):
    if torch.__version__ < "2.14" and device == "cuda":
        layouts = "first first"  # its operator takes no other
    x, dy = operands(shape, dtype, layouts, device)
    weight, bias, *_ = vectors(shape[1], dtype, device) if affine else (None, None)
    sizes = (*shape[:2], x[0, 0].numel(), groups)
    values = (x, weight, bias, *sizes, 0.01)
    y, mean, rstd = results = served(aten.native_group_norm, *values)
    assert_all_rounded(results, aten.native_group_norm(*map(exactly, values)))
    values = (dy, x, mean, rstd, weight, *sizes, [True, affine, affine])
    gradients = served(aten.native_group_norm_backward, *values)
    assert_all_rounded(gradients, aten.native_group_norm_backward(*map(exactly, values)))
    assert kernels == FORWARD + BACKWARD
    assert y.is_contiguous() and gradients[0].is_contiguous() and y.dtype == mean.dtype == dtype


@pytest.mark.parametrize(
    ("shape", "dtype", "vector_dtype", "layouts", "training", "without"),
    [
        ((5, 12, 7, 7), F32, F32, "first first", True, ""),
        ((3, 3, 28, 28), BF16, F32, "first first", True, ""),
        ((2, 72, 9, 9), BF16, F32, "last last", True, ""),
        ((2, 6, 3, 4, 5), F16, F16, "last first", True, "running"),
        ((3, 10, 22), F32, F32, "last sliced", True, "affine"),
        ((65, 8, 3, 3), BF16, F32, "first first", True, ""),
        ((64, 4, 5), F32, F32, "first first", False, ""),
        ((37, 20), F32, F32, "first first", True, ""),
        ((2, 16, 5, 6), BF16, BF16, "last last", False, ""),
        ((3, 5, 18), F32, F32, "first first", False, "affine"),
        on_gpu((64, 96, 28, 28), BF16, F32, "last last", True, ""),
        on_gpu((64, 512, 7, 7), F32, F32, "first first", True, ""),
        on_gpu((130, 256, 7, 7), BF16, F32, "first first", True, ""),
        on_gpu((1, 64, 40, 40, 40), BF16, F32, "first first", True, "running"),
    ],
)
def test_batch_norm(shape, dtype, vector_dtype, layouts, training, without, device, kernels):
    x, dy = operands(shape, dtype, layouts, device)
    weight, bias, *running = vectors(shape[1], vector_dtype, device)
    weight, bias = (None, None) if without == "affine" else (weight, bias)
    running = [None, None] if without == "running" else running
    values = (x, weight, bias, *running, training, 0.3, 0.01)
    exact_values = list(map(exactly, values))
    exact = aten.native_batch_norm(*exact_values)
    if not training:  # only a GPU saves these
        exact = exact[0], exact_values[3], (exact_values[4] + 0.01).rsqrt()
    y, mean, rstd = results = served(aten.native_batch_norm, *values)
    assert_all_rounded([*results, *running], [*exact, *exact_values[3:5]])
    values = (dy, x, weight, *running, mean, rstd, training, 0.01, [True, *[weight is not None] * 2])
    gradients = served(aten.native_batch_norm_backward, *values)
    assert_all_rounded(gradients, aten.native_batch_norm_backward(*map(exactly, values)))
    reduces = training or weight is not None
    assert kernels == FORWARD[0 if training else 2 :] + BACKWARD[0 if reduces else 2 :]
    assert y.stride() == x.stride() and mean.dtype == F32


@pytest.mark.parametrize(("layout", "dtype", "training"), [("first", F32, True), ("last", F16, False)])
def test_cudnn_batch_norm(layout, dtype, training, device, kernels):
    x, dy = operands((3, 8, 4, 6), dtype, f"{layout} {layout}", device)
    weight, bias, *running = vectors(8, F32, device)
    values = (x, weight, bias, *running, training, 0.3, 0.01)
    exact_values = list(map(exactly, values))
    exact_y, *exact_saved = aten.native_batch_norm(*exact_values)
    y, *saved, reserve = served(aten.cudnn_batch_norm, *values)
    assert_all_rounded([y, *saved, *running], [exact_y, *exact_saved, *exact_values[3:5]])
    values = (dy, x, weight, *running, *saved, training, 0.01, ALL)
    if training:
        with faltung.enabled():
            gradients = aten.cudnn_batch_norm_backward(x, dy, weight, *running, *saved, 0.01, reserve)
    else:
        gradients = served(aten.native_batch_norm_backward, *values)
    assert_all_rounded(gradients, aten.native_batch_norm_backward(*map(exactly, values)))
    assert kernels == FORWARD[0 if training else 2 :] + BACKWARD


@pytest.mark.parametrize("wanted", [[False, True, False], [False, False, True], [True, False, False]])
def test_only_the_wanted_gradients_are_made(wanted, device, kernels):
    x, dy = operands((2, 6, 8), F32, "first first", device)
    weight, mean, rstd = randn(6).to(device), *randn(2, 2, 3, seed=1).to(device)
    values = (dy, x, mean, rstd, weight, 2, 6, 8, 3, wanted)
    gradients = served(aten.native_group_norm_backward, *values)
    assert_all_rounded(gradients, aten.native_group_norm_backward(*map(exactly, values)))
    assert kernels == BACKWARD[: 2 + wanted[0]]


def statistics(x):
    """Of batch norm: the result, the mean and the variance."""
    mean, variance = torch.zeros(2, x.shape[1], device=x.device)
    return F.batch_norm(x, mean, variance, training=True, momentum=1.0), mean, variance


@pytest.mark.parametrize("layout", ["first", "last"])
def test_hard_statistics(layout, device, kernels):
    x = randn(2, 5, 50, 50)
    x[:, 0] += 1e4
    x[:, 1] = 1234.567
    x[0, 2, 0, 0] = 1e5
    x[1, 3, 49, 49] = torch.nan
    x[0, 4, 7, 7] = torch.inf
    with faltung.enabled():
        y, mean, variance = (each.cpu() for each in statistics(laid_out(x.to(device), layout)))
    assert kernels == FORWARD
    exact_variance, exact_mean = torch.var_mean(x.double(), (0, 2, 3))
    # Near 10,000, neighbouring floats are 2**-10 apart.
    assert abs(mean[0] - exact_mean[0]) <= 2**-10 and abs(variance[0] / exact_variance[0] - 1) <= 2**-12
    assert mean[1] == x[0, 1, 0, 0] and variance[1] == 0 and not y[:, 1].any()
    assert abs(mean[2] / exact_mean[2] - 1) <= 2**-18 and abs(variance[2] / exact_variance[2] - 1) <= 2**-18
    assert y[:, 3:].isnan().all() and variance[3:].isnan().all() and y[:, :3].isfinite().all()


def step(norm, x, dy):
    x = x.detach().requires_grad_()
    y = norm(x)
    return y, *torch.autograd.grad(y, x, dy)


@pytest.mark.parametrize("norm", [lambda x: F.group_norm(x, 1), F.instance_norm], ids=["group", "instance"])
@pytest.mark.parametrize("shape", [(3, 2, 1300), on_gpu((48, 32, 96, 96))])
def test_batch_invariance(norm, shape, device, kernels, monkeypatch):
    monkeypatch.setattr("faltung.norms.planning.FEWEST_ELEMENTS", 2**62)
    x, dy = operands(shape, F32, "first first", device)
    with faltung.enabled(batch_invariant=True):
        together, alone = step(norm, x, dy), step(norm, x[-1:].clone(), dy[-1:].clone())
    assert kernels == 2 * (FORWARD + BACKWARD)
    assert all(torch.equal(whole[-1:], part) for whole, part in zip(together, alone, strict=True))


def test_alignment_changes_no_bit(device, kernels):
    aligned, misaligned = (
        operands((1, 4, 32), F32, f"{each} {each}", device) for each in ("first", "misaligned")
    )
    with faltung.enabled():
        results = [step(lambda x: F.group_norm(x, 2), *pair) for pair in (aligned, misaligned)]
    assert kernels == 2 * (FORWARD + BACKWARD)
    assert all(map(torch.equal, *results))


@pytest.mark.large
@pytest.mark.parametrize(("kind", "layout"), [("group", "first"), ("batch", "first"), ("batch", "last")])
def test_past_int32(kind, layout, kernels):
    """Every item of the batch is the same, so each has the statistics and the results of one alone."""
    one = operands((1, 16, 256, 256), BF16, "first first", "cuda")
    format_ = torch.channels_last if layout == "last" else torch.contiguous_format
    x, dy = (each.expand(2050, -1, -1, -1).contiguous(memory_format=format_) for each in one)

    def norm(x):
        with torch.autocast("cuda", BF16):
            return (
                F.group_norm(x, 4).to(x.dtype)
                if kind == "group"
                else F.batch_norm(x, None, None, training=True)
            )

    exact = step(norm, *map(exactly, one))
    with faltung.enabled():
        results = step(norm, x, dy)
    assert kernels == FORWARD + BACKWARD and x.numel() > 2**31
    for item in (0, 1024, 2049):
        assert_all_rounded([each[item : item + 1] for each in results], [each.detach() for each in exact])
