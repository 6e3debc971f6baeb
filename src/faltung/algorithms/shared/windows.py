"""Copies between tensors whose spatial axes are shifted against each other."""

from torch import Tensor

from faltung.problem import Ints


def copy_window(source: Tensor, target: Tensor, origin: Ints, fill: float = 0) -> None:
    """Set `target[..., i] = source[..., origin + i]` on the last axes, and `fill` where that is outside."""
    inside = target
    for axis, start in enumerate(origin, -len(origin)):
        low = max(0, -start)
        length = min(target.shape[axis], source.shape[axis] - start) - low
        if length <= 0:
            target.fill_(fill)
            return
        high = low + length
        if low:
            inside.narrow(axis, 0, low).fill_(fill)
        if high < target.shape[axis]:
            inside.narrow(axis, high, target.shape[axis] - high).fill_(fill)
        inside, source = inside.narrow(axis, low, length), source.narrow(axis, start + low, length)
    inside.copy_(source)
