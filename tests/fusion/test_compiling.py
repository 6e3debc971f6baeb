"""The pass among other passes, caches, graph breaks and exports, and under the policy's demands."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass

import faltung
from faltung import compat, selection
from faltung.fusion import passes
from faltung.policy import Policy
from faltung.selection.store.plan_files import export_plans
from support.fusing import check, maker, step, targets

FUSED, STOCK = "faltung.packed_conv.default", "aten.convolution.default"
HOOKS = ("joint_custom_post_pass", "post_grad_custom_post_pass")


def block(x, w):
    return F.conv2d(x, w, padding=1).relu()


@pytest.fixture
def tensors(device):
    return maker(device)(2, 4, 6, 6), maker(device)(4, 4, 3, 3)


def are_fused(graphs):
    return [FUSED in targets(graph) for graph in graphs]


def test_until_a_policy_fuses_nothing_is_added(tensors, graphs):
    compiled = torch.compile(block)
    for fields in ({}, {"deny": "fft"}):
        check(block, *tensors, compiled=compiled, fuse=False, **fields)
    assert are_fused(graphs) == [False]


def test_each_policy_has_its_own_graph(tensors, graphs):
    compiled = torch.compile(block)
    for _ in range(2):
        check(block, *tensors, compiled=compiled)
        compiled(*tensors)
        check(block, *tensors, compiled=compiled, deny="fft")
        check(block, *tensors, compiled=compiled, fuse=False)
    assert are_fused(graphs) == [True, False, True]


@pytest.mark.host
def test_a_graph_stays_where_faltung_has_no_kernels(graphs, said, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    check(block, maker("cpu")(2, 4, 6, 6), maker("cpu")(4, 4, 3, 3))
    assert said() == ["Faltung's kernels don't run on cpu (needs a GPU)"]
    assert STOCK in targets(graphs[0]) and len(faltung.stats()) == 1


def test_graph_breaks(device, graphs):
    def broken(x, w):
        y = block(x, w)
        torch._dynamo.graph_break()
        return block(y.view(2, 4, 3, 12), w)

    new = maker(device, grad=True)
    check(broken, new(2, 4, 6, 6), new(4, 4, 3, 3))
    assert are_fused(graphs) == [True, True, False, False]
    assert all("faltung.packed_conv_backward.default" in targets(graph) for graph in graphs[2:])


def test_checkpointing(device, graphs):
    def twice(x, w):
        return torch.utils.checkpoint.checkpoint(lambda x: block(block(x, w), w), x, use_reentrant=False)

    new = maker(device, grad=True)
    check(twice, new(2, 4, 6, 6), new(4, 4, 3, 3))
    assert are_fused(graphs) == [True, True]


class Noting(CustomGraphPass):
    def __init__(self, name="noting"):
        self.name, self.seen = name, []

    def __call__(self, graph):
        self.seen.append(targets(graph))

    def uuid(self):
        return self.name


@pytest.mark.parametrize("hook", HOOKS)
def test_a_users_pass_runs_first(hook, tensors, graphs):
    given, configured = Noting(), Noting()
    check(block, *tensors, compiled=torch.compile(block, options={hook: given}))
    with config.patch({hook: configured}):
        check(block, *tensors)
    assert are_fused(graphs) == [True, True]
    assert [[STOCK in seen for seen in each.seen] for each in (given, configured)] == [[True], [True]]


def test_the_caches_key_has_the_policy_the_release_and_the_users_pass(monkeypatch):
    def key(theirs=None, **fields):
        added = passes.options(Policy(**fields), lambda name: theirs)[HOOKS[1]]
        each_pass = added if isinstance(added, list) else [added]
        keys = tuple(each.uuid() if isinstance(each, CustomGraphPass) else None for each in each_pass)
        return keys if all(keys) else None

    keys = [key(), key(force="gemm"), key(Noting("a")), key(Noting("b"))]
    assert key() == keys[0] and key(lambda graph: None) is None
    monkeypatch.setattr(passes, "_release", lambda: "another")
    assert len({None, *keys, key()}) == 6


@pytest.mark.slow
def test_both_caches_hit_and_never_for_another_policy(device, tmp_path, monkeypatch):
    """The graph is Faltung's call alone, so nothing needs the C++ compiler."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    new, hits = maker(device), []
    tensors = [t.contiguous(memory_format=torch.channels_last) for t in (new(2, 4, 6, 6), new(4, 4, 3, 3))]
    for fields in ({}, {}, {"deny": "fft"}):
        torch.compiler.reset()
        counters.clear()
        check(block, *tensors, **fields)
        hits.append(
            (counters["aot_autograd"]["autograd_cache_hit"], counters["inductor"]["fxgraph_cache_hit"])
        )
    assert hits == [(0, 0), (1, 1), (0, 0)]


