"""Layers that have exhausted other libraries' memory or overflowed their offsets, through the public API.

Results are compared with float64 on patches of the operands, at both ends and where offsets pass 2**31.
"""

import itertools

import pytest
import torch
import torch.nn.functional as F

import faltung

pytestmark = pytest.mark.large
MIB = 2**20
LAYOUTS = pytest.mark.parametrize("channels_last", [False, True], ids=["first", "last"])


@pytest.fixture(autouse=True)
def return_memory():
    torch.manual_seed(0)
    yield
    torch.cuda.empty_cache()


def random(shape, dtype, channels_last=False):
    if channels_last:
        return random((shape[0], *shape[2:], shape[1]), dtype).movedim(-1, 1)
    return torch.randn(shape, dtype=dtype, device="cuda")


def with_peak(call):
    """The result of a planned call, and the most that it requested beyond that result."""
    call().fill_(float("nan"))  # the next result gets this memory, where a missed element then shows
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    torch.cuda.reset_peak_memory_stats()
    result = call()
    return result, torch.cuda.memory_stats()["requested_bytes.all.peak"] - before - result.nbytes


def positions(result, *others):
    """The corners, random places, and those where any tensor's offset passes a power of 2."""
    size = result.shape[2:]
    found = list(itertools.product(*[(0, length - 1) for length in size]))
    found += zip(*[torch.randint(length, (24,)).tolist() for length in size], strict=True)
    for tensor in (result, *others):
        for offset in (2**power + step for power in (29, 30, 31) for step in (-1, 0)):
            axes = zip(tensor.stride()[2:], tensor.shape[2:], size, strict=True)
            found.append(tuple(min(offset // stride % own, length - 1) for stride, own, length in axes))
    return found


def assert_right_at_positions(y, x, w, *, padding=0, groups=1, product_error=2**-16):
    """For stride 1: every channel of every sample, at each position."""
    weight = w.double().cpu().unflatten(0, (groups, -1)).flatten(2)
    for position in positions(y, x):
        window, missing = [], []
        for at, kernel, size in zip(position, w.shape[2:], x.shape[2:], strict=True):
            start, stop = at - padding, at - padding + kernel
            window.append(slice(max(start, 0), stop))
            missing = [max(-start, 0), max(stop - size, 0), *missing]
        patch = F.pad(x[(..., *window)].double().cpu(), missing).unflatten(1, (groups, -1)).flatten(2)
        products = (patch[:, :, None] * weight).flatten(1, 2)
        expected = products.sum(-1)
        bound = product_error * products.norm(dim=-1) + torch.finfo(y.dtype).eps * expected.abs()
        actual = y[(..., *position)].double().cpu()
        assert ((actual - expected).abs() <= bound).all(), f"at {position}: {actual}, not {expected}"


@LAYOUTS
def test_a_wide_video_layer_runs_inside_64_mib(channels_last):
    x = random((1, 256, 5, 1090, 1922), torch.float32, channels_last)
    w = random((64, 256, 3, 3, 3), torch.float32, channels_last)
    policy = faltung.Policy(workspace_limit="64MiB", search="heuristic", tf32=True)
    y, peak = with_peak(lambda: faltung.conv(x, w, policy=policy))
    assert y.shape == (1, 64, 3, 1088, 1920)
    assert peak <= 64 * MIB
    assert_right_at_positions(y, x, w, product_error=2**-7)


def test_a_transposed_layer_on_a_gigapixel_needs_no_workspace():
    x = random((1024, 1, 1024, 1024), torch.float16)
    w = torch.full((1, 1, 1, 1), -1.5, dtype=torch.float16, device="cuda")
    policy = faltung.Policy(workspace_limit=0, search="heuristic")
    y, peak = with_peak(lambda: faltung.conv(x, w, transposed=True, policy=policy))
    assert peak == 0
    assert torch.equal(y, x * -1.5)  # one exact product, rounded once


@LAYOUTS
@pytest.mark.parametrize("force", [None, "implicit_gemm"])
def test_a_tensor_over_2_gib_is_right_at_the_far_end(channels_last, force):
    x = random((1, 16, 124, 1282, 722), torch.bfloat16, channels_last)
    w = random((16, 16, 1, 3, 3), torch.bfloat16, channels_last)
    assert x.numel() < 2**31 < x.nbytes
    y = faltung.conv(x, w, policy=faltung.Policy(search="heuristic", force=force))
    assert y.shape == (1, 16, 124, 1280, 720)
    assert_right_at_positions(y, x, w)


@LAYOUTS
@pytest.mark.parametrize(("force", "channels"), [("sliding", 3), ("sliding", 16), ("halo", 16)])
def test_hoppers_kernels_past_2_to_31_elements(channels_last, force, channels):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs a Hopper GPU")
    x = random((1, channels, 17000, 16000), torch.bfloat16, channels_last)
    w = random((16, channels, 3, 3), torch.bfloat16, channels_last)
    options = {"padding": 1, "policy": faltung.Policy(search="heuristic", force=force)}
    dy = faltung.conv(x, w, **options)
    assert dy.numel() > 2**32
    assert_right_at_positions(dy, x, w, padding=1)

    dy.zero_()[:, :, -1].normal_()
    near = F.pad(x[0, :, -2:].double(), (1, 1, 0, 1))
    expected = torch.einsum("kp,cijp->kcij", dy[0, :, -1].double(), near.unfold(2, 16000, 1))
    dw = faltung.conv_weight_grad(dy, x, w.shape, **options)
    torch.testing.assert_close(dw.double(), expected, rtol=2**-7, atol=2**-14 * 16000**0.5)


@LAYOUTS
class TestOneSampleOver2To31Elements:
    shape = (1, 2, 32800, 32800)
    geometry = {"padding": 1, "groups": 2}  # noqa: RUF012

    @pytest.fixture
    def policy(self):
        return faltung.Policy(search="heuristic")

    def test_forward(self, channels_last, policy):
        x, w = random(self.shape, torch.bfloat16, channels_last), random((2, 1, 3, 3), torch.bfloat16)
        assert x.numel() > 2**31
        y = faltung.conv(x, w, **self.geometry, policy=policy)
        assert y.shape == self.shape
        assert_right_at_positions(y, x, w, **self.geometry)

    def test_input_gradient(self, channels_last, policy):
        dy, w = random(self.shape, torch.bfloat16, channels_last), random((2, 1, 3, 3), torch.bfloat16)
        dx = faltung.conv_input_grad(dy, w, self.shape, **self.geometry, policy=policy)
        assert dx.shape == self.shape
        assert_right_at_positions(dx, dy, w.flip(2, 3), **self.geometry)

    def test_weight_gradient(self, channels_last, policy):
        # Among a billion terms a lost far end would hide in the rounding, so only a few rows are not zero.
        x = random(self.shape, torch.bfloat16, channels_last)
        dy = torch.zeros_like(x)
        expected = torch.zeros(2, 1, 3, 3, dtype=torch.float64, device="cuda")
        for row in (0, 16368, 32672, 32736, 32799):  # offsets pass 2**30 and 2**31 in the middle three
            dy[0, :, row].normal_()
            near = x[0, :, max(row - 1, 0) : row + 2].double()
            near = F.pad(near, (1, 1, int(row == 0), int(row == 32799)))
            expected[:, 0] += torch.einsum("cp,cijp->cij", dy[0, :, row].double(), near.unfold(2, 32800, 1))
        dw = faltung.conv_weight_grad(dy, x, (2, 1, 3, 3), **self.geometry, policy=policy)
        scale = (5 * 32800) ** 0.5
        torch.testing.assert_close(dw.double(), expected, rtol=2**-7, atol=2**-14 * scale)
