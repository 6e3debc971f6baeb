"""`max_unpool` on contiguous planes. Of the inputs that name one output, the last wins, as on a CPU."""

import triton
import triton.language as tl

from faltung.kernels.scatters.places import places_of
from faltung.kernels.shared.common import divide


@triton.jit
def claim_outputs(
    indices,
    winners,  # all zeros. An output gets 1 more than its winner's position in the plane.
    count,
    inputs,  # a divisor: those of one plane
    outputs,
    PLACES: tl.constexpr,
    WIDE: tl.constexpr,
):
    place, live = places_of(count, PLACES, WIDE)
    plane, position = divide(place, inputs)
    index = tl.load(indices + place, live, 0)
    is_wrong = live & ((index < 0) | (index >= outputs))
    tl.device_assert(~is_wrong, "max_unpool: an index is outside the output")
    target = winners + plane * outputs + index.to(place.dtype)
    tl.atomic_max(target, position.to(tl.int32) + 1, live & ~is_wrong, sem="relaxed")


@triton.jit
def copy_winners(x, winners, y, count, inputs, outputs, PLACES: tl.constexpr, WIDE: tl.constexpr):
    """Here `outputs` is the divisor."""
    place, live = places_of(count, PLACES, WIDE)
    plane, _ = divide(place, outputs)
    winner = tl.load(winners + place, live, 0)
    tl.store(y + place, tl.load(x + plane * inputs + winner - 1, winner > 0, 0), live)