@pytest.mark.host
def test_what_the_limit_refuses_stays_unfused(graphs, said):
    """On a CPU this candidate needs scratch memory for the epilogue, and none without it."""
    x, w = maker("cpu", torch.float32)(2, 4, 6, 6), maker("cpu", torch.float32)(4, 4, 1, 1)
    check(lambda x, w: F.gelu(F.conv2d(x, w) + x), x, w, force="gemm:direct", workspace_limit=0)
    assert said()[0].startswith("not fused with sum, gelu: the policy has no candidate")
    assert said()[1:] == ["fused with nothing; channels-last"]


@pytest.mark.parametrize("fields", [{"force": "gemm"}, {"workspace_limit": "1MiB"}, {"deterministic": True}])
def test_demands_hold_for_fused_calls(fields, tensors, graphs, said):
    check(block, *tensors, **fields)
    assert said() == ["fused with relu"]
    (row,) = faltung.stats()
    assert row.algorithm == fields.get("force", row.algorithm)
    assert "workspace_limit" not in fields or row.workspace <= 2**20


@pytest.mark.host
def test_a_gradient_that_cant_be_channels_last_keeps_the_forward_graph_too(graphs, said):
    """On a CPU, PyTorch's kernel is refused this weight gradient when it is channels-last."""
    new = maker("cpu", torch.float32, grad=True)
    check(lambda x, w: F.conv1d(x, w, stride=2), new(2, 4, 8), new(4, 4, 1), force="torch")
    assert are_fused(graphs) == [False, False]
    assert all("no candidate for the wgrad" in line for line in said())


def residual_blocks(x, w, bias):
    y = F.conv2d(x, w, bias, padding=1).relu()
    return F.conv2d(F.conv2d(y, w, padding=1) + y, w) * 2 + F.conv2d(x, w)


@pytest.mark.parametrize("source", ["store", "plan file"])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["first", "last"])
@pytest.mark.parametrize("grad", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("fused", [False, True], ids=["unfused", "fused"])
def test_stored_choices_serve_in_the_form_that_was_tuned(
    fused, grad, layout, source, device, graphs, said, tmp_path
):
    new, fields = maker(device, grad=grad), {"search": "stored"}
    tensors = [each.contiguous(memory_format=layout) for each in (new(2, 4, 6, 6), new(4, 4, 3, 3))], new(4)
    check(residual_blocks, *tensors[0], tensors[1], search="measure", tune_budget=0, fuse=fused)
    tuned = {row.problem for row in faltung.stats()}
    if source == "plan file":
        export_plans(tmp_path / "plans.json", Policy())
        fields |= {"plans": tmp_path / "plans.json", "cache_dir": tmp_path / "empty"}
    torch.compiler.reset()
    selection.reset()
    graphs.clear()
    check(residual_blocks, *tensors[0], tensors[1], **fields)
    served = {row.problem for row in faltung.stats()}
    if fused:
        assert served == tuned and FUSED in targets(graphs[0])
    else:
        assert len(served) == len(tuned) and not any(problem.epilogue.steps for problem in served)
    assert FUSED in targets(graphs[0]) or any("no choice is stored" in line for line in said())


def test_the_caches_key_follows_what_is_stored(tensors):
    def key():
        return passes.Fusion(Policy(search="stored")).key()

    before = key()
    with faltung.enabled(search="measure"):
        block(*tensors)
    assert before != key() == key()


@pytest.mark.parametrize(
    ("function", "fields", "reason"),
    [
        (block, {"batch_invariant": True}, "the batch's size"),
        (block, {"force": "gemm"}, "dynamic"),
        (lambda x, w: block(x[:0], w), {}, "no algorithm"),
        (lambda x, w: torch.cond(x.sum() > 0, block, block, (x, w)), {}, "calls cond"),
    ],
    ids=["batch_invariant", "dynamic", "empty", "cond"],
)
def test_the_log_says_why_a_graph_stays(function, fields, reason, tensors, graphs, said):
    check(function, *tensors, compiled=torch.compile(function, dynamic=reason == "dynamic"), **fields)
    assert not any(are_fused(graphs)) and reason in said()[-1]


@pytest.mark.parametrize("name", ["install_guard", "topological_sort"])
def test_without_a_private_name_graphs_stay_with_a_warning(name, tensors, graphs, monkeypatch, caplog):
    getattr(compat, name)  # which keeps it in the module
    monkeypatch.delattr(compat, name)
    monkeypatch.setitem(compat._NAMES, name, compat.Private("torch:gone"))
    compat.warn_once.cache_clear()
    check(block, *tensors)
    assert are_fused(graphs) == [False] and "torch.gone" in caplog.text


def test_exports_and_aotinductor_get_no_operator_of_faltungs(tensors, monkeypatch):
    given = []
    monkeypatch.setattr(
        torch._inductor.compile_fx,
        "compile_fx",
        lambda graph, inputs, config_patches, **_: given.append(config_patches) or graph,
    )
    model = torch.nn.Conv2d(4, 4, 3).to(tensors[0])
    with faltung.enabled():
        program = torch.export.export(model, tensors[:1]).run_decompositions()
        ahead_of_time = torch._TorchCompileAOTInductorWrapper(None, None, None)
        step(torch.compile(block, backend=ahead_of_time), tensors)
        assert not any(hook in options for options in given for hook in HOOKS) and len(given) == 1
        assert [getattr(config, hook) for hook in HOOKS] == [None, None]
    assert targets(program.graph) == [STOCK]


def normed_layers():
    return torch.nn.Sequential(
        torch.nn.Conv2d(4, 8, 3), torch.nn.GroupNorm(2, 8), torch.nn.Conv2d(8, 3, 1)
    ).eval()


@pytest.mark.host
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_onnx_file_runs_without_faltung(tmp_path):
    reference, model, x = pytest.importorskip("onnx.reference"), normed_layers(), torch.randn(2, 4, 6, 6)
    with faltung.enabled(channels_last=True):
        torch.onnx.export(model, (x,), path := str(tmp_path / "model.onnx"), input_names=["x"], dynamo=False)
    (y,) = reference.ReferenceEvaluator(path).run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(y), model(x))


