"""Describe a problem, with its epilogue, as a cuDNN operation graph."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from faltung.algorithms.base import Extras, Unsupported
from faltung.problem import ActivationStep, Epilogue, Ints, Problem, SumStep, TensorSpec

_DATA_TYPES = {
    torch.float32: "FLOAT",
    torch.float16: "HALF",
    torch.bfloat16: "BFLOAT16",
    torch.int32: "INT32",
    torch.int8: "INT8",
}
_SMOOTH_ACTIVATIONS = {"elu": "elu", "tanh": "tanh", "sigmoid": "sigmoid", "silu": "swish", "gelu": "gelu"}


class Pointwise(NamedTuple):
    """One node after the convolution. Those with a second input say where a call keeps it."""

    operation: str
    keywords: dict[str, float] | None = None
    shape: Ints | None = None
    dtype: torch.dtype = torch.float32
    value: Callable[[Extras], Any] | None = None
    factor: Callable[[Extras], float] | None = None  # multiplies the second input first


def is_channels_last(problem: Problem) -> bool:
    return all(spec.is_channels_last for spec in (problem.x, problem.w, problem.y))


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
    if problem.dtype == torch.float64:  # the front end scales the result by a float read as a double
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


def _activation(step: ActivationStep, problem: Problem) -> Pointwise:
    if step.name == "relu":
        return Pointwise("relu")
    if step.name == "leaky_relu":
        return Pointwise("leaky_relu", {"negative_slope": step.alpha})
    if step.name == "clipped_relu":
        return Pointwise("relu", {"lower_clip": 0.0, "upper_clip": step.alpha})
    # cuDNN doesn't say how closely it approximates these, so they are left to 16-bit results.
    if problem.result.dtype.itemsize != 2 or (step.name == "elu" and step.alpha != 1):
        raise Unsupported(f"can't fuse this {step.name}")
    return Pointwise(_SMOOTH_ACTIVATIONS[step.name])


def _sum(step: SumStep, number: int, result: TensorSpec) -> Pointwise:
    if not step.tensor.aligned or step.tensor.live_strides != result.live_strides:
        raise Unsupported("fuses only a summed tensor that is aligned and laid out as the result")
    factor = (lambda extras: extras.sum_scales[number]) if step.scaled else None
    return Pointwise("add", None, result.shape, step.tensor.dtype, lambda extras: extras.sums[number], factor)


def pointwise_nodes(problem: Problem) -> list[Pointwise]:
    """The epilogue. A second input without a shape is a number on the host."""
    epilogue, result = problem.epilogue, problem.result
    if epilogue == Epilogue():
        return []
    if epilogue.output_zero_point or result.dtype in (torch.int32, torch.float64):
        raise Unsupported("fuses no output zero point, and nothing before an int32 or float64 result")
    per_channel = (1, result.shape[1], *[1] * problem.rank)
    nodes = []
    if epilogue.bias:
        nodes.append(Pointwise("add", None, per_channel, epilogue.bias, attrgetter("bias")))
    if epilogue.scale:
        shape = per_channel if epilogue.scale == "channel" else None
        nodes.append(Pointwise("mul", None, shape, torch.float32, attrgetter("scale")))
    sums = iter(range(len(epilogue.sums)))
    for step in epilogue.steps:
        nodes.append(
            _sum(step, next(sums), result) if isinstance(step, SumStep) else _activation(step, problem)
        )
    if epilogue.bias and not epilogue.scale and epilogue.steps and isinstance(epilogue.steps[0], SumStep):
        nodes[:2] = nodes[1], nodes[0]  # the precompiled engines match only a sum before the bias
    return nodes


def operation_graph(problem: Problem, target: dict[str, Any]) -> Any:
    """Uids count from 1: the operands, the result, then each node's second input and its factor."""
    import cudnn

    def data_type(dtype: torch.dtype) -> Any:
        if dtype not in _DATA_TYPES:
            raise Unsupported(f"takes no {dtype}")
        return getattr(cudnn.data_type, _DATA_TYPES[dtype])

    problem = problem.lifted(max(problem.rank, 2))
    channels_last, single = is_channels_last(problem), cudnn.data_type.FLOAT
    graph = cudnn.pygraph(intermediate_data_type=single, compute_data_type=single, **target)

    def strides(shape: Ints) -> list[int]:
        # cuDNN infers the layout from the strides, those of size-1 axes too.
        return list(TensorSpec.dense(shape, problem.dtype, channels_last).strides)

    def tensor(uid: int, shape: Ints | None, dtype: torch.dtype) -> Any:
        sizes = shape or (1,) * (problem.rank + 2)
        return graph.tensor(
            list(sizes), strides(sizes), data_type(dtype), is_pass_by_value=not shape, uid=uid
        )

    convolve = {"forward": graph.conv_fprop, "dgrad": graph.conv_dgrad, "wgrad": graph.conv_wgrad}
    modes = cudnn._compiled_module.convolution_mode
    sum_type = data_type(torch.int32 if problem.is_integer else torch.float32)
    value = convolve[problem.kind](
        tensor(1, problem.first.shape, problem.first.dtype),
        tensor(2, problem.second.shape, problem.second.dtype),
        pre_padding=list(problem.padding),
        post_padding=list(padding_after(problem)),
        stride=list(problem.stride),
        dilation=list(problem.dilation),
        convolution_mode=modes.CONVOLUTION if problem.flip else modes.CROSS_CORRELATION,
        compute_data_type=sum_type,
    )
    shape, uid = problem.result.shape, 3
    value.set_dim(list(shape)).set_stride(strides(shape)).set_data_type(sum_type)
    for node in pointwise_nodes(problem):
        inputs = [value]
        if node.value:
            inputs.append(tensor(uid := uid + 1, node.shape, node.dtype))
        if node.factor:
            inputs[1] = graph.mul(inputs[1], tensor(uid := uid + 1, None, torch.float32))
        value = getattr(graph, node.operation)(*inputs, **node.keywords or {})
    value.set_output(True).set_uid(3).set_data_type(data_type(problem.result.dtype))
    graph.validate()
    graph.build_operation_graph()
    return graph
