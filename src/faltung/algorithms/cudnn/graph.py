"""Describe a problem, with its epilogue, as a cuDNN operation graph."""

from __future__ import annotations

import ctypes
import functools
import itertools
from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from faltung.algorithms.base import Extras, Unsupported
from faltung.algorithms.cudnn.backend import Attribute, Descriptor
from faltung.algorithms.cudnn.constants import (
    Attr,
    ConvolutionMode,
    DataType,
    Kind,
    NanPropagation,
    PointwiseMode,
    Type,
)
from faltung.dtypes import HALVES
from faltung.problem import (
    ALIGNMENT,
    ROLES,
    ActivationStep,
    Epilogue,
    Ints,
    Problem,
    SumStep,
    TensorSpec,
    dense_strides,
)

_NO_EPILOGUE = Epilogue()
_FLOAT_MAX = torch.finfo(torch.float32).max
_KEPT_PARTS = 512  # the weights, biases and geometry of a layer are the same at every size
_DATA_TYPES = {
    torch.float32: DataType.FLOAT,
    torch.float16: DataType.HALF,
    torch.bfloat16: DataType.BFLOAT16,
    torch.int32: DataType.INT32,
    torch.int8: DataType.INT8,
}
# Each pass's operation, and its attributes for x, w, y, the convolution, alpha and beta.
_CONVOLUTIONS = {
    kind: (
        Kind[f"OPERATION_CONVOLUTION_{operation}"],
        [Attr[f"OPERATION_CONVOLUTION_{prefix}_{name}"] for name in (*tensors, "CONV_DESC", "ALPHA", "BETA")],
    )
    for kind, operation, prefix, tensors in (
        ("forward", "FORWARD", "FORWARD", ("X", "W", "Y")),
        ("dgrad", "BACKWARD_DATA", "BWD_DATA", ("DX", "W", "DY")),
        ("wgrad", "BACKWARD_FILTER", "BWD_FILTER", ("X", "DW", "DY")),
    )
}


class Pointwise(NamedTuple):
    """One node after the convolution. Those with a second input say where a call keeps it."""

    mode: PointwiseMode
    settings: tuple[Attribute, ...] = ()
    shape: Ints | None = None  # of the second input; None for a number on the host
    dtype: torch.dtype = torch.float32
    value: Callable[[Extras], Any] | None = None
    factor: Callable[[Extras], float] | None = None  # multiplies the second input first

    @property
    def modes(self) -> tuple[PointwiseMode, ...]:
        return (PointwiseMode.MUL, self.mode) if self.factor else (self.mode,)


_SMOOTH_ACTIVATIONS = {
    "elu": Pointwise(PointwiseMode.ELU_FWD, ((Attr.POINTWISE_ELU_ALPHA, Type.DOUBLE, 1.0),)),
    "tanh": Pointwise(PointwiseMode.TANH_FWD),
    "sigmoid": Pointwise(PointwiseMode.SIGMOID_FWD),
    "silu": Pointwise(PointwiseMode.SWISH_FWD, ((Attr.POINTWISE_SWISH_BETA, Type.DOUBLE, 1.0),)),
    "gelu": Pointwise(PointwiseMode.GELU_FWD),
}


@functools.lru_cache(32)  # each step towards a plan asks
def is_channels_last(problem: Problem) -> bool:
    specs = (problem.x, problem.w, problem.y)
    return all(spec.strides == dense_strides(spec.shape, True) or spec.is_channels_last for spec in specs)


def has_one_layout(problem: Problem) -> bool:
    specs = (problem.x, problem.w, problem.y)
    dense = is_channels_last(problem) or all(spec.is_channels_first for spec in specs)
    return dense and all(spec.aligned for spec in specs)


def padding_after(problem: Problem) -> Ints:
    """Of the paddings that give y's size, the one nearest to even, which the most engines take."""
    axes = zip(problem.padding, problem.padding_after, problem.stride, strict=True)
    return tuple(min(max(before, least), least + stride - 1) for before, least, stride in axes)


def has_uneven_padding(problem: Problem) -> bool:
    return padding_after(problem) != problem.padding


def check_geometry(problem: Problem) -> None:
    """Raise unless cuDNN can do the problem's sums in some layout."""
    if problem.dtype == torch.float64:  # the graph computes in float32
        raise Unsupported("takes no float64")
    if problem.is_integer:
        if problem.kind != "forward" or (problem.x.dtype, problem.w.dtype) != (torch.int8, torch.int8):
            raise Unsupported("of integer problems, takes only the forward pass on int8")
        if problem.epilogue.input_zero_point or problem.epilogue.weight_zero_point:
            raise Unsupported("takes no input or weight zero point")
    if min(problem.padding + padding_after(problem)) < 0:
        raise Unsupported("takes no cropping, nor output padding as large as the stride")
    # Some engines size the output as if the padding were even. In a weight gradient that loses a row of a
    # long sum, which the sampled check could miss.
    if problem.kind == "wgrad" and has_uneven_padding(problem):
        raise Unsupported("takes no uneven padding in a weight gradient")
    # Some engines keep byte offsets in 32 bits and say nothing of it.
    if max(spec.nbytes for spec in (problem.x, problem.w, problem.y)) >= 2**31:
        raise Unsupported("takes no tensor of 2 GiB or more")


