"""Check the public functions' tensors and epilogue, and put them in the form that the passes take."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from faltung.api.post_ops import Activation, Sum, flat_step, is_number
from faltung.calls.convolution import Convolution, MaybeTensor, Tail
from faltung.calls.geometry import Padding, PerAxis, is_whole, make_geometry, whole
from faltung.calls.layouts import looks_channels_last
from faltung.calls.problems import default_out_dtype
from faltung.dtypes import BYTES, FLOATS, INTEGER_RESULTS, INTEGERS, KERNEL_FLOATS
from faltung.policy import Policy
from faltung.problem import Ints


class Arguments(NamedTuple):
    """`conv`'s, as they were given."""

    x: Tensor
    w: Tensor
    bias: MaybeTensor
    stride: PerAxis
    padding: Padding
    dilation: PerAxis
    groups: int
    transposed: bool
    output_padding: PerAxis
    flip: bool
    scale: Any
    post_ops: Sequence[Sum | Activation]
    out_dtype: torch.dtype | None
    input_zero_point: int
    weight_zero_point: Any
    output_zero_point: int
    policy: Policy | None


def check_tensor(name: str, tensor: Any, first: MaybeTensor = None) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided:
        raise ValueError(f"{name} must be a strided tensor, not {tensor.layout}")
    if first is None:
        if not (tensor.is_cuda or tensor.is_cpu or tensor.is_meta):
            raise ValueError(f"{name} must be on the CPU or a CUDA device, not {tensor.device}")
    elif tensor.device != first.device:
        raise ValueError(f"{name} is on {tensor.device}, but the first argument is on {first.device}")


def autocast(first: Any, *others: Any) -> Sequence[Any]:
    """Cast as autocast does for PyTorch's convolutions. What is no tensor is left for the checks."""
    tensors = (first, *others)
    if not isinstance(first, Tensor):
        return tensors
    kind = "cuda" if first.is_cuda else "cpu"
    if not torch.is_autocast_enabled(kind) or not first.is_floating_point() or first.is_meta:
        return tensors
    dtype = torch.get_autocast_dtype(kind)
    return [t.to(dtype) if isinstance(t, Tensor) and t.dtype in KERNEL_FLOATS else t for t in tensors]


def _make_layer(
    first: tuple[Ints, Ints], second: tuple[Ints, Ints], policy: Any, *geometry: Any
) -> Convolution:
    if policy is not None and not isinstance(policy, Policy):
        raise TypeError(f"policy must be a faltung.Policy or None, not {policy!r}")
    return Convolution(
        make_geometry(*geometry), looks_channels_last(*first) or looks_channels_last(*second), policy
    )


_known_layer = functools.lru_cache(maxsize=1024, typed=True)(_make_layer)


def describe_layer(first: Tensor, second: Tensor, policy: Policy | None, *geometry: Any) -> Convolution:
    """`geometry` is `make_geometry`'s arguments. Either operand can make the results channels-last."""
    layouts = (first.shape, first.stride()), (second.shape, second.stride())
    if not torch.compiler.is_compiling():
        if torch.jit.is_tracing():
            raise NotImplementedError(
                "torch.jit.trace can't record faltung.conv: use torch.export, or trace torch.nn.functional"
            )
        try:
            return _known_layer(*layouts, policy, *[tuple(v) if type(v) is list else v for v in geometry])
        except TypeError:  # something in them can't be hashed, or is wrong and gets raised again
            pass
    return _make_layer(*layouts, policy, *geometry)


def _check_operands(x: Tensor, w: Tensor, bias: MaybeTensor, channels: int) -> None:
    dtype = x.dtype
    if dtype not in FLOATS and dtype not in BYTES:
        raise TypeError(f"x must be float16, bfloat16, float32, float64, int8 or uint8, not {dtype}")
    if w.dtype != dtype and not (dtype in BYTES and w.dtype in BYTES):
        raise TypeError(f"w is {w.dtype}, which doesn't go with x's {dtype}")
    if bias is None:
        return
    if bias.dtype not in (torch.int32 if dtype in BYTES else dtype, torch.float32):
        allowed = "int32" if dtype in BYTES else "x's dtype"
        raise TypeError(f"bias must be {allowed} or float32 where x is {dtype}, not {bias.dtype}")
    if bias.shape != (channels,):
        raise ValueError(
            f"bias must have shape ({channels},), one for each output channel, not {tuple(bias.shape)}"
        )


def _per_channel(name: str, value: Any, x: Tensor, channels: int, dtype: torch.dtype) -> Tensor:
    """One value or one for each output channel, from a tensor or a list."""
    is_right = is_number if dtype.is_floating_point else is_whole
    if isinstance(value, list | tuple) and all([is_right(entry) for entry in value]):
        value = torch.tensor(value, dtype=dtype, device=x.device)
    if not isinstance(value, Tensor):
        kind = "a number" if dtype.is_floating_point else "an int"
        raise TypeError(f"{name} must be {kind}, or a tensor or list with one a channel, not {value!r}")
    if value.dim() > 0:
        check_tensor(name, value, x)
    if value.dtype not in INTEGERS and not (dtype.is_floating_point and value.dtype in FLOATS):
        raise TypeError(f"{name} can't be a tensor of {value.dtype}")
    if value.shape not in ((channels,), (1,), ()):
        raise ValueError(
            f"{name} must have one value, or {channels} for the channels, not shape {tuple(value.shape)}"
        )
    value = value.to(x.device, dtype)
    return value if value.shape == (channels,) else value.expand(channels)


