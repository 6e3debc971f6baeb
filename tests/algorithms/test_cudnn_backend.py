"""Loading cuDNN, its constants, and the graphs that it is given. These tests need no GPU."""

import ctypes
import os
import re
import subprocess
import sys
from importlib import metadata

import pytest
import torch

from faltung.algorithms.base import Unsupported
from faltung.algorithms.cudnn import constants, library
from faltung.algorithms.cudnn.constants import Attr, DataType, PointwiseMode
from faltung.algorithms.cudnn.graph import operation_graph
from faltung.problem import ActivationStep, Epilogue, SumStep
from support.cudnn_model import FIRST_HANDLE, layer, listed, modelled

pytestmark = pytest.mark.host

REAL_SHARED_OBJECT = library._shared_object
FLOAT_MAX = torch.finfo(torch.float32).max
HEADER_NAMES = {
    "Kind": "BACKEND_{}_DESCRIPTOR",
    "Attr": "ATTR_{}",
    "Type": "TYPE_{}",
    "DataType": "DATA_{}",
    "ConvolutionMode": "{}",
    "NanPropagation": "{}",
    "PointwiseMode": "POINTWISE_{}",
    "HeurMode": "HEUR_MODE_{}",
    "NumericalNote": "NUMERICAL_NOTE_{}",
    "BehaviorNote": "BEHAVIOR_NOTE_{}",
}


@pytest.fixture
def cudnn():
    with modelled() as model:
        yield model


def test_the_constants_are_the_headers():
    packages = [each for each in metadata.distributions() if each.name.lower().startswith("nvidia-cudnn")]
    headers = [path for each in packages for path in each.files if path.name == "cudnn_graph.h"]
    if not headers:
        pytest.skip("cuDNN's headers aren't installed")
    declared = dict(
        re.findall(r"\bCUDNN_(\w+)(?:\s+CUDNN_DEPRECATED_ENUM)?\s*=\s*(\d+)", headers[0].read_text())
    )
    enums = {name: enum for name, enum in vars(constants).items() if getattr(enum, "__members__", None)}
    assert enums.keys() == HEADER_NAMES.keys()
    for enum_name, enum in enums.items():
        for name, value in enum.__members__.items():
            assert int(declared[HEADER_NAMES[enum_name].format(name)]) == value, name


def test_importing_the_package_looks_nothing_up():
    code = (
        "import sys; from faltung.algorithms.cudnn import library, may_compile;"
        "print(may_compile.get(), library._library_or_reason.cache_info().misses, 'cudnn' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["True", "0", "False"]


@pytest.mark.parametrize("lack", ["library", "function", "platform"])
def test_a_pytorch_without_the_shared_library_is_refused(cudnn, monkeypatch, lack):
    with monkeypatch.context() as patch:
        if lack == "function":
            patch.delattr(cudnn, "cudnnBackendExecute")
        else:
            patch.setattr(library, "_shared_object", REAL_SHARED_OBJECT)
        if lack == "library":
            patch.setattr(ctypes, "CDLL", lambda _, mode, load=ctypes.CDLL: load("libcudnn.so.0", mode))
        if lack == "platform":
            patch.delattr(os, "RTLD_NOLOAD")
        with pytest.raises(Unsupported, match="cuDNN 9 as a shared library"):
            listed(layer())


def test_another_release_than_pytorchs_is_refused(cudnn, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Unsupported, match="but PyTorch uses 90100"):
        patch.setattr(torch.backends.cudnn, "version", lambda: 90100)
        listed(layer())


def described(cudnn, problem):
    """The attributes of each operation, with those of the descriptors in them."""

    def expand(address):
        return {
            Attr(name).name: expand(values[0]) if values[0] in cudnn.attributes else values
            for name, values in cudnn.attributes[address].items()
        }

    graph = operation_graph(problem, FIRST_HANDLE)
    return [expand(operation) for operation in cudnn.attributes[graph.address][Attr.OPERATIONGRAPH_OPS]]


def test_a_graph_takes_one_pointer_for_each_value_of_a_call(cudnn):
    steps = (SumStep(layer(size=(50,), dtype=torch.int8).y, scaled=True), ActivationStep("clipped_relu", 6.0))
    problem = layer(size=(50,), dtype=torch.int8, epilogue=Epilogue(torch.float32, "tensor", steps))
    convolution, *nodes = described(cudnn, problem)
    sums = convolution["OPERATION_CONVOLUTION_FORWARD_Y"]
    assert (sums["TENSOR_DATA_TYPE"], sums["TENSOR_IS_VIRTUAL"]) == ([DataType.INT32], [True])
    modes = [PointwiseMode(*node["OPERATION_POINTWISE_PW_DESCRIPTOR"]["POINTWISE_MODE"]) for node in nodes]
    assert [mode.name for mode in modes] == ["ADD", "MUL", "MUL", "ADD", "RELU_FWD"]
    ports = [[node.get(f"OPERATION_POINTWISE_{port}DESC") for port in "XBY"] for node in nodes]
    uids = [[tensor["TENSOR_UNIQUE_ID"][0] for tensor in node if tensor] for node in ports]
    assert uids == [[8, 4, 9], [9, 5, 10], [6, 7, 11], [10, 11, 12], [12, 3]]
    given = [ports[0][1], ports[1][1], ports[2][0], ports[2][1]]
    assert ["TENSOR_IS_BY_VALUE" in tensor for tensor in given] == [False, True, False, True]
    shapes = [tensor["TENSOR_DIMENSIONS"] for tensor in given]
    assert shapes == [[1, 64, 1, 1], [1, 1, 1, 1], [32, 64, 1, 50], [1, 1, 1, 1]]


@pytest.mark.parametrize(
    ("step", "mode", "settings"),
    [
        (
            ("relu",),
            "RELU_FWD",
            {"NAN_PROPAGATION": 1, "RELU_UPPER_CLIP": FLOAT_MAX, "RELU_LOWER_CLIP_SLOPE": 0},
        ),
        (("leaky_relu", 0.25), "RELU_FWD", {"RELU_LOWER_CLIP": 0, "RELU_LOWER_CLIP_SLOPE": 0.25}),
        (("clipped_relu", 6.0), "RELU_FWD", {"RELU_LOWER_CLIP": 0, "RELU_UPPER_CLIP": 6}),
        (("clipped_relu", 1e300), "RELU_FWD", {"RELU_UPPER_CLIP": FLOAT_MAX}),
        (("elu", 1.0), "ELU_FWD", {"ELU_ALPHA": 1}),
        (("silu",), "SWISH_FWD", {"SWISH_BETA": 1}),
        (("tanh",), "TANH_FWD", {}),
        (("sigmoid",), "SIGMOID_FWD", {}),
        (("gelu",), "GELU_FWD", {}),
    ],
)
def test_an_activation_is_described_in_float32(cudnn, step, mode, settings):
    _, node = described(cudnn, layer(epilogue=Epilogue(steps=(ActivationStep(*step),))))
    function = node["OPERATION_POINTWISE_PW_DESCRIPTOR"]
    expected = {"MODE": PointwiseMode[mode], "MATH_PREC": DataType.FLOAT, **settings}
    assert {name: function[f"POINTWISE_{name}"][0] for name in expected} == expected