@pytest.mark.host
@pytest.mark.slow
def test_an_aotinductor_package_runs_without_faltung(tmp_path):
    model, x = normed_layers(), torch.randn(2, 4, 6, 6)
    torch.save((x, model(x).detach()), tmp_path / "pair.pt")
    with faltung.enabled(channels_last=True):
        program = torch.export.export(model, (x,))
        torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "model.pt2"))
    script = (
        "import sys, torch, torch._inductor.codecache; x, y = torch.load('pair.pt');"
        "torch.testing.assert_close(torch._inductor.aoti_load_package('model.pt2')(x), y);"
        "print('faltung' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) == "False\n"


@pytest.mark.slow
def test_enable_imports_no_compiler():
    script = "import sys, faltung; faltung.enable(); print(*sys.modules)"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    modules = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).split()
    assert "faltung.hooks.fusing" in modules and not {"torch._inductor", "faltung.fusion"} & set(modules)


def test_a_recomputed_layer_that_only_gives_a_shape(device, graphs):
    def twice(x, w):
        return torch.utils.checkpoint.checkpoint(
            lambda x: F.conv2d(F.conv2d(x, w), w), x, use_reentrant=False
        )

    check(twice, maker(device, grad=True)(2, 4, 6, 6), maker(device)(4, 4, 3, 3))
    assert are_fused(graphs) == [True, False]


@pytest.mark.slow
@pytest.mark.parametrize("grad", [False, True], ids=["inference", "training"])
def test_reduce_overhead_replays_fused_calls(grad, device, said):
    if device == "cpu":
        pytest.skip("CUDA graphs need a GPU")

    def twice(x, w):
        return block(block(x, w) + x, w)

    new, compiled = maker(device, grad=grad), torch.compile(twice, mode="reduce-overhead")
    counters.clear()
    with config.patch(fx_graph_cache=False):
        for _ in range(4):  # it warms up, records, and then replays
            torch.compiler.cudagraph_mark_step_begin()
            check(twice, new(2, 4, 6, 6), new(4, 4, 3, 3), compiled=compiled)
    assert "fused with relu" in said() and not counters["inductor"]["cudagraph_skips"]
    # A replay doesn't pass through Faltung.
    assert 0 < sum(row.calls for row in faltung.stats() if row.layer_pass == "wgrad" or not grad) < 4 * 2
