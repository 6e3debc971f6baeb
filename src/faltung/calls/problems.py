"""From a layer as its user sees it to the `Problem` of each pass."""

from dataclasses import replace

import torch

from faltung.calls.geometry import Geometry, Padding, PerAxis, make_geometry
from faltung.calls.layouts import looks_channels_last, stock_is_channels_last
from faltung.problem import Device, Epilogue, Pass, Problem, TensorSpec

NO_EPILOGUE = Epilogue()


def pass_problem(
    layer_pass: Pass,
    geometry: Geometry,
    x: TensorSpec,
    w: TensorSpec,
    y: TensorSpec,
    device: Device,
    tf32: bool,
    *,
    epilogue: Epilogue = NO_EPILOGUE,
    bias_grad: bool = False,
) -> Problem:
    """The pass, x and y are named as the layer's user names them."""
    kind = layer_pass
    if geometry.transposed:
        x, y = y, x
        kind = "dgrad" if kind == "forward" else "forward" if kind == "dgrad" else kind
    problem = object.__new__(Problem)  # a frozen class's constructor takes four times as long
    vars(problem).update(
        kind=kind,
        x=x,
        w=w,
        y=y,
        stride=geometry.stride,
        padding=geometry.padding,
        dilation=geometry.dilation,
        groups=geometry.groups,
        device=device,
        flip=geometry.flip,
        transposed=geometry.transposed,
        tf32=tf32 and device.is_gpu and w.dtype == torch.float32,
        epilogue=epilogue,
        bias_grad=bias_grad,
    )
    return problem


def gradient_problems(
    geometry: Geometry,
    channels_last: bool,
    dy: TensorSpec,
    x: TensorSpec | None,
    w: TensorSpec | None,
    device: Device,
    tf32: bool,
    bias_grad: bool,
) -> dict[Pass, Problem]:
    """`dgrad` if given w, and `wgrad` if given x."""
    problems: dict[Pass, Problem] = {}
    if w is not None:
        dx = TensorSpec.dense(geometry.x_shape, dy.dtype, channels_last)
        problems["dgrad"] = pass_problem("dgrad", geometry, dx, w, dy, device, tf32)
    if x is not None:
        dw = TensorSpec.dense(geometry.w_shape, dy.dtype, channels_last)
        problems["wgrad"] = pass_problem("wgrad", geometry, x, dw, dy, device, tf32, bias_grad=bias_grad)
    return problems


def default_out_dtype(dtype: torch.dtype, bias: torch.dtype | None, scaled_or_stepped: bool) -> torch.dtype:
    if dtype.is_floating_point:
        return dtype
    return torch.int32 if bias in (None, torch.int32) and not scaled_or_stepped else torch.float32


def layer_problems(
    x: TensorSpec,
    w: TensorSpec,
    device: Device,
    *,
    bias: bool = False,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    transposed: bool = False,
    output_padding: PerAxis = 0,
    flip: bool = False,
    tf32: bool = False,
    epilogue: Epilogue = NO_EPILOGUE,
    out_dtype: torch.dtype | None = None,
    as_stock: bool = False,
) -> dict[Pass, Problem]:
    """The problems that `conv` builds for a layer, or with `as_stock` those that `enable` builds.

    The two differ where PyTorch drops channels-last, as in 1D. x is the layer's input, and the output
    gradient is laid out as the output. Integers have only a forward pass. Bad arguments raise ValueError.
    """
    geometry = make_geometry(
        x.shape, w.shape, stride, padding, dilation, groups, transposed, output_padding, flip
    )
    if x.numel == 0:
        raise ValueError(f"x of shape {x.shape} is empty, so there is nothing to compute")
    if as_stock:
        channels_last = stock_is_channels_last(geometry, x, w, device)
    else:
        channels_last = looks_channels_last(x.shape, x.strides) or looks_channels_last(w.shape, w.strides)
    if bias and epilogue.bias is None:
        epilogue = replace(epilogue, bias=x.dtype if x.dtype.is_floating_point else torch.float32)
    out_dtype = out_dtype or default_out_dtype(x.dtype, epilogue.bias, bool(epilogue.scale or epilogue.steps))
    y = TensorSpec.dense(geometry.y_shape, out_dtype, channels_last)
    problems: dict[Pass, Problem] = {
        "forward": pass_problem("forward", geometry, x, w, y, device, tf32, epilogue=epilogue)
    }
    if x.dtype.is_floating_point:
        dy = replace(y, dtype=x.dtype)
        problems |= gradient_problems(geometry, channels_last, dy, x, w, device, tf32, bool(epilogue.bias))
    return problems
