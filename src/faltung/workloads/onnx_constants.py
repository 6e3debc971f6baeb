"""Work out the small tensors from which an ONNX graph computes its sizes, such as the amounts of a Pad.

ONNX's shape inference follows only a few operators on such tensors, and loses all sizes behind the others.
"""

from __future__ import annotations

import contextlib
import math
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, TypeProto, defs, helper, numpy_helper, shape_inference
from onnx.reference import ReferenceEvaluator

_MOST_ELEMENTS = 64
# What exporters write for arithmetic on sizes. None of them loops, draws random numbers or reads a file.
_ARITHMETIC = (
    "Add Cast Ceil Concat Constant ConstantOfShape Div Equal Expand Floor Gather Identity Max Min Mod Mul Neg"
    " Not ReduceProd Reshape Shape Slice Squeeze Sub Transpose Unsqueeze Where"
)


def _shape(kind: TypeProto) -> tuple[int, ...] | None:
    axes = kind.tensor_type.shape.dim
    known = kind.tensor_type.HasField("shape") and all(axis.HasField("dim_value") for axis in axes)
    return tuple(axis.dim_value for axis in axes) if known else None


def _is_small(kind: TypeProto) -> bool:
    shape = _shape(kind)
    return shape is not None and math.prod(shape) <= _MOST_ELEMENTS


def _evaluate(node: NodeProto, opset: int, types: dict[str, TypeProto], values: dict[str, Any]) -> Any:
    """Raises if the operands aren't known."""
    if any(each.t.data_location == TensorProto.EXTERNAL for each in node.attribute):
        raise LookupError(node.name)
    if node.op_type == "Shape":
        operands = {node.input[0]: np.broadcast_to(0, _shape(types[node.input[0]]))}  # type: ignore[arg-type]
    else:
        operands = {name: numpy_helper.to_array(values[name]) for name in node.input if name}
    inputs, outputs = (
        [helper.make_value_info(name, types[name]) for name in each] for each in (operands, node.output)
    )
    graph = helper.make_graph([node], "sizes", inputs, outputs)
    return ReferenceEvaluator(graph, opsets={"": opset}).run(None, operands)[0]  # type: ignore[index]


def fold_constants(model: ModelProto) -> None:
    """Turn each node that computes a small, known tensor into a Constant."""
    graph = model.graph
    opset = next((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), 1)
    types = {value.name: value.type for value in (*graph.input, *graph.value_info)}
    values: dict[str, TensorProto] = {}
    for tensor in graph.initializer:
        types[tensor.name] = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
        if _is_small(types[tensor.name]) and tensor.data_location != TensorProto.EXTERNAL:
            values[tensor.name] = tensor
    for node in graph.node:
        # A node that can't be worked out stays as it is, and the layers behind it are reported.
        with contextlib.suppress(Exception):
            operands = {name: types[name] for name in node.input if name}
            known = {name: values[name] for name in operands if name in values}
            schema = defs.get_schema(node.op_type, opset, node.domain)
            types |= shape_inference.infer_node_outputs(schema, node, operands, known)
            name = node.output[0]
            if node.op_type in _ARITHMETIC.split() and _is_small(types[name]):
                values[name] = numpy_helper.from_array(
                    np.asarray(_evaluate(node, opset, types, values)), name
                )
                node.CopyFrom(helper.make_node("Constant", [], [name], value=values[name]))
