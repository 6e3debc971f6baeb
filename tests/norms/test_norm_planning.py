"""Tiles, binaries, their trials against float64, and the policy's field."""

import logging
import pickle
import random
from concurrent.futures import Future

import pytest
import torch
import torch.nn.functional as F

import faltung
from faltung import compat
from faltung.api.packed import policy_text, read_policy
from faltung.hooks import switch
from faltung.launch import compiler
from faltung.launch.kernel import collecting
from faltung.norms import passes, planning, verification
from faltung.norms.forms import BackwardForm, Dense, ForwardForm, Sizes
from faltung.norms.jobs import Job, with_planes_as_channels
from faltung.norms.tiling import tiling_for
from faltung.norms.verification import judge, trial_for
from faltung.policy import policy_from_environment
from faltung.problem import Device
from norms.checks import FORWARD, assert_rounded, exactly, randn
from support.compiling import recorded_launches

H100 = Device("cuda", 0, "H100", (9, 0), 132, 232448)
F32, BF16 = torch.float32, torch.bfloat16
FIRST, LAST = Dense(BF16, False), Dense(BF16, True)


def forms(x, y):
    return ForwardForm(x, y, F32, F32), BackwardForm(y, x, y, F32, F32, F32)


@pytest.fixture
def binaries(monkeypatch):
    """Gives a pass's requests to the compiler, which is not started."""
    monkeypatch.setattr(compiler, "start", lambda request: request)
    return lambda *arguments: collecting(passes.pass_of, *arguments)[1]


@pytest.mark.host
def test_a_trial_runs_the_binaries_of_its_call(binaries):
    choose = random.Random(0).choice
    for _ in range(100):
        channels, across_batch = choose([1, 2, 6, 20, 96, 2048]), choose([False, True])
        groups = channels if across_batch else choose([1, channels])
        sizes = Sizes(choose([1, 2, 77]), channels, choose([1, 49, 198, 3136, 2**21]), groups, across_batch)
        for form in forms(choose([FIRST, LAST, Dense(F32, False)]), choose([FIRST, LAST])):
            tiling = tiling_for(form, sizes, H100, choose([False, True]))
            trial = trial_for(form, sizes, tiling, H100)
            assert binaries(*trial) == binaries(form, sizes, tiling, H100)
            assert trial.tiling.reducing.parts(trial.sizes) > 1
            assert trial.sizes.batch * trial.sizes.channels * trial.sizes.positions < 2**21


@pytest.mark.host
@pytest.mark.parametrize("layout", [FIRST, LAST])
def test_new_sizes_share_a_few_binaries(layout, binaries):
    form, requests = forms(layout, layout)[0], set()
    for side in range(150, 250):
        sizes = Sizes(side % 5 + 1, 128, side * (side + 3), 32)
        requests.update(binaries(form, sizes, tiling_for(form, sizes, H100, False), H100))
    assert len(requests) <= (2 * 4 + 3 if layout is FIRST else 2 + 3)


@pytest.mark.host
def test_a_channels_last_layer_has_the_same_binaries_at_any_image_size(binaries):
    for form in forms(LAST, LAST):
        all_sizes = [Sizes(2, 256, side * (side + 1), 256, across_batch=True) for side in range(20, 900, 37)]
        assert (
            len({binaries(form, each, tiling_for(form, each, H100, False), H100) for each in all_sizes}) == 1
        )


@pytest.mark.host
@pytest.mark.parametrize("layout", [FIRST, LAST])
def test_one_sample_keeps_every_multiprocessor_busy(layout):
    sizes = Sizes(1, 32, 64**3, 1)
    for form in forms(layout, layout):
        tiling = tiling_for(form, sizes, H100, False)
        assert min(tile.programs(sizes) for tile in tiling[:2]) >= 3 * H100.multiprocessors


@pytest.mark.host
def test_rows_past_int32_are_declined():
    form = forms(FIRST, FIRST)[0]
    assert tiling_for(form, Sizes(4, 2, 2**29, 2), H100, False)
    assert tiling_for(form, Sizes(4, 2, 2**29, 2, across_batch=True), H100, False) is None


@pytest.mark.host
@pytest.mark.parametrize(
    "gpu", [H100, Device("cuda", 0, "RTX 5090", (12, 0), 170, 101376)], ids=lambda gpu: gpu.name
)
def test_the_kernels_compile(gpu):
    sizes = Sizes(8, 64, 49, 64, across_batch=True)
    with recorded_launches() as launches:
        for form in forms(FIRST, FIRST):
            passes.pass_of(form, sizes, tiling_for(form, sizes, gpu, False), gpu)
    assert len({launch.binary().name for launch in launches}) == 6


