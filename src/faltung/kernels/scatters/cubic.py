"""Keys' cubic filter. Its parameter A is the slope at distance 1."""

import triton
import triton.language as tl

_A = tl.constexpr(-0.75)  # PyTorch's, except with antialiasing


@triton.jit
def inner_lobe(distance, A: tl.constexpr):
    """From 0 to 1."""
    return (distance * (A + 2) - (A + 3)) * distance * distance + 1


@triton.jit
def outer_lobe(distance, A: tl.constexpr):
    """From 1 to 2."""
    return (distance - 1) * (distance - 2) * (distance - 2) * A


@triton.jit
def cubic_weights(fraction):
    """Of the four pixels round a point that lies `fraction` past the second."""
    rest = 1 - fraction
    return (
        outer_lobe(fraction + 1, _A),
        inner_lobe(fraction, _A),
        inner_lobe(rest, _A),
        outer_lobe(rest + 1, _A),
    )


@triton.jit
def _inner_slope(distance):
    return (distance * (3 * (_A + 2)) - 2 * (_A + 3)) * distance


@triton.jit
def _outer_slope(distance):
    return (distance - 2) * (distance * 3 - 4) * _A


@triton.jit
def cubic_slopes(fraction):
    """The derivatives of `cubic_weights`."""
    rest = 1 - fraction
    return _outer_slope(fraction + 1), _inner_slope(fraction), -_inner_slope(rest), -_outer_slope(rest + 1)
