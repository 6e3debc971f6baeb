"""PyTorch's and NVIDIA's own switches for convolutions."""

import functools

import pytest
import torch
import torch.nn.functional as F

import faltung
from faltung import selection
from faltung.algorithms import stock
from faltung.calls import state
from faltung.calls.problems import layer_problems
from faltung.policy import Policy
from faltung.selection.choice import nothing_serves
from faltung.selection.listing import Listing
from faltung.selection.store.folder import Store
from faltung.selection.store.records import Record
from support.problems import GPUS, make_problem

GRADIENT = make_problem("dgrad", (8, 8), 3, device=GPUS["sm_90"])


@pytest.fixture
def set_variable(monkeypatch):
    """A process reads each of them once for a policy."""

    def set_and_forget(name, value):
        monkeypatch.setenv(name, value)
        state._following.cache_clear()

    yield set_and_forget
    state._following.cache_clear()


@pytest.mark.host
@pytest.mark.parametrize("tf32", [None, True])
def test_nvidias_override_gives_true_float32_and_records_of_its_own(tf32, set_variable):
    def gradient():
        policy = state.resolve(Policy(tf32=tf32))
        return layer_problems(GRADIENT.x, GRADIENT.w, GRADIENT.device, tf32=policy.tf32)["dgrad"]

    torch.backends.cudnn.conv.fp32_precision = "tf32"
    store, before = Store(Policy()), gradient()
    store.save(Record(before, store.load(before).environment, searches={}))
    set_variable("NVIDIA_TF32_OVERRIDE", "0")
    after = gradient()
    assert (before.tf32, after.tf32) == (True, False)
    assert store.sizes(before) and not store.sizes(after)
    assert stock.ALGORITHM.candidate(after, "torch").id == "torch"


@pytest.fixture(params=["torch.backends.cudnn.enabled", "TORCH_CUDNN_V8_API_DISABLED"])
def turn_cudnn_off(request, monkeypatch, set_variable):
    def turn_off():
        if request.param.isupper():
            set_variable(request.param, "1")
        else:
            monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
        return request.param

    return turn_off


@pytest.mark.host
def test_cudnn_is_left_out_once_pytorch_is_told_to(turn_cudnn_off):
    assert "cudnn" in Listing(GRADIENT, state.resolve(Policy())).preferences
    switch = turn_cudnn_off()
    assert "cudnn" not in Listing(GRADIENT, state.resolve(Policy())).preferences
    forced = Listing(GRADIENT, state.resolve(Policy(force="cudnn")))
    assert not list(forced.eligible())
    assert f"{switch} is" in str(nothing_serves(forced, Record(GRADIENT, {})))


@pytest.mark.gpu
def test_a_call_that_cudnn_has_served_is_refused_once_it_is_off(randn, monkeypatch):
    x, w = randn(2, 8, 9, 9, dtype=torch.bfloat16), randn(8, 8, 3, 3, dtype=torch.bfloat16)
    with faltung.enabled(force="cudnn"):
        F.conv2d(x, w)
        monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
        with pytest.raises(faltung.NoCandidateError, match=r"cudnn\.enabled is False"):
            F.conv2d(x, w)
    assert faltung.stats().calls == 1


@pytest.mark.host
@pytest.mark.parametrize("operation", ["conv", "matmul"])
def test_onednns_lower_precision_is_off_only_while_a_layer_is_tried(operation, monkeypatch, request):
    flags, run, seen = getattr(torch.backends.mkldnn, operation), stock._OneCall._run, []
    request.addfinalizer(functools.partial(setattr, flags, "fp32_precision", flags.fp32_precision))
    flags.fp32_precision = "bf16"
    monkeypatch.setattr(
        stock._OneCall, "_run", lambda *values: seen.append(flags.fp32_precision) or run(*values)
    )
    with faltung.enabled(force="torch"):
        F.conv2d(torch.ones(2, 16, 9, 9), torch.ones(16, 16, 3, 3))
    assert seen == ["ieee", "bf16"]


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_tuning_may_wait_where_the_users_code_may_not(randn):
    x, w = randn(2, 8, 9, 9), randn(8, 8, 3, 3)
    torch.cuda.set_sync_debug_mode("error")
    try:
        faltung.conv(x, w, policy=Policy(force="gemm", search="heuristic"))
        assert torch.cuda.get_sync_debug_mode() == 2
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert selection.stats().checked == 1