def _zero_point(name: str, value: Any, owner: str, dtype: torch.dtype) -> int:
    if type(value) is int and value == 0:
        return 0
    value = whole(name, value)
    if value != 0 and dtype.is_floating_point:
        raise ValueError(f"{name}={value} is for integers, but {owner} is {dtype}")
    if value != 0 and not torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max:
        raise ValueError(f"{name}={value} is outside the range of {owner}, which is {dtype}")
    return value


def _weight_zero_point(value: Any, x: Tensor, w: Tensor, channels: int) -> tuple[int, MaybeTensor]:
    if not isinstance(value, Tensor | list | tuple):
        return _zero_point("weight_zero_point", value, "w", w.dtype), None
    if w.is_floating_point():
        raise ValueError(f"weight_zero_point={value} is for integers, but w is {w.dtype}")
    if not isinstance(value, Tensor):
        value = [_zero_point("weight_zero_point", entry, "w", w.dtype) for entry in value]
    return 0, _per_channel("weight_zero_point", value, x, channels, torch.int32)


def _addend(tensor: Tensor, x: Tensor, shape: Ints) -> Tensor:
    check_tensor("Sum's tensor", tensor, x)
    if tensor.dtype not in FLOATS and tensor.dtype not in INTEGERS:
        raise TypeError(f"Sum's tensor must hold floating-point numbers or integers, not {tensor.dtype}")
    if tensor.shape == shape:
        return tensor
    missing = len(shape) - tensor.dim()
    if missing < 0 or any([size != 1 and size != shape[missing + i] for i, size in enumerate(tensor.shape)]):
        raise ValueError(
            f"Sum's tensor of shape {tuple(tensor.shape)} doesn't broadcast to the output's {shape}"
        )
    return tensor.expand(shape)


def _describe_tail(
    layer: Convolution, x: Tensor, w: Tensor, bias: MaybeTensor, given: Arguments
) -> tuple[Tail, tuple[MaybeTensor, ...]]:
    """`run_forward`'s tail and tensors."""
    scale, post_ops, out_dtype = given.scale, given.post_ops, given.out_dtype
    shape = layer.geometry.y_shape
    _check_operands(x, w, bias, shape[1])
    if not isinstance(post_ops, list | tuple):
        raise TypeError(
            f"post_ops must be a list or tuple of faltung.Sum and faltung.Activation, not {post_ops!r}"
        )
    steps = tuple([flat_step(post_op) for post_op in post_ops])
    sums = [_addend(post_op.tensor, x, shape) for post_op in post_ops if isinstance(post_op, Sum)]
    if out_dtype is None:
        bias_dtype = None if bias is None else bias.dtype
        out_dtype = default_out_dtype(x.dtype, bias_dtype, scale is not None or len(steps) > 0)
    elif out_dtype not in FLOATS + INTEGER_RESULTS:
        raise TypeError(f"out_dtype must be a float type, int32, int8 or uint8, not {out_dtype!r}")
    scales = None
    if scale is not None and not is_number(scale):
        scales = _per_channel("scale", scale, x, shape[1], torch.promote_types(x.dtype, torch.float32))
    weight_zero_point, zero_points = _weight_zero_point(given.weight_zero_point, x, w, shape[1])
    tail = Tail(
        out_dtype,
        steps,
        float(scale) if scale is not None and scales is None else 1.0,
        _zero_point("input_zero_point", given.input_zero_point, "x", x.dtype),
        weight_zero_point,
        _zero_point("output_zero_point", given.output_zero_point, "the output", out_dtype),
    )
    tensors = (x, w, bias, scales, zero_points, *sums)
    if not (x.is_floating_point() and out_dtype.is_floating_point):
        _refuse_gradients(tensors, x.dtype, out_dtype)
    return tail, tensors


def _refuse_gradients(tensors: Sequence[MaybeTensor], dtype: torch.dtype, out_dtype: torch.dtype) -> None:
    for index, tensor in enumerate(tensors):
        if tensor is not None and tensor.requires_grad and torch.is_grad_enabled():
            name = ("x", "w", "bias", "scale")[index] if index < 4 else "Sum's tensor"
            raise RuntimeError(
                f"{name} requires a gradient, but a convolution from {dtype} to {out_dtype} is forward only: "
                "detach it, or use torch.no_grad()"
            )


def prepare(given: Arguments) -> tuple[Convolution, Tail, tuple[Any, ...]]:
    """Check `conv`'s arguments, and apply autocast."""
    a = given
    check_tensor("x", a.x)
    check_tensor("w", a.w, a.x)
    if a.bias is not None:
        check_tensor("bias", a.bias, a.x)
    x, w, bias = autocast(a.x, a.w, a.bias)
    geometry = (a.stride, a.padding, a.dilation, a.groups, a.transposed, a.output_padding, a.flip)
    layer = describe_layer(x, w, a.policy, x.shape, w.shape, *geometry)
    tail, tensors = _describe_tail(layer, x, w, bias, given)
    return layer, tail, tensors
