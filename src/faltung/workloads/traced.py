"""The convolutions of a PyTorch model, found by running it on the meta device."""

import contextlib
import functools
import inspect
import os
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

import torch

from faltung import compat
from faltung.workloads.extras import import_extra
from faltung.workloads.layer import Ints, Layer, merge_repeats, sizes_text

_DEFAULT_BATCH = 8
_DEFAULT_IMAGE = (3, 224, 224)
_CONVOLUTIONS = (torch.ops.aten.convolution, compat.stock_forward)


class _Recorder(compat.TorchDispatchMode):
    def __init__(self, model: str, module: torch.nn.Module) -> None:
        super().__init__()
        self.model = model
        self.names = {id(weight): name.removesuffix(".weight") for name, weight in module.named_parameters()}
        self.layers: list[Layer] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket in _CONVOLUTIONS and result.numel():
            self.record(result, *args[:9])
        return result

    def record(self, y: torch.Tensor, x: torch.Tensor, w: torch.Tensor, *arguments: Any) -> None:
        bias, stride, padding, dilation, transposed, output_padding, groups = arguments

        def axes(values: list[int]) -> Ints:
            return tuple(values) * (w.dim() - 2 if len(values) == 1 else 1)

        layer = Layer(
            model=self.model,
            name=self.names.get(id(w), f"layer{len(self.layers) + 1}"),
            count=1,
            batch=x.shape[0],
            in_channels=x.shape[1],
            out_channels=y.shape[1],
            size=tuple(x.shape[2:]),
            kernel=tuple(w.shape[2:]),
            stride=axes(stride),
            padding=tuple((side, side) for side in axes(padding)),
            dilation=axes(dilation),
            groups=groups,
            transposed=transposed,
            output_padding=axes(output_padding if transposed else [0]),
            bias=bias is not None,
        )
        self.layers.append(layer)


def _factory(package: str, name: str) -> Callable[[], Any]:
    """Nothing here downloads weights."""
    if package == "timm":
        return functools.partial(import_extra("timm").create_model, name, pretrained=False)
    if package == "torchvision":
        builder = import_extra("torchvision").models.get_model_builder(name)
        weights = [key for key in inspect.signature(builder).parameters if key.startswith("weights")]
        return functools.partial(builder, **dict.fromkeys(weights))
    if os.getcwd() not in sys.path:  # as `python -m` has it
        sys.path.insert(0, os.getcwd())
    try:
        return pkgutil.resolve_name(f"{package}:{name}")
    except Exception as error:
        raise ValueError(f"importing it failed: {type(error).__name__}: {error}") from None


def _build(factory: Callable[[], Any]) -> torch.nn.Module:
    try:
        try:
            with torch.device("meta"):
                module = factory()
        except (RuntimeError, TypeError):  # some constructors compute their widths with tensors
            module = factory()
    except Exception as error:
        raise ValueError(f"building the model failed: {type(error).__name__}: {error}") from None
    if not isinstance(module, torch.nn.Module):
        raise ValueError(f"the factory must return a torch.nn.Module, not {type(module).__name__}")
    return module.to("meta").eval()


def trace_model(package: str, name: str, input_shape: Ints | None) -> list[Layer]:
    if input_shape is None and package not in ("timm", "torchvision"):
        raise ValueError("give the shape of the model's input, such as --input 8x3x224x224")
    # What the model prints must not end up in our CSV or JSON.
    with contextlib.redirect_stdout(sys.stderr):
        module = _build(_factory(package, name))
        image = getattr(module, "pretrained_cfg", {}).get("input_size", _DEFAULT_IMAGE)
        shape = input_shape or (_DEFAULT_BATCH, *image)
        dtype = next((weight.dtype for weight in module.parameters() if weight.is_floating_point()), None)
        recorder = _Recorder(name, module)
        try:
            with torch.no_grad(), torch.device("meta"), recorder:
                module(torch.empty(shape, dtype=dtype))
        except Exception as error:
            raise ValueError(
                f"tracing with --input {sizes_text(shape)} failed: {type(error).__name__}: {error}."
                " If the model needs real data, use `faltung run --record`"
            ) from None
    return merge_repeats(recorder.layers)
