"""Keep the graphs of `torch.compile` within the policy, or say that they aren't.

Inductor's C++ wrapper calls PyTorch's backward kernel directly, past the dispatcher. Nothing here imports
Inductor before the user compiles.
"""

import contextlib
import copy
import functools
import logging
import operator
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from faltung import compat
from faltung.calls import state
from faltung.calls.stepping_aside import broken_demands
from faltung.errors import FaltungError
from faltung.hooks import fusing

_BACKWARD = "aten.convolution_backward.default"
_CONVOLUTION = re.compile(r"conv(olution|(_?transpose)?\dd)", re.IGNORECASE)
# With these options Inductor may turn a convolution into a kernel of its own choice.
_ESCAPES = ("conv_1x1_as_mm", "max_autotune", "max_autotune_gemm")
_ESCAPES_ON_CPU = (*_ESCAPES, "freezing")
# Part of the key in Inductor's caches, and otherwise used only by ahead-of-time compilation.
_CACHE_MARK = "aot_inductor.metadata"

_why_unwatched: str | None = None  # why some graph may have been compiled without this module


def _warn(reason: str, what: str) -> None:
    policy = state.enabled_policy()
    if policy and (broken := broken_demands(policy, on_gpu=True)):
        compat.warn_once(reason, f"{what} may bypass Faltung and break the policy's {', '.join(broken)}")


def warn_of_unwatched_graphs() -> None:
    if _why_unwatched:
        _warn(_why_unwatched, "gradients under cpp_wrapper")


def _is_not_about_backward(record: logging.LogRecord) -> bool:
    return not record.getMessage().startswith(f"{_BACKWARD} is missing a c-shim")


def _allow_optional_lists() -> None:
    """Older wrappers can pass the dispatcher a list but not an optional one, such as `bias_sizes`."""
    generate = compat.CppWrapperCpu.generate_py_arg

    def generate_py_arg(wrapper: Any, variable: str, index: int, value: Any, kind: Any) -> str:
        is_given = value is not None and isinstance(kind, torch.OptionalType)
        return generate(wrapper, variable, index, value, kind.getElementType() if is_given else kind)

    compat.CppWrapperCpu.generate_py_arg = generate_py_arg


@functools.cache
def _dispatch_backward() -> None:
    """An operator that has no C shim is called through the dispatcher."""
    if torch.__version__ < "2.14":
        _allow_optional_lists()
    compat.inductor_ir_log.addFilter(_is_not_about_backward)
    compat.c_shims.pop(_BACKWARD, None)


def _options_for(backend: Any, graph: Any, inputs: list[Any]) -> dict[str, Any]:
    options = backend.config

    def option(name: str) -> Any:
        return options[name] if name in options else operator.attrgetter(name)(compat.inductor_config)

    # The switch sets this too, but newer releases keep it to the thread that turned the switch on.
    if state.enabled_policy() and compat.deterministic_algorithms() and "deterministic" not in options:
        options = options | {"deterministic": True}
    modules = [module for module in graph.modules() if hasattr(module, "graph")]
    if any(_CONVOLUTION.search(str(node.target)) for module in modules for node in module.graph.nodes):
        on_gpu = any(isinstance(value, Tensor) and value.is_cuda for value in inputs)
        for name in filter(option, _ESCAPES if on_gpu else _ESCAPES_ON_CPU):
            _warn(f"torch.compile has {name} on", "the graph's convolutions")
        if added := fusing.prepare(backend, graph, option):
            options = options | added
    if not option("cpp_wrapper"):
        return options
    _dispatch_backward()
    return {**options, _CACHE_MARK: {**option(_CACHE_MARK), "faltung": "dispatched gradients"}}


def _watched(compile_graph: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(compile_graph)
    def compile_watched(backend: Any, graph: Any, inputs: list[Any], *more: Any, **named: Any) -> Any:
        try:
            options = _options_for(backend, graph, inputs)
            if options is not backend.config:
                backend = copy.copy(backend)  # Dynamo compares the user's backend from call to call
                backend.config = options
        except (AttributeError, FaltungError) as error:
            _warn(str(error), "compiled graphs")
        return compile_graph(backend, graph, inputs, *more, **named)

    return compile_watched


@functools.cache
def install() -> None:
    global _why_unwatched
    with contextlib.suppress(AttributeError, FaltungError):
        if compat.is_imported("CppWrapperCodeCache") and compat.CppWrapperCodeCache.cache:
            _why_unwatched = "a graph was compiled before faltung.enable()"
    try:
        compat.InductorBackend.__call__ = _watched(compat.InductorBackend.__call__)
    except FaltungError as error:
        _why_unwatched = str(error)
