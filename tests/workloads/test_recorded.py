from dataclasses import replace

import pytest
import torch

from faltung.calls.problems import layer_problems
from faltung.devices import describe
from faltung.problem import TensorSpec
from faltung.workloads import load
from faltung.workloads.recorded import layer_of, recorded_layers

pytestmark = pytest.mark.host


def problems(layer):
    x, w = (TensorSpec.dense(shape, torch.float32) for shape in (layer.input_shape, layer.weight_shape))
    names = ("bias", "stride", "padding", "dilation", "groups", "transposed", "output_padding")
    return layer_problems(x, w, describe("cpu"), **{name: getattr(layer, name) for name in names})


def test_the_built_in_layers_come_back_as_they_were():
    for layer in load("models") + load("hard"):
        assert {layer_of(problems(layer)[name]) for name in ("forward", "wgrad")} == {layer.geometry}


@pytest.mark.parametrize("deconv", [False, True])
@pytest.mark.parametrize("axis", ["iw9ow4kw3sw2pw1", "iw10ow5kw3", "iw6ow12kw5sw2pw2", "iw6ow14kw3sw2pw1dw1"])
def test_uneven_and_negative_padding_come_back_as_the_same_problems(axis, deconv):
    (layer,) = load("g2ic4oc6" + axis, deconv=deconv)
    assert problems(layer_of(problems(layer)["dgrad"])) == problems(layer)


def test_counts_are_for_one_step_and_gradients_add_only_new_layers():
    first, second, third = (replace(load(f"ic1oc1iw9kw{kernel}")[0], bias=True) for kernel in (1, 2, 3))
    calls = [(problem, 30) for problem in problems(first).values()]
    calls += [(problems(second)["forward"], 10), (problems(third)["wgrad"], 20)]
    assert [(each.kernel, each.count) for each in recorded_layers(calls, "net")] == [
        ((1,), 3),
        ((2,), 1),
        ((3,), 2),
    ]
