"""PyTorch's own pooling and reflection functions under `enable`, in deterministic mode."""

import contextlib
import warnings

import pytest
import torch
import torch.nn.functional as F

import faltung
from faltung.hooks import pooling
from faltung.pooling import aten, passes
from faltung.pooling.windows import adaptive, fractional
from support.harness import assert_within


@pytest.fixture
def overridden(device, kernels):
    """`kernels`, with the overrides also on the CPU where there is no GPU."""
    with torch.library._scoped_library("aten", "IMPL") as library, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        if device == "cpu":
            pooling.register(library, "CPU")
        yield kernels


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        with faltung.enabled():
            yield
    finally:
        torch.use_deterministic_algorithms(False)


def randn(shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(0))


def gradient_of(function, x):
    x = x.detach().requires_grad_()
    y = function(x)
    return torch.autograd.grad(y, x, randn(y.shape, y.dtype).to(y.device))[0]


def fractional_pool(kernel, size):
    def pool(x):
        samples = randn((*x.shape[:2], len(size))).sigmoid().to(x)
        return getattr(F, f"fractional_max_pool{len(size)}d")(x, kernel, size, _random_samples=samples)

    return pool


def reflect(*padding):
    return lambda x: F.pad(x, padding, "reflect")


def spectrum(x):
    window = torch.hann_window(8, dtype=x.dtype, device=x.device)
    return torch.stft(x, 8, 2, window=window, return_complex=True)


PLANE, VOLUME = (2, 4, 9, 14), (2, 4, 5, 6, 7)
FUNCTIONS = {
    "max 2d": (PLANE, lambda x: F.max_pool2d(x, 3, 2, 1, 2, ceil_mode=True)),
    "max 3d": (VOLUME, lambda x: F.max_pool3d(x, 2)),
    "avg 2d": (PLANE, lambda x: F.avg_pool2d(x, 2, 1, 1, divisor_override=-3)),
    "avg 3d": (VOLUME, lambda x: F.avg_pool3d(x, (3, 2, 2), 2, 1, True, False)),
    "adaptive max 2d": (PLANE, lambda x: F.adaptive_max_pool2d(x, (2, 1))),
    "adaptive max 3d": (VOLUME, lambda x: F.adaptive_max_pool3d(x, (3, 6, 12))),
    "adaptive avg 2d": (PLANE, lambda x: F.adaptive_avg_pool2d(x, (6, 4))),
    "adaptive avg 3d": (VOLUME, lambda x: F.adaptive_avg_pool3d(x, (8, 4, 3))),
    "fractional 2d": (PLANE, fractional_pool(3, (4, 9))),
    "fractional 3d": (VOLUME, fractional_pool(2, (3, 1, 4))),
    "reflection 2d": (PLANE, reflect(13, 12, -2, 3)),
    "reflection 3d": (VOLUME, reflect(1, 2, 0, 0, 2, 2)),
}
OTHER_FORMS = {
    "adaptive avg 1d": ((2, 3, 11), lambda x: F.adaptive_avg_pool1d(x, 4)),
    "adaptive max without a batch": (PLANE[1:], lambda x: F.adaptive_max_pool2d(x, 5)),
    "reflection 1d": ((2, 3, 11), reflect(3, 10)),
    "stft": ((2, 20), spectrum),
}


def check(function, x, kernels):
    """On the same device, since fractional pooling draws its windows differently on each."""
    expected = gradient_of(function, x.contiguous())
    assert not kernels
    with deterministic():
        actual = gradient_of(function, x)
    assert kernels and set(kernels) <= {"pool_gradient", "sparse_max_gradient"}
    torch.testing.assert_close(actual, expected, rtol=1e-12, atol=1e-12)
    return actual


def stock_strides_on_a_gpu(name, function, x):
    if x.is_cuda:
        return gradient_of(function, x).stride()
    keeps_layout = name in ("max 2d", "max 3d", "avg 2d", "adaptive max 2d", "adaptive avg 2d")
    return (x if keeps_layout else x.contiguous()).stride()


@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradients_match_pytorch(name, layout, device, overridden):
    shape, function = FUNCTIONS[name]
    x = randn(shape).to(device)
    if layout == "last":
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    assert check(function, x, overridden).stride() == stock_strides_on_a_gpu(name, function, x)


@pytest.mark.parametrize("name", OTHER_FORMS)
def test_other_forms_reach_the_kernels(name, device, overridden):
    shape, function = OTHER_FORMS[name]
    check(function, randn(shape).to(device), overridden)


