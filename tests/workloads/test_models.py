import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from faltung.workloads import WorkloadError, load

pytestmark = pytest.mark.host

FACTORIES = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        print("building")
        width = int(torch.tensor(4.0).item())
        self.stem = nn.Conv1d(2, width, 5, stride=2, padding=2, bias=False)
        self.block = nn.Conv1d(width, width, 3, padding="same", dilation=2, groups=2)
        self.up = nn.ConvTranspose1d(width, 6, 3, stride=2, padding=1, output_padding=1)

    def forward(self, x):
        return self.up(self.block(self.block(self.stem(x))))
"""


@pytest.fixture
def factories(tmp_path, monkeypatch):
    (tmp_path / "user_nets.py").write_text(FACTORIES)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("user_nets", None)


def test_a_factory_is_traced_without_memory_or_noise(factories, capsys):
    layers = load("user_nets:Net", input_shape=(10**9, 2, 1000))
    assert [(layer.name, layer.count, layer.describe()) for layer in layers] == [
        ("stem", 1, "1000000000x2x1000 -> 4, kernel 5, stride 2, padding 2"),
        ("block", 2, "1000000000x4x500 -> 4, kernel 3, padding 2, dilation 2, groups 2, bias"),
        ("up", 1, "1000000000x4x500 -> 6, kernel 3, stride 2, padding 1, transposed, output padding 1, bias"),
    ]
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("workload", "shape", "message"),
    [
        ("user_nets:Net", None, "--input"),
        ("user_nets:Net", (1, 3, 9), "tracing with --input 1x3x9 failed"),
        ("user_nets:Absent", (1, 2, 9), "no attribute 'Absent'"),
        ("absent.nets:Net", (1, 2, 9), "No module named 'absent'"),
        ("builtins:dict", (1, 2, 9), "must return a torch.nn.Module, not dict"),
        ("torch.nn:ReLU", (1, 2, 9), "it has no convolutions"),
    ],
)
def test_a_bad_factory_is_explained(factories, workload, shape, message):
    with pytest.raises(WorkloadError, match=message):
        load(workload, input_shape=shape)


@pytest.mark.parametrize("package", ["torchvision", "timm"])
def test_resnet50_from_a_model_zoo_is_the_built_in_one(package):
    pytest.importorskip(package)

    def counted(layers):
        return Counter({replace(layer.geometry, batch=1): layer.count for layer in layers})

    assert counted(load(f"{package}:resnet50")) == counted(load("resnet50"))
    with pytest.raises(WorkloadError, match="Unknown model"):
        load(f"{package}:resnet0")


@pytest.mark.parametrize(
    ("package", "workload"), [("timm", "timm:a"), ("torchvision", "torchvision:a"), ("onnx", "a.onnx")]
)
def test_a_missing_extra_is_named_with_its_install_command(
    factories, tmp_path, monkeypatch, package, workload
):
    (tmp_path / "a.onnx").touch()
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(WorkloadError, match=f"pip install {package}"):
        load(workload)


@pytest.fixture
def onnx_file(tmp_path):
    onnx = pytest.importorskip("onnx")

    def save(operator, input_shape, weight, **attributes):
        make = onnx.helper
        nodes = [
            make.make_node("Identity", ["x"], ["r"]),
            make.make_node(operator, ["r", "w"], ["y"], "c", **attributes),
        ]
        x, y = (
            make.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)
            for name, shape in (("x", input_shape), ("y", None))
        )
        model = make.make_model(
            make.make_graph(nodes, "g", [x], [y], [onnx.numpy_helper.from_array(weight, "w")])
        )
        onnx.save(model, tmp_path / "net.onnx")
        return str(tmp_path / "net.onnx")

    return save


@pytest.mark.parametrize(
    ("operator", "attributes"),
    [
        ("Conv", {"pads": [0, 1, 2, 3], "dilations": [2, 1]}),
        ("Conv", {"auto_pad": "SAME_UPPER", "strides": [2, 1]}),
        ("Conv", {"auto_pad": "SAME_LOWER", "strides": [2, 1]}),
        ("Conv", {"auto_pad": "VALID"}),
        ("ConvTranspose", {"pads": [0, 1, 2, 0], "strides": [2, 3], "output_padding": [1, 2]}),
        ("ConvTranspose", {"auto_pad": "SAME_UPPER", "strides": [2, 1]}),
        ("ConvTranspose", {"auto_pad": "SAME_LOWER", "strides": [2, 1]}),
        ("ConvTranspose", {"output_shape": [14, 10], "strides": [2, 2]}),
    ],
)
def test_an_onnx_layer_computes_what_onnx_computes(onnx_file, operator, attributes):
    from onnx.reference import ReferenceEvaluator

    generator = torch.Generator().manual_seed(0)
    x, w = (
        torch.randint(-4, 5, shape, generator=generator).float() for shape in ((1, 2, 6, 5), (2, 2, 3, 2))
    )
    path = onnx_file(operator, x.shape, w.numpy(), **attributes)
    (layer,) = load(path)
    (top, bottom), (left, right) = layer.padding
    if layer.transposed:
        full = F.conv_transpose2d(x, w, None, layer.stride, 0, layer.output_padding, 1, layer.dilation)
        y = F.pad(full, (-left, -right, -top, -bottom))
    else:
        y = F.conv2d(F.pad(x, (left, right, top, bottom)), w, None, layer.stride, 0, layer.dilation)
    assert y.shape == layer.output_shape
    assert y.tolist() == ReferenceEvaluator(path).run(None, {"x": x.numpy()})[0].tolist()


def test_open_sizes_in_an_onnx_model(onnx_file):
    weight = np.zeros((4, 3, 3), np.float32)
    assert load(onnx_file("ConvTranspose", ["n", 4, 9], weight, group=2))[0].output_shape == (1, 6, 11)
    path = onnx_file("Conv", ["n", 6, "t"], weight, group=2)
    assert load(path, input_shape=(5, 6, 20))[0].describe() == "5x6x20 -> 4, kernel 3, groups 2"
    for shape, message in (
        (None, "node 'c': .*--input"),
        ((5, 6), "takes 3"),
        ((5, 2, 20), "weights take 6"),
    ):
        with pytest.raises(WorkloadError, match=message):
            load(path, input_shape=shape)


def test_onnx_layers_that_depend_on_the_data_are_named_and_the_others_listed(tmp_path, caplog):
    onnx = pytest.importorskip("onnx")
    from onnx import parser

    text = """
        <ir_version: 8, opset_import: ["" : 15]>
        net (float[n, 1, t] x, bool[t] keep) => (float[?, ?, ?] y)
        <float[1, 1, 3] w = {1, 2, 3}, int64[3, 2] sides = {0, 0, 0, 0, 1, 4}, int64[1] flat = {-1}> {
            a = Conv(x, w)
            turned = Transpose(sides)
            pads = Reshape(turned, flat)
            padded = Pad(a, pads)
            b = Conv(padded, w)
            kept = Compress <axis = 2> (b, keep)
            c = Conv(kept, w)
            y = Conv(c, w)
        }
    """
    onnx.save(parser.parse_model(text), tmp_path / "net.onnx")
    layers = load(str(tmp_path / "net.onnx"), input_shape=(2, 1, 20))
    assert [(layer.name, layer.input_shape) for layer in layers] == [
        ("layer1", (2, 1, 20)),
        ("layer2", (2, 1, 23)),
    ]
    (message,) = caplog.messages
    assert "left out 2 of 4 convolutions, nodes 'layer3', 'layer4'" in message
    assert "--input" not in message


def test_a_file_that_is_not_onnx(tmp_path):
    pytest.importorskip("onnx")
    (tmp_path / "net.onnx").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(WorkloadError, match="not an ONNX model"):
        load(str(tmp_path / "net.onnx"))
