"""Every private name of PyTorch and Triton that Faltung uses. Read one as `compat.<name>`.

A release may drop any of them. Its public twin then takes over, if it has one. Otherwise `lacking` says so,
and Faltung steps aside. Names are looked up on first use, because the compiler processes never import torch.
"""

import functools
import importlib
import logging
import operator
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from faltung.errors import FaltungError

Function = TypeVar("Function", bound=Callable[..., Any])


class Private(NamedTuple):
    path: str  # "module:attribute"
    twin: Callable[[Any], Any] | None = None  # given the module `torch`, it makes a slower equivalent


def _flag(private: str, public: str) -> Private:
    return Private(f"torch:_C.{private}", lambda torch: functools.partial(operator.attrgetter(public), torch))


def _empty_on(device: str) -> Private:
    return Private(
        f"torch:_C._dynamo.guards._empty_strided_{device}",
        lambda torch: (
            lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device)
        ),
    )


def _precision_owner(torch: Any, backend: str, operation: str) -> Any:
    backend = "cudnn" if (backend, operation) == ("cuda", "conv") else backend
    return getattr(getattr(torch.backends, backend), operation)


PYTORCH = {
    # Flags
    "any_autocast": Private(
        "torch:_C._is_any_autocast_enabled",
        lambda torch: lambda: torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"),
    ),
    "cudnn_benchmark": _flag("_get_cudnn_benchmark", "backends.cudnn.benchmark"),
    "cudnn_deterministic": _flag("_get_cudnn_deterministic", "backends.cudnn.deterministic"),
    "cudnn_enabled": _flag("_get_cudnn_enabled", "backends.cudnn.enabled"),
    "mkldnn_enabled": _flag("_get_mkldnn_enabled", "backends.mkldnn.enabled"),
    "deterministic_algorithms": Private(
        "torch:_C._get_deterministic_algorithms", lambda torch: torch.are_deterministic_algorithms_enabled
    ),
    "fp32_precision": Private(
        "torch:_C._get_fp32_precision_getter",
        lambda torch: lambda *owner: _precision_owner(torch, *owner).fp32_precision,
    ),
    "set_fp32_precision": Private("torch:_C._set_fp32_precision_setter"),
    # What stands between a call and the tensors' memory
    "any_requires_grad": Private(
        "torch:_C._any_requires_grad",
        lambda torch: lambda *values: any(getattr(value, "requires_grad", False) for value in values),
    ),
    "assert_async": Private("torch:_assert_async"),
    "dual_level": Private("torch.autograd.forward_ad:_current_level"),  # read it by `in_dual_level`
    "has_torch_function": Private(
        "torch:_C._has_torch_function", lambda torch: torch.overrides.has_torch_function
    ),
    "is_tracing": Private("torch:_C._is_tracing", lambda torch: torch.jit.is_tracing),
    "is_wrapped": Private("torch:_C._dispatch_isTensorSubclassLike"),
    "is_zero_tensor": Private("torch:Tensor._is_zerotensor"),
    "transforms_active": Private("torch:_C._are_functorch_transforms_active"),
    "version_of": Private("torch:Tensor._version.__get__"),
    # The dispatcher
    "DispatchKey": Private("torch:_C.DispatchKey", lambda torch: torch.DispatchKey),
    "DispatchKeySet": Private("torch:_C.DispatchKeySet", lambda torch: torch.DispatchKeySet),
    "below_autograd": Private("torch:_C._AutoDispatchBelowAutograd"),
    "below_views": Private("torch:_C._AutoDispatchBelowADInplaceOrView"),
    "no_autocast": Private("torch:_C._DisableAutocast"),
    "no_dispatch_modes": Private("torch:_C._DisableTorchDispatch"),
    "no_function_modes": Private("torch:_C.DisableTorchFunction"),
    "no_transforms": Private("torch:_C._DisableFuncTorch"),
    "parse_dispatch_key": Private("torch:_C._parse_dispatch_key"),
    "without_keys": Private("torch:_C._ExcludeDispatchKeyGuard"),
    "stock_forward": Private("torch:ops.aten._convolution"),
    # The layout of PyTorch's own results
    "backend_memory_format": Private("torch:_C._conv_determine_backend_memory_format"),
    "make_wrapper_subclass": Private("torch:Tensor._make_wrapper_subclass"),
    "select_conv_backend": Private("torch:_C._select_conv_backend"),
    # Devices
    "current_device": Private("torch:_C._cuda_getDevice", lambda torch: torch.cuda.current_device),
    "current_stream": Private(
        "torch:_C._cuda_getCurrentRawStream",
        lambda torch: lambda index: torch.cuda.current_stream(index).cuda_stream,
    ),
    "empty_cpu": _empty_on("cpu"),
    "empty_cuda": _empty_on("cuda"),
    "in_bad_fork": Private("torch:cuda._is_in_bad_fork"),
    "spin_gpu": Private("torch:cuda._sleep"),
}
TRITON = {
    "DependenciesFinder": Private("triton.runtime.jit:DependenciesFinder"),
    "GluonASTSource": Private("triton.experimental.gluon._runtime:GluonASTSource"),
    "ir": Private("triton._C.libtriton:ir"),
    "llvm": Private("triton._C.libtriton:llvm"),
    "optimize_module": Private("triton._C.libtriton:llvm.optimize_module"),
    "reinterpret": Private("triton.experimental.gluon.language:shared_memory_descriptor._reinterpret"),
    "to_module": Private("triton._C.libtriton:llvm.to_module"),
    "update_hash": Private("triton.runtime.jit:DependenciesFinder._update_hash"),
}
# No convolution needs these. Without one, only its user fails.
OPTIONAL = {
    "AttrSource": Private("torch._dynamo.source:AttrSource"),
    "CppWrapperCodeCache": Private("torch._inductor.codecache:CppWrapperCodeCache"),
    "CppWrapperCpu": Private("torch._inductor.codegen.cpp_wrapper_cpu:CppWrapperCpu"),
    "CustomGraphPass": Private("torch._inductor.custom_graph_pass:CustomGraphPass"),
    "FakeTensor": Private("torch._subclasses.fake_tensor:FakeTensor"),
    "FrameAction": Private("torch:_C._dynamo.eval_frame._FrameAction"),
    "FrameExecStrategy": Private("torch:_C._dynamo.eval_frame._FrameExecStrategy"),
    "GuardBuilder": Private("torch._dynamo.guards:GuardBuilder"),
    "ImportSource": Private("torch._dynamo.source:ImportSource"),
    "InductorBackend": Private("torch:_TorchCompileInductorWrapper"),
    "OpOverload": Private("torch._ops:OpOverload"),
    "TorchDispatchMode": Private("torch.utils._python_dispatch:TorchDispatchMode"),
    "TracingContext": Private("torch._guards:TracingContext"),
    "alert_not_deterministic": Private("torch._prims_common:alert_not_deterministic"),
    "c_shims": Private("torchgen.aoti.fallback_ops:inductor_fallback_ops"),
    "destroy_library": Private("torch:library.Library._destroy"),
    "find_schema": Private("torch:_C._get_schema"),
    "force_stride_order": Private("torch._inductor.inductor_prims:force_stride_order"),
    "inductor_compile": Private("torch._inductor:compile"),
    "inductor_config": Private("torch._inductor:config"),
    "inductor_ir_log": Private("torch._inductor.ir:log"),
    "inductor_state": Private("torch._inductor.virtualized:V"),
    "install_guard": Private("torch._dynamo.guards:install_guard"),
    "int_mm": Private("torch:_int_mm"),
    "interpolate_by_indexing": Private("torch._decomp.decompositions:_upsample_linear_vec"),
    "is_transformed": Private("torch:_C._functorch.is_functorch_wrapped_tensor"),
    "layout_constraint": Private("torch._inductor.lowering:maybe_layout_constraints"),
    "lowerings": Private("torch._inductor.lowering:lowerings"),
    "max_pool_with_offsets": Private("torch._inductor.inductor_prims:_low_memory_max_pool_with_offsets"),
    "multiply_each": Private("torch:ops.aten._foreach_mul.Scalar"),
    "profiler_is_on": Private("torch:_C._autograd._profiler_enabled"),
    "python_dispatcher": Private("torch._dispatch.python:enable_python_dispatcher"),
    "replicate_by_indexing": Private("torch._decomp.decompositions:_replication_pad"),
    "set_code_exec_strategy": Private("torch:_C._dynamo.eval_frame.set_code_exec_strategy"),
    "topological_sort": Private("torch._inductor.pattern_matcher:stable_topological_sort"),
    "unchecked_index": Private("torch:ops.aten._unsafe_index.Tensor"),
    "unchecked_index_put": Private("torch:ops.aten._unsafe_index_put.default"),
}
_NAMES = PYTORCH | TRITON | OPTIONAL
VERSION_ATTRIBUTE = "_version"  # what `version_of` reads