def _relu(slope: float = 0.0, ceiling: float = _FLOAT_MAX) -> Pointwise:
    settings = (
        (Attr.POINTWISE_NAN_PROPAGATION, Type.NAN_PROPOGATION, NanPropagation.PROPAGATE_NAN),
        (Attr.POINTWISE_RELU_LOWER_CLIP, Type.DOUBLE, 0.0),
        (Attr.POINTWISE_RELU_UPPER_CLIP, Type.DOUBLE, min(ctypes.c_float(ceiling).value, _FLOAT_MAX)),
        (Attr.POINTWISE_RELU_LOWER_CLIP_SLOPE, Type.DOUBLE, ctypes.c_float(slope).value),
    )
    return Pointwise(PointwiseMode.RELU_FWD, settings)


def _activation(step: ActivationStep, problem: Problem) -> Pointwise:
    if step.name == "relu":
        return _relu()
    if step.name == "leaky_relu":
        return _relu(slope=step.alpha)
    if step.name == "clipped_relu":
        return _relu(ceiling=step.alpha)
    # cuDNN doesn't say how closely it approximates these, so they are left to 16-bit results.
    if problem.result.dtype not in HALVES or (step.name == "elu" and step.alpha != 1):
        raise Unsupported(f"can't fuse this {step.name}")
    return _SMOOTH_ACTIVATIONS[step.name]


def _sum(step: SumStep, number: int, result: TensorSpec) -> Pointwise:
    if not step.tensor.aligned or step.tensor.live_strides != result.live_strides:
        raise Unsupported("fuses only a summed tensor that is aligned and laid out as the result")
    factor = (lambda extras: extras.sum_scales[number]) if step.scaled else None
    return Pointwise(
        PointwiseMode.ADD, (), result.shape, step.tensor.dtype, lambda extras: extras.sums[number], factor
    )


def pointwise_nodes(problem: Problem) -> list[Pointwise]:
    epilogue, result = problem.epilogue, problem.result
    if epilogue == _NO_EPILOGUE:
        return []
    if epilogue.output_zero_point or result.dtype in (torch.int32, torch.float64):
        raise Unsupported("fuses no output zero point, and nothing before an int32 or float64 result")
    per_channel = (1, result.shape[1], *[1] * problem.rank)
    nodes = []
    if epilogue.bias:
        nodes.append(Pointwise(PointwiseMode.ADD, (), per_channel, epilogue.bias, attrgetter("bias")))
    if epilogue.scale:
        shape = per_channel if epilogue.scale == "channel" else None
        nodes.append(Pointwise(PointwiseMode.MUL, (), shape, torch.float32, attrgetter("scale")))
    sums = iter(range(len(epilogue.sums)))
    for step in epilogue.steps:
        nodes.append(
            _sum(step, next(sums), result) if isinstance(step, SumStep) else _activation(step, problem)
        )
    if epilogue.bias and not epilogue.scale and epilogue.steps and isinstance(epilogue.steps[0], SumStep):
        nodes[:2] = nodes[1], nodes[0]  # the precompiled engines match only a sum before the bias
    return nodes


def extra_inputs(nodes: list[Pointwise]) -> list[Callable[[Extras], Any]]:
    """Where a call keeps the value of each uid from 4 on. The operands have 1 and 2, and the result 3."""
    return [pick for node in nodes for pick in (node.value, node.factor) if pick]


@functools.lru_cache(_KEPT_PARTS)
def _tensor(uid: int, shape: Ints, dtype: torch.dtype, channels_last: bool, flag: Attr | None) -> Descriptor:
    if dtype not in _DATA_TYPES:
        raise Unsupported(f"takes no {dtype}")
    return Descriptor(
        Kind.TENSOR,
        (Attr.TENSOR_DATA_TYPE, Type.DATA_TYPE, _DATA_TYPES[dtype]),
        (Attr.TENSOR_DIMENSIONS, Type.INT64, shape),
        # cuDNN infers the layout from the strides, those of size-1 axes too.
        (Attr.TENSOR_STRIDES, Type.INT64, dense_strides(shape, channels_last)),
        (Attr.TENSOR_UNIQUE_ID, Type.INT64, uid),
        (Attr.TENSOR_BYTE_ALIGNMENT, Type.INT64, ALIGNMENT),
        *([(flag, Type.BOOLEAN, True)] if flag else []),
    )