@pytest.mark.parametrize(
    "form",
    [
        ForwardForm(FIRST, FIRST, BF16, None, None, BF16, training=False),
        ForwardForm(FIRST, FIRST, F32, F32, F32, F32),
        BackwardForm(FIRST, FIRST, FIRST, F32, F32, F32, from_variance=True, training=False),
        BackwardForm(FIRST, FIRST, FIRST, F32, F32, F32),
        ForwardForm(LAST, LAST, F32, F32, activation="silu"),
        BackwardForm(LAST, LAST, LAST, F32, F32, F32, activation="relu", bias=F32),
    ],
)
def test_right_kernels_pass_their_trial(form, device):
    sizes, described = Sizes(2, 8, 24, 8, across_batch=True), faltung.devices.describe(device)
    assert judge(trial_for(form, sizes, tiling_for(form, sizes, described, False), described)).fault is None


@pytest.mark.parametrize("form", [ForwardForm(FIRST, FIRST, F32, F32, F32, F32), forms(FIRST, FIRST)[1]])
def test_small_planes_are_read_in_vectors_and_pass_their_trial(form, device):
    described = faltung.devices.describe(device)
    form, sizes, *_ = with_planes_as_channels(Job(form, Sizes(64, 8, 3, 8, across_batch=True), {}, {}, {}))
    tiling = tiling_for(form, sizes, described, False)
    trial = trial_for(form, sizes, tiling, described)
    assert tiling.mapping.channel_run == 8 and trial.sizes.sharing > 1 and judge(trial).fault is None


@pytest.mark.parametrize("is_wrong", [False, True])
def test_only_kernels_that_pass_serve(is_wrong, device, kernels, monkeypatch, caplog):
    call = passes.Forward.__call__
    monkeypatch.setattr(
        passes.Forward, "__call__", lambda self, eps, **rest: call(self, eps=eps * (not is_wrong), **rest)
    )
    monkeypatch.setattr(verification, "verdicts", {})
    monkeypatch.setattr(verification, "judge", judge)
    compat.warn_once.cache_clear()
    x, state = randn(2, 4, 24).to(device), torch.get_rng_state()
    with faltung.enabled(), caplog.at_level(logging.WARNING, "faltung"):
        assert_rounded(F.group_norm(x, 2, eps=0.5), F.group_norm(exactly(x), 2, eps=0.5))
    assert kernels == FORWARD * (1 if is_wrong else 2)  # the trial comes first
    assert ("are wrong" in caplog.text) == is_wrong
    assert torch.equal(torch.get_rng_state(), state)


def test_a_trial_runs_outside_the_callers_modes(device, kernels, monkeypatch):
    """A vectorised Jacobian's backward pass forbids random numbers."""
    monkeypatch.setattr(verification, "verdicts", {})
    monkeypatch.setattr(verification, "judge", judge)
    x = randn(1, 4, 3).to(device)

    def jacobian(x):
        return torch.autograd.functional.jacobian(
            lambda x: F.batch_norm(x, None, None, training=True)[0, 0, :2], x, vectorize=True
        )

    with faltung.enabled():
        assert_rounded(jacobian(x), jacobian(exactly(x)))
    assert "input_gradient" in kernels
    assert [verdict.fault for verdict in verification.verdicts.values()] == [None, None]


def test_a_background_search_waits_for_no_compiler(device, kernels, monkeypatch):
    monkeypatch.setattr(verification, "verdicts", {})
    x = randn(2, 4, 24).to(device)
    with monkeypatch.context() as compiling, faltung.enabled(search="background"):
        compiling.setattr(planning, "collecting", lambda *_: (None, (Future(),)))
        assert_rounded(F.group_norm(x, 2), F.group_norm(exactly(x), 2))
    assert kernels == [] and not verification.verdicts


def test_no_trial_runs_during_a_capture(device, kernels, monkeypatch):
    monkeypatch.setattr(verification, "verdicts", {})
    monkeypatch.setattr(planning, "is_capturing", lambda device: True)
    x = randn(2, 4, 24).to(device)
    with faltung.enabled():
        assert_rounded(F.group_norm(x, 2), F.group_norm(exactly(x), 2))
    with faltung.enabled(deterministic=True), pytest.raises(faltung.FaltungError, match="captur"):
        F.group_norm(x, 2)
    assert kernels == [] and not verification.verdicts


@pytest.mark.host
@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="the overrides are for CUDA")
def test_nothing_is_registered_for_a_policy_without_norms():
    def table():
        return [torch._C._dispatch_dump(f"aten::{name}") for name in ("native_batch_norm", "group_norm")]

    switch.remove_overrides()
    stock = table()
    faltung.enable(norms=False)
    assert table() == stock
    faltung.enable()
    assert all(now != before for now, before in zip(table(), stock, strict=True))
    switch.remove_overrides()
    assert table() == stock


@pytest.mark.host
def test_policies_saved_without_the_field_still_load(monkeypatch):
    released = "(64, None, False, 'measure', '300.0', None, (), (), None, True, None, None)"
    policy = faltung.Policy(workspace_limit=64, tf32=True)
    assert read_policy(released) == policy
    pickled = faltung.Policy(workspace_limit=64, tf32=True)
    del vars(pickled)["norms"]
    assert len({pickle.loads(pickle.dumps(pickled)), policy}) == 1
    monkeypatch.setenv("FALTUNG_NORMS", "0")
    assert read_policy(policy_text(policy_from_environment())).norms is False
