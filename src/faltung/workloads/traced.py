"""The convolutions of a PyTorch model, found on the meta device, and their strides, found on a real one."""

import contextlib
import functools
import inspect
import logging
import math
import os
import pkgutil
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from faltung import compat
from faltung.devices import describe
from faltung.problem import TensorSpec, dense_strides
from faltung.workloads.extras import import_extra
from faltung.workloads.layer import Ints, Layer, merge_repeats, sizes_text
from faltung.workloads.placed import PlacedLayer, Placement
from faltung.workloads.text import printable

_DEFAULT_BATCH = 8
_DEFAULT_IMAGE = (3, 224, 224)
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_CONVOLUTIONS = (torch.ops.aten.convolution, compat.stock_forward)
# A run's memory as a multiple of its convolutions' tensors, with room for the operators between them.
_MEMORY_FACTOR = 3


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


class _StrideRecorder(_Recorder):
    def __init__(self, model: str, module: torch.nn.Module, channels_last: bool) -> None:
        super().__init__(model, module)
        self.channels_last = channels_last
        self.calls: dict[tuple[Any, ...], list[int]] = {}  # where in `layers` each pair of operands is

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket is torch.ops.aten.convolution_backward:
            dy, x, w = args[:3]
            if waiting := self.calls.get(_identity(x, w)):
                index = waiting.pop()
                self.layers[index] = replace(self.layers[index], dy=TensorSpec.of(dy))  # type: ignore[call-arg]
        return super().__torch_dispatch__(func, types, args, kwargs)

    def record(self, y: torch.Tensor, x: torch.Tensor, w: torch.Tensor, *arguments: Any) -> None:
        super().record(y, x, w, *arguments)
        self.layers[-1] = PlacedLayer(
            **vars(self.layers[-1]), channels_last=self.channels_last, x=TensorSpec.of(x), w=TensorSpec.of(w)
        )
        self.calls.setdefault(_identity(x, w), []).append(len(self.layers) - 1)


def _identity(*tensors: torch.Tensor) -> tuple[Any, ...]:
    return tuple((tensor.data_ptr(), tensor.shape) for tensor in tensors)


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


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(item)


def _run(module: torch.nn.Module, name: str, x: torch.Tensor, placement: Placement) -> list[Layer]:
    recorder, backward = _StrideRecorder(name, module, bool(placement.channels_last)), placement.backward
    halves = x.dtype in (torch.float16, torch.bfloat16)  # autocast converts what the model makes as float32
    with recorder, torch.set_grad_enabled(backward):
        with torch.autocast(x.device.type, x.dtype if halves else None, enabled=halves):
            result = module(x.requires_grad_(backward).clone())
        if outputs := [each for each in _tensors_in(result) if each.requires_grad]:
            # The input's gradient passes through the layers, and spares us their weights' gradients.
            torch.autograd.grad(outputs, x, [torch.ones_like(each) for each in outputs], allow_unused=True)
    return merge_repeats(recorder.layers)


def _placed(
    factory: Callable[[], Any], name: str, shape: Ints, layers: list[Layer], placement: Placement
) -> list[Layer]:
    """The layers with their strides. Those on the meta device aren't the ones that real kernels give."""
    from faltung.selection.measure.trial import free_memory

    device, dtype, channels_last, backward, either_input = placement
    dtype = dtype if dtype.is_floating_point else torch.float32
    sizes = [math.prod(layer.input_shape) + math.prod(layer.output_shape) for layer in layers]
    if _MEMORY_FACTOR * (sum if backward else max)(sizes) * dtype.itemsize > free_memory(describe(device)):
        raise MemoryError("it may not fit")
    module = factory().to(device, dtype).eval()
    if channels_last is not None:
        # `module.to(memory_format=...)`, but also for a model that has both 2D and 3D layers.
        for tensor in (*module.parameters(), *module.buffers()):
            if tensor.dim() in _CHANNELS_LAST:
                layout = _CHANNELS_LAST[tensor.dim()] if channels_last else torch.contiguous_format
                tensor.data = tensor.data.to(memory_format=layout)

    def run(last: bool) -> list[Layer]:
        x = torch.empty_strided(shape, dense_strides(shape, last), dtype=dtype, device=device)
        return _run(module, name, x.normal_(), placement)

    last = bool(channels_last) and len(shape) in _CHANNELS_LAST
    found = run(last)
    if last and either_input:
        seen = {layer.geometry for layer in found}
        found += [layer for layer in run(False) if layer.geometry not in seen]
    return found


def trace_model(
    package: str, name: str, input_shape: Ints | None, placement: Placement | None = None
) -> list[Layer]:
    if input_shape is None and package not in ("timm", "torchvision"):
        raise ValueError("give the shape of the model's input, such as --input 8x3x224x224")
    # What the model prints must not end up in our CSV or JSON.
    with contextlib.redirect_stdout(sys.stderr):
        factory = _factory(package, name)
        module = _build(factory)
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
        if placement and recorder.layers:
            try:
                return _placed(factory, name, shape, recorder.layers, placement)
            except Exception as error:
                logging.getLogger("faltung").warning(
                    "%s:%s can't run on %s (%s), so its tensors are taken to be dense, all in one layout",
                    *(package, name, placement.device, printable(f"{type(error).__name__}: {error}")),
                )
    return merge_repeats(recorder.layers)
