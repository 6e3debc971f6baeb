"""The trials that check a binary before it serves, and the binaries themselves."""

import pytest
import torch

from faltung.devices import describe
from faltung.hooks.scatters import OPERATORS
from faltung.launch.kernel import collecting
from faltung.scatters import verification
from faltung.scatters.aten import SCATTERS
from support.compiling import recorded_launches
from support.problems import GPUS


def passes_of(side, channels=3, batch=2):
    """One of each kind. The tensors have no memory."""

    def tensor(*shape, dtype=torch.float32):
        return torch.empty(shape, dtype=dtype, device="meta")

    small, large = (tensor(batch, channels, length, length) for length in (side, 4 * side))
    grid, indices = tensor(batch, 4 * side, 4 * side, 2), small.long()
    calls = {
        "_upsample_bicubic2d_aa_backward": (large, large.shape[2:], small.shape, False, None, None),
        "replication_pad2d_backward": (large, small, [side, 2 * side] * 2),
        "grid_sampler_2d_backward": (large, small, grid, 0, 0, False, [True, True]),
        "nll_loss2d_forward": (small, indices[:, 0], tensor(channels), 1, -side),
        "max_unpool2d": (small, indices, large.shape[2:]),
    }
    return {name: SCATTERS[name].read(OPERATORS[name].arguments(*a)).passes[-1] for name, a in calls.items()}


@pytest.mark.parametrize("name", passes_of(4))
def test_the_kernels_pass_their_trial(name, device):
    assert verification.judge(passes_of(4)[name].trial(), describe(device)).fault is None


@pytest.mark.parametrize("error", [1e-3, torch.nan])
def test_one_wrong_element_fails_a_trial(error, device, monkeypatch):
    trial = passes_of(4)["max_unpool2d"].trial()
    run = trial.build(describe(device))

    def run_wrongly(*operands):
        (y,) = run(*operands)
        y[6, 169] += error
        return (y,)

    monkeypatch.setattr(type(trial), "build", lambda *_: run_wrongly)
    assert "are wrong: element [6, 169]" in verification.judge(trial, describe(device)).fault


@pytest.mark.host
@pytest.mark.parametrize(("side", "channels", "batch"), [(37, 1, 5), (1000, 1000, 3)], ids=["odd", "huge"])
def test_a_trial_has_the_binaries_of_any_size(side, channels, batch, monkeypatch):
    monkeypatch.setattr("faltung.launch.compiler.start", lambda request: request)
    for name, each in passes_of(side, channels, batch).items():
        assert each.wide == (side == 1000), name
        own, checked = (collecting(one.build, GPUS["sm_90"])[1] for one in (each, each.trial()))
        assert own and own == checked, name


@pytest.mark.host
def test_the_kernels_compile_and_check_their_indices():
    with recorded_launches() as launches:
        for each in passes_of(4).values():
            each.build(GPUS["sm_90"])
    binaries = [launch.binary() for launch in launches]
    assert max(binary.registers for binary in binaries) <= 128
    asserting = {binary.name for binary in binaries if b"__assertfail" in binary.cubin}
    assert asserting == {"partial_losses", "claim_outputs"}
