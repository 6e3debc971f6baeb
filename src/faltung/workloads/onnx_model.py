"""The convolutions of an ONNX model, with sizes from ONNX's shape inference."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING, Any

from faltung.workloads.extras import import_extra
from faltung.workloads.layer import Ints, Layer, Pairs, extent, merge_repeats, same_padding, sizes_text
from faltung.workloads.text import FORMATS, printable, quoted

if TYPE_CHECKING:
    from onnx import GraphProto, ModelProto, NodeProto

ONNX_LIMIT = 2 << 30  # protobuf's own
# Operator: the positions of its weights and its bias among the inputs.
_OPERATORS = {"Conv": (1, 2), "ConvTranspose": (1, 2), "ConvInteger": (1, None), "QLinearConv": (3, 8)}


def _parse(stream: IO[bytes]) -> ModelProto:
    """Weights in external files stay unread: only their shapes matter."""
    onnx = import_extra("onnx")
    data = bytearray()
    while chunk := stream.read(1 << 24):
        data += chunk
        if len(data) > ONNX_LIMIT:
            raise ValueError(f"an ONNX file may have at most {ONNX_LIMIT >> 30} GiB")
    try:
        return onnx.load_model_from_string(bytes(data))
    except Exception as error:
        raise ValueError(f"this is not an ONNX model: {error}. {FORMATS}") from None


def _input_axes(graph: GraphProto) -> list[Any]:
    constants = {tensor.name for tensor in graph.initializer}
    return [value.type.tensor_type.shape.dim for value in graph.input if value.name not in constants]


def _set_input_shape(graph: GraphProto, shape: Ints | None) -> None:
    """Give the first input this shape. A batch size that is still open becomes 1."""
    inputs = _input_axes(graph)
    if shape and inputs:
        if len(inputs[0]) not in (0, len(shape)):
            raise ValueError(
                f"--input {sizes_text(shape)} has {len(shape)} axes; the model takes {len(inputs[0])}"
            )
        del inputs[0][:]
        for size in shape:
            inputs[0].add(dim_value=size)
    open_batches = [axes[0] for axes in inputs if axes and axes[0].dim_value < 1]
    for axis in open_batches:
        axis.dim_value = shape[0] if shape else 1
    if shape or open_batches:  # the shapes that the file states no longer hold
        del graph.value_info[:]
        for value in graph.output:
            if value.type.HasField("tensor_type"):
                value.type.tensor_type.ClearField("shape")


def _infer_shapes(model: ModelProto) -> ModelProto:
    from onnx import inliner, shape_inference

    from faltung.workloads.onnx_constants import fold_constants

    try:
        inlined = inliner.inline_local_functions(model) if model.functions else model
        fold_constants(inlined)
        return shape_inference.infer_shapes(inlined, data_prop=True)
    except Exception as error:
        raise ValueError(f"ONNX's shape inference failed: {error}") from None


def _convolutions(graph: GraphProto, outer: dict[str, Ints]) -> Iterator[tuple[NodeProto, dict[str, Ints]]]:
    """Each convolution, in branches and loops too, with the shapes in its scope. An unknown size is 0."""
    shapes = dict(outer)
    for value in (*graph.input, *graph.value_info, *graph.output):
        if axes := value.type.tensor_type.shape.dim:
            shapes[value.name] = tuple(axis.dim_value for axis in axes)
    shapes.update((tensor.name, tuple(tensor.dims)) for tensor in graph.initializer)
    for node in graph.node:
        if node.op_type in _OPERATORS and node.domain in ("", "ai.onnx"):
            yield node, shapes
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _convolutions(attribute.g, shapes)


def _padding(attributes: dict[str, Any], values: dict[str, Any]) -> Pairs:
    rank = len(values["size"])
    mode = attributes.get("auto_pad") or "NOTSET"
    if mode not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise ValueError(f"unknown auto_pad {mode!r}")
    names = ("size", "kernel", "stride", "dilation", "output_padding")
    axes = list(zip(*(values[name] for name in names), strict=False))  # Layer checks the lengths
    if values["transposed"] and (attributes.get("output_shape") or mode.startswith("SAME")):
        wanted = attributes.get("output_shape") or [size * s for size, _, s, _, _ in axes]
        full = [(size - 1) * s + extent(k, d) + added for size, k, s, d, added in axes]
        totals = [size - out for size, out in zip(full, wanted[-rank:], strict=False)]
    elif mode.startswith("SAME"):
        totals = [same_padding(size, k, max(s, 1), d) for size, k, s, d, _ in axes]
    else:
        pads = (mode == "NOTSET" and attributes.get("pads")) or (0,) * 2 * rank
        if len(pads) != 2 * rank:
            raise ValueError(f"pads has {len(pads)} values, but {rank} axes need {2 * rank}")
        return tuple(zip(pads[:rank], pads[rank:], strict=True))
    if mode == "SAME_UPPER":
        return tuple((total // 2, total - total // 2) for total in totals)
    return tuple((total - total // 2, total // 2) for total in totals)


def _layer(node: NodeProto, shapes: dict[str, Ints], model: str, name: str) -> Layer | None:
    """None if its sizes are unknown."""
    inputs = dict(enumerate(node.input))
    weight_at, bias_at = _OPERATORS[node.op_type]
    x, w = (shapes.get(inputs.get(position, ""), ()) for position in (0, weight_at))
    if min(len(x), len(w)) < 3 or min(x + w) < 1:
        return None
    attributes: dict[str, Any] = {
        each.name: tuple(each.ints) or each.s.decode() or each.i for each in node.attribute
    }
    rank, groups, transposed = len(x) - 2, attributes.get("group", 1), node.op_type == "ConvTranspose"
    expected, filters = (w[0], w[1] * groups) if transposed else (w[1] * groups, w[0])
    if x[1] != expected:
        raise ValueError(f"its input has {x[1]} channels, but its weights take {expected}")
    values: dict[str, Any] = {
        "size": x[2:],
        "kernel": w[2:],
        "stride": attributes.get("strides") or (1,) * rank,
        "dilation": attributes.get("dilations") or (1,) * rank,
        "output_padding": attributes.get("output_padding") or (0,) * rank,
        "transposed": transposed,
    }
    bias = bool(bias_at and inputs.get(bias_at))
    return Layer(
        model,
        name,
        1,
        x[0],
        x[1],
        filters,
        groups=groups,
        bias=bias,
        padding=_padding(attributes, values),
        **values,
    )


def _advice(graph: GraphProto) -> str:
    """For layers without sizes."""
    inputs = _input_axes(graph)
    if inputs and min((axis.dim_value for axis in inputs[0]), default=0) < 1:
        return "the model's input has open sizes, so give them with --input"
    return "they may depend on the data, or on another input than the first"


def read_onnx(stream: IO[bytes], model: str, input_shape: Ints | None, source: str = "ONNX") -> list[Layer]:
    parsed = _parse(stream)
    _set_input_shape(parsed.graph, input_shape)
    layers: list[Layer] = []
    unsized: list[str] = []
    for number, (node, shapes) in enumerate(_convolutions(_infer_shapes(parsed).graph, {}), 1):
        name = str(node.name) or f"layer{number}"
        try:
            layer = _layer(node, shapes, model, name)
        except (ValueError, TypeError) as error:  # TypeError: an attribute of the wrong type
            raise ValueError(f"node {quoted(name)}: {error}") from None
        if layer:
            layers.append(layer)
        else:
            unsized.append(quoted(name))
    if unsized:
        nodes = f"node{'s' * (len(unsized) > 1)} {', '.join(unsized)}"
        cause = f"{nodes}: the sizes can't be inferred; {_advice(parsed.graph)}"
        if not layers:
            raise ValueError(cause)
        message = "%s: left out %d of %d convolutions, %s"
        logging.getLogger("faltung").warning(message, printable(source), len(unsized), number, cause)
    return merge_repeats(layers)
