"""Every node case that the onnx package has for its four convolutions."""

import pytest
import torch

import faltung
from support.onnx_cases import node_cases

CASES = node_cases("Conv", "ConvTranspose", "ConvInteger", "QLinearConv")


def geometry(case, x, w):
    rank, attributes = w.dim() - 2, case.attributes
    stride, dilation, added = (
        attributes.get(name, [default] * rank)
        for name, default in (("strides", 1), ("dilations", 1), ("output_padding", 0))
    )
    axes = list(zip(x.shape[2:], w.shape[2:], stride, dilation, added, strict=True))
    padding = case.pads(rank)
    if "output_shape" in attributes:
        full = [(size - 1) * s + (k - 1) * d + 1 + more for size, k, s, d, more in axes]
        padding = [(0, size - wanted) for size, wanted in zip(full, attributes["output_shape"], strict=True)]
    elif attributes.get("auto_pad") == "SAME_UPPER":
        padding = "same"
    elif attributes.get("auto_pad") == "SAME_LOWER":
        totals = [(-(-size // s) - 1) * s + (k - 1) * d + 1 - size for size, k, s, d, _ in axes]
        padding = [(total - total // 2, total // 2) for total in totals]
    return {
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "groups": attributes.get("group", 1),
        "transposed": case.operator == "ConvTranspose",
        "output_padding": added,
    }


def test_no_case_is_missing():
    assert len(CASES) >= 20


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_node_case(case, device):
    inputs, expected = [tensor.to(device) for tensor in case.inputs], case.outputs[0]
    if case.operator == "QLinearConv":
        x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero = inputs
        extras = {
            "scale": x_scale * w_scale / y_scale,
            "out_dtype": y_zero.dtype,
            "output_zero_point": y_zero,
        }
        extras |= {"input_zero_point": x_zero, "weight_zero_point": w_zero}
    else:
        x, w, *rest = inputs
        names = ("input_zero_point", "weight_zero_point") if case.operator == "ConvInteger" else ("bias",)
        extras = dict(zip(names, rest, strict=False))
    torch.testing.assert_close(faltung.conv(x, w, **geometry(case, x, w), **extras).cpu(), expected)
