"""The node cases that the onnx package generates, as torch tensors."""

import importlib
from typing import NamedTuple

import numpy
import onnx
import torch
from onnx.backend.test.case import node as generated


class NodeCase(NamedTuple):
    name: str
    operator: str
    attributes: dict
    inputs: list
    outputs: list

    def pads(self, rank):
        """A (before, after) pair for each axis."""
        pads = self.attributes.get("pads", [0] * 2 * rank)
        return list(zip(pads[:rank], pads[rank:], strict=True))


def _attribute(attribute):
    value = onnx.helper.get_attribute_value(attribute)
    return value.decode() if isinstance(value, bytes) else value


def node_cases(*operators):
    """Importing an operator's module generates its cases, some from NumPy's global generator."""
    state = numpy.random.get_state()
    for operator in operators:
        numpy.random.seed(0)
        importlib.import_module(f"{generated.__name__}.{operator.lower()}")
    numpy.random.set_state(state)
    cases = []
    for case in generated._NodeTestCases:
        node = case.model.graph.node[0]
        if node.op_type in operators:
            attributes = {attribute.name: _attribute(attribute) for attribute in node.attribute}
            inputs, outputs = (
                [torch.tensor(numpy.asarray(a)) for a in arrays] for arrays in case.data_sets[0]
            )
            cases.append(NodeCase(case.name, node.op_type, attributes, inputs, outputs))
    return cases