def _find(name: str) -> Any:
    """None if the installed release has neither the name nor a twin."""
    path, twin = _NAMES[name]
    module, _, attribute = path.partition(":")
    try:
        return operator.attrgetter(attribute)(importlib.import_module(module))
    except (ImportError, AttributeError):
        return twin and twin(importlib.import_module("torch"))


def __getattr__(name: str) -> Any:
    if name not in _NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if (found := _find(name)) is None:
        raise FaltungError(_lacks([name]))
    globals()[name] = found
    return found


def replace(name: str, value: Any) -> None:
    """Set a module's private attribute. Once read, `compat.<name>` stays the original."""
    module, _, attribute = _NAMES[name].path.partition(":")
    setattr(importlib.import_module(module), attribute, value)


def _lacks(names: list[str]) -> str:
    paths = [_NAMES[name].path.replace(":", ".") for name in names]
    package = importlib.import_module(paths[0].partition(".")[0])
    return f"Faltung needs {', '.join(paths)}, which {package.__name__} {package.__version__} lacks"


@functools.cache
def lacking(package: str) -> str | None:
    """Why Faltung can't work with the installed "torch" or "triton", if so."""
    missing = [name for name in (PYTORCH if package == "torch" else TRITON) if _find(name) is None]
    return _lacks(missing) if missing else None


@functools.cache
def warn_once(reason: str, consequence: str) -> None:
    logging.getLogger("faltung").warning("%s, so %s", reason, consequence)


def is_imported(name: str) -> bool:
    """Whether the module that holds a name has been imported, so that reading it costs nothing."""
    return _NAMES[name].path.partition(":")[0] in sys.modules


def in_dual_level() -> bool:
    """Whether forward-mode AD is at work."""
    return sys.modules["torch.autograd.forward_ad"]._current_level >= 0


def hidden_from_dynamo(function: Function) -> Function:
    """Keep Dynamo out of a function and all it calls, without `torch.compiler.disable`'s cost a call."""
    action, strategy, set_strategy = map(
        _find, ("FrameAction", "FrameExecStrategy", "set_code_exec_strategy")
    )
    if not (action and strategy and set_strategy):
        return importlib.import_module("torch").compiler.disable(function)
    set_strategy(function.__code__, strategy(action.SKIP, action.SKIP))
    return function