@functools.lru_cache(_KEPT_PARTS)
def _geometry(
    sums: torch.dtype, flip: bool, before: Ints, after: Ints, dilation: Ints, stride: Ints
) -> Descriptor:
    mode = ConvolutionMode.CONVOLUTION if flip else ConvolutionMode.CROSS_CORRELATION
    added = max(2 - len(stride), 0)
    return Descriptor(
        Kind.CONVOLUTION,
        (Attr.CONVOLUTION_COMP_TYPE, Type.DATA_TYPE, _DATA_TYPES[sums]),
        (Attr.CONVOLUTION_CONV_MODE, Type.CONVOLUTION_MODE, mode),
        (Attr.CONVOLUTION_SPATIAL_DIMS, Type.INT64, added + len(stride)),
        (Attr.CONVOLUTION_PRE_PADDINGS, Type.INT64, (0,) * added + before),
        (Attr.CONVOLUTION_POST_PADDINGS, Type.INT64, (0,) * added + after),
        (Attr.CONVOLUTION_DILATIONS, Type.INT64, (1,) * added + dilation),
        (Attr.CONVOLUTION_FILTER_STRIDES, Type.INT64, (1,) * added + stride),
    )


def _convolution(problem: Problem, sums: torch.dtype, tensors: list[Descriptor]) -> Descriptor:
    """The tensors are the operands and the result."""
    kind, (x, w, y, convolution, alpha, beta) = _CONVOLUTIONS[problem.kind]
    by_role = dict(zip(ROLES[problem.kind], tensors, strict=True))
    axes = problem.padding, padding_after(problem), problem.dilation, problem.stride
    return Descriptor(
        kind,
        (x, Type.BACKEND_DESCRIPTOR, by_role["x"]),
        (w, Type.BACKEND_DESCRIPTOR, by_role["w"]),
        (y, Type.BACKEND_DESCRIPTOR, by_role["y"]),
        (convolution, Type.BACKEND_DESCRIPTOR, _geometry(sums, problem.flip, *axes)),
        (alpha, Type.FLOAT, 1.0),
        (beta, Type.FLOAT, 0.0),
    )


@functools.lru_cache(_KEPT_PARTS)
def _function(mode: PointwiseMode, settings: tuple[Attribute, ...]) -> Descriptor:
    return Descriptor(
        Kind.POINTWISE,
        (Attr.POINTWISE_MODE, Type.POINTWISE_MODE, mode),
        (Attr.POINTWISE_MATH_PREC, Type.DATA_TYPE, DataType.FLOAT),
        *settings,
    )


def _pointwise(function: Descriptor, x: Descriptor, b: Descriptor | None, y: Descriptor) -> Descriptor:
    return Descriptor(
        Kind.OPERATION_POINTWISE,
        (Attr.OPERATION_POINTWISE_PW_DESCRIPTOR, Type.BACKEND_DESCRIPTOR, function),
        (Attr.OPERATION_POINTWISE_XDESC, Type.BACKEND_DESCRIPTOR, x),
        (Attr.OPERATION_POINTWISE_YDESC, Type.BACKEND_DESCRIPTOR, y),
        *([(Attr.OPERATION_POINTWISE_BDESC, Type.BACKEND_DESCRIPTOR, b)] if b else []),
        (Attr.OPERATION_POINTWISE_ALPHA1, Type.FLOAT, 1.0),
        (Attr.OPERATION_POINTWISE_ALPHA2, Type.FLOAT, 1.0),
    )


def operation_graph(problem: Problem, handle: int) -> Descriptor:
    nodes, channels_last = pointwise_nodes(problem), is_channels_last(problem)
    uids, virtual_uids = itertools.count(1), itertools.count(4 + len(extra_inputs(nodes)))

    def lifted(shape: Ints) -> Ints:
        return shape if len(shape) > 3 else (*shape[:2], 1, shape[2])  # cuDNN has no 1D convolution

    def given(shape: Ints | None, dtype: torch.dtype) -> Descriptor:
        flag = None if shape else Attr.TENSOR_IS_BY_VALUE
        return _tensor(next(uids), lifted(shape or (1,) * (problem.rank + 2)), dtype, channels_last, flag)

    def virtual(dtype: torch.dtype = torch.float32) -> Descriptor:
        shape = lifted(problem.result.shape)
        return _tensor(next(virtual_uids), shape, dtype, channels_last, Attr.TENSOR_IS_VIRTUAL)

    first, second, result = (given(spec.shape, spec.dtype) for spec in map(problem.spec, ROLES[problem.kind]))
    sums = torch.int32 if problem.is_integer else torch.float32
    value = virtual(sums) if nodes else result
    operations = [_convolution(problem, sums, [first, second, value])]
    for number, node in enumerate(nodes, 1):
        other = given(node.shape, node.dtype) if node.value else None
        if other and node.factor:
            factor, product = given(None, torch.float32), virtual()
            operations.append(_pointwise(_function(PointwiseMode.MUL, ()), other, factor, product))
            other = product
        output = result if number == len(nodes) else virtual()
        operations.append(_pointwise(_function(node.mode, node.settings), value, other, output))
        value = output
    return Descriptor(
        Kind.OPERATIONGRAPH,
        (Attr.OPERATIONGRAPH_OPS, Type.BACKEND_DESCRIPTOR, operations),
        (Attr.OPERATIONGRAPH_HANDLE, Type.HANDLE, handle),
    )
