"""The activations that a norm can end in. Backward works out their input again."""

import triton
import triton.language as tl

from faltung.kernels.norms.tiles import load_float


@triton.jit
def load_affine(rstd, weight, bias, index, mask):
    """The scale and the shift that follow the subtraction of the mean."""
    scale, shift = rstd, tl.zeros_like(rstd)
    if weight is not None:
        scale = rstd * load_float(weight, index, mask)
    if bias is not None:
        shift = load_float(bias, index, mask)
    return scale, shift


@triton.jit
def activated(values, NAME: tl.constexpr, ALPHA: tl.constexpr):
    if NAME == "relu":
        values = tl.where(values < 0, 0.0, values)
    elif NAME == "leaky_relu":
        values = tl.where(values < 0, values * ALPHA, values)
    elif NAME == "silu":
        values = values / (1 + tl.exp(-values))
    return values


@triton.jit
def before_activation(gradients, values, NAME: tl.constexpr, ALPHA: tl.constexpr):
    """The gradient of the activation's input `values`. NaN takes the branch that it takes in PyTorch."""
    if NAME == "relu":
        gradients = tl.where(values <= 0, 0.0, gradients)
    elif NAME == "leaky_relu":
        gradients = tl.where(values > 0, gradients, gradients * ALPHA)
    elif NAME == "silu":
        sigmoid = 1 / (1 + tl.exp(-values))
        gradients = gradients * sigmoid * tl.fma(values, 1 - sigmoid, 1.0)
    return gradients
