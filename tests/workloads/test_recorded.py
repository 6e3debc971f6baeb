import itertools
from dataclasses import replace

import pytest
import torch

from faltung import Policy
from faltung.bench.layers import problems_of
from faltung.calls.problems import layer_problems
from faltung.devices import describe
from faltung.problem import Device, TensorSpec
from faltung.selection.shapes import NEARBY, size_distance
from faltung.workloads import WorkloadError, load, to_csv
from faltung.workloads.layouts import resized_strides
from faltung.workloads.ranges import parse_range, spread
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


def test_a_forward_pass_with_two_gradient_layouts_keeps_the_counts():
    passes = problems(load("ic2oc2ih9kh3")[0])
    last = TensorSpec.dense(passes["wgrad"].y.shape, torch.float32, channels_last=True)
    calls = [(passes["forward"], 3), (passes["wgrad"], 2), (passes["wgrad"].with_specs({"y": last}), 1)]
    assert [(each.passes, each.count, str(each.gradient_layout)) for each in recorded_layers(calls, "")] == [
        (("forward",), 3, "None"),
        (("wgrad",), 2, "channels-first"),
        (("wgrad",), 1, "channels-last"),
    ]


@pytest.mark.parametrize("tf32", [False, True])
def test_a_gpus_record_keeps_tf32_and_alignment(tmp_path, monkeypatch, tf32):
    monkeypatch.setattr("faltung.calls.problems.stock_is_channels_last", lambda *_: False)
    gpu, x = Device("cuda", 0), TensorSpec((2, 4, 9), (80, 10, 1), torch.float32, aligned=False)
    ran = layer_problems(x, TensorSpec.dense((4, 4, 3), torch.float32, channels_last=True), gpu, tf32=tf32)
    (tmp_path / "job.csv").write_text(to_csv(recorded_layers([(each, 1) for each in ran.values()], "job")))
    (layer,) = load(str(tmp_path / "job.csv"))
    assert problems_of(layer, torch.bfloat16, "channels-first", gpu, Policy(tf32=not tf32)) == ran


@pytest.mark.parametrize(
    ("column", "cell", "words"),
    [
        ("dtype", "float8", "dtype must be one of float32"),
        ("passes", "backward", "passes must be some of forward dgrad wgrad"),
        ("tf32", "maybe", "tf32 must be 0 or 1"),
        ("input_layout", "sideways", "input_layout must be channels-first, channels-last or strides"),
        ("input_layout", "9x1", "a stride of 0 or more for each axis of 1x2x9"),
        ("weight_layout", "6x-3x1", "a stride of 0 or more"),
        ("gradient_layout", f"1x1x{10**17}", "further than any memory"),
        ("output_layout", "14x7x1", "output_layout must be channels-first or channels-last"),
    ],
)
def test_a_bad_cell_of_a_record_is_named(tmp_path, column, cell, words):
    (tmp_path / "job.csv").write_text(f"in_channels,out_channels,size,kernel,{column}\n2,2,9,3,{cell}\n")
    with pytest.raises(WorkloadError, match=f"job.csv:2: .*{words}"):
        load(str(tmp_path / "job.csv"))


@pytest.mark.parametrize(
    "view",
    [
        lambda n, s: torch.empty(n, 8, s, s).chunk(2, 1)[0],
        lambda n, s: torch.empty(n, s, s, 8).movedim(3, 1).chunk(2, 1)[0],
        lambda n, s: torch.empty(n, 4, s, 2 * s)[..., ::2],
        lambda n, s: torch.empty(n, 4, s, s).transpose(2, 3),
        lambda n, s: torch.empty(n, 4, 1, 1).expand(n, 4, s, s),
    ],
)
@pytest.mark.parametrize("batch", [1, 2])
def test_a_view_keeps_its_form_at_another_size(view, batch):
    before, after = view(batch, 5), view(3, 8)
    assert resized_strides(tuple(before.shape), before.stride(), tuple(after.shape)) == after.stride()


def test_every_shape_in_the_ranges_is_near_a_tuned_one():
    first, pooled = load("mb2ic3oc4ih32kh3")[0], load("mb2ic4oc4ih1kh1")[0]
    layers = spread([first, pooled], parse_range("1..9", ""), parse_range("20x30..70x90", ""))
    assert {layer.size for layer in layers if layer.in_channels == 4} == {(1, 1)}
    tuned = [(layer.batch, *layer.size) for layer in layers if layer.in_channels == 3]
    for shape in itertools.product(range(1, 10), range(20, 71, 5), range(30, 91, 6)):
        assert min(size_distance(shape, each) for each in tuned) < NEARBY
