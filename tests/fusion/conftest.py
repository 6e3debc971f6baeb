import logging

import pytest
import torch
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._inductor import compile_fx, config
from torch._inductor.fx_passes import joint_graph, post_grad, pre_grad
from torch._inductor.virtualized import V

import faltung
from faltung import selection
from faltung.fusion.graphs import hints, outputs, value
from faltung.hooks import fusing


@pytest.fixture(autouse=True)
def fresh(monkeypatch, caplog):
    monkeypatch.setenv("FALTUNG_SEARCH", "heuristic")
    monkeypatch.setattr(fusing, "guarded", None)
    torch.backends.cudnn.allow_tf32 = False  # `torch.export` raises if only the convolutions' flag is set
    caplog.set_level(logging.INFO, "faltung.fusion")
    torch.manual_seed(0)
    torch.compiler.reset()
    selection.reset()
    yield
    faltung.disable()
    torch.backends.cudnn.allow_tf32 = True


@pytest.fixture
def said(caplog):
    """The pass's log, without the nodes' names."""
    return lambda: [r.getMessage().partition(": ")[2] for r in caplog.records if r.name == "faltung.fusion"]


@pytest.fixture
def graphs(device, monkeypatch):
    """The graphs that Inductor's passes leave. On a CPU they run as they are, with no C++ compiler."""
    seen, compile_graph, run_passes = [], compile_fx.compile_fx, compile_fx._recursive_post_grad_passes

    def noting(module, *more, **named):
        run_passes(module, *more, **named)
        seen.append(module.graph)

    def interpreted(module, inputs, is_inference=False, **_):
        post_grad.view_to_reshape(module)
        with torch.no_grad():
            mode = compile_fx.fake_tensor_prop(module, inputs)
        with V.set_fake_mode(mode):
            noting(module, is_inference=is_inference)
        if (strides := torch._guards.TracingContext.get().output_strides) is not None:  # for backward
            results = [value(node) for node in outputs(module.graph)]
            strides += [hints(each.stride()) if torch.is_tensor(each) else None for each in results]
        return make_boxed_func(module)

    def compile_interpreted(module, inputs, config_patches, **_):
        inner = config.patch(config_patches)(interpreted)
        with config.patch(config_patches), torch._functorch.config.patch(enable_autograd_cache=False):
            return compile_graph(module, inputs, inner_compile=inner)

    if device == "cpu":
        monkeypatch.setattr(compile_fx, "compile_fx", compile_interpreted)
        for passes in (pre_grad, joint_graph, post_grad):  # tracing their patterns takes seconds
            monkeypatch.setattr(passes, "lazy_init", lambda *_: None)
    else:
        monkeypatch.setattr(compile_fx, "_recursive_post_grad_passes", noting)
    with config.patch(fx_graph_cache=False):
        yield seen