def test_3d_max_pooling_keeps_channels_last_without_a_batch(device, overridden):
    x = randn((5, 6, 7, 4)).to(device).movedim(-1, 0)
    assert check(FUNCTIONS["max 3d"][1], x, overridden).stride() == x.stride()


def test_complex_reflection(device, overridden):
    check(reflect(3, 10), randn((2, 3, 11), torch.complex128).to(device), overridden)


@pytest.mark.parametrize("name", ["avg 3d", "adaptive max 2d", "reflection 2d"])
def test_an_empty_batch(name, device, overridden):
    shape, function = FUNCTIONS[name]
    with deterministic():
        assert gradient_of(function, torch.empty(0, *shape[1:], device=device)).shape == (0, *shape[1:])


def test_only_deterministic_mode_replaces_a_gradient(device, overridden):
    shape, function = FUNCTIONS["adaptive avg 2d"]
    x = randn(shape).to(device)
    with faltung.enabled():
        gradient_of(function, x)
    assert overridden == []
    with faltung.enabled(deterministic=True):
        gradient_of(function, x)
    assert overridden == ["pool_gradient"]


def test_a_deterministic_policy_raises_without_the_kernels(device, overridden, monkeypatch):
    monkeypatch.setattr(passes, "has_kernels", lambda device: False)
    x = randn(PLANE).to(device)
    with faltung.enabled(deterministic=True):
        assert gradient_of(FUNCTIONS["max 2d"][1], x).any()
        with pytest.raises(faltung.FaltungError, match="needs Triton"):
            gradient_of(FUNCTIONS["adaptive avg 2d"][1], x)


@pytest.mark.parametrize(
    ("name", "dy_shape", "arguments"),
    [
        ("avg_pool3d_backward", (1, 2, 3, 2, 2), ([2], [2], [0], False, True, None)),
        ("avg_pool3d_backward", (1, 2, 2, 2, 2), ([2], [2], [0], False, True, 0)),
        ("avg_pool3d_backward", (1, 2, 2, 2, 2), ([2, 2], [2], [0], False, True, None)),
        ("reflection_pad3d_backward", (1, 2, 6, 6, 7), ([1] * 6,)),
    ],
)
def test_pytorch_rejects_what_it_would(name, dy_shape, arguments, device, overridden):
    dy, x = torch.ones(dy_shape, device=device), torch.ones(1, 2, 4, 4, 4, device=device)
    with deterministic(), pytest.raises(RuntimeError):
        getattr(torch.ops.aten, name)(dy, x, *arguments)
    assert overridden == []


def test_half_precision_gradients_are_summed_in_float32(device, kernels):
    """Each input is in 64 windows, whose gradients would swamp one another in float16."""
    dy, x = randn((1, 8, 16, 16)).half().to(device), torch.empty(1, 8, 2, 2, device=device).half()
    actual = aten.gradient("_adaptive_avg_pool2d_backward", dy, x)
    expected = 64 * F.avg_pool2d(dy.double(), 8)
    assert_within(actual, expected, 2.0**-11 * expected.abs() + 1e-5, "gradient")


def span(axis, window):
    start, end = ((window * axis.step + shift) // axis.scale - axis.padding for shift in (0, axis.extent))
    return start, end


@pytest.mark.host
def test_adaptive_windows_are_pytorchs():
    for size in range(1, 20):
        ramp = torch.arange(size, dtype=torch.float32)[None]
        for count in range(1, 25):
            ends, starts = F.adaptive_max_pool1d(ramp, count)[0] + 1, -F.adaptive_max_pool1d(-ramp, count)[0]
            spans = [span(adaptive(size, count), window) for window in range(count)]
            assert spans == list(zip(starts.tolist(), ends.tolist(), strict=True))


@pytest.mark.host
@pytest.mark.parametrize(("size", "count"), [(9, 7), (31, 11), (100, 71), (1000, 998), (2**25 + 5, 4001)])
def test_fractional_windows_stay_in_their_bounds(size, count):
    """PyTorch's formula for a window's start, in float32, for offsets up to the largest."""
    kernel, window = 3, torch.arange(count - 1)
    offsets = torch.cat([torch.linspace(0, 1, 200), torch.tensor([1 - 2.0**-24])])[:, None]
    step = torch.tensor(size - kernel, dtype=torch.float32) / (count - 1)
    starts = ((window + offsets) * step).long() - (offsets * step).long()
    low, high = span(fractional(size, count, kernel), window)
    assert (starts >= low).all() and (starts + kernel <= high).all()
