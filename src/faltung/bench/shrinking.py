"""Make layers small enough that a CPU gets through a model in well under a minute."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from faltung.workloads import Layer

SMALL_BATCH = 1
# The work that one model's layers share, in multiply-adds of a single forward pass.
MODEL_WORK = 2.5e9
# Moving an element costs a CPU about as much as this many multiply-adds in a matrix product.
MOVE_COST = 24


def _work(layer: Layer) -> float:
    taps = math.prod(layer.kernel)
    positions = layer.batch * math.prod(layer.size) / (1 if layer.transposed else math.prod(layer.stride))
    narrow, wide = layer.in_channels, layer.out_channels
    if layer.transposed:
        narrow, wide = wide, narrow
    return positions * (narrow * taps * (wide / layer.groups + MOVE_COST) + wide * MOVE_COST)


def _halved(layer: Layer) -> Layer | None:
    """The layer with its longest axis halved, as long as two windows still fit along it."""
    for axis in sorted(range(len(layer.size)), key=lambda axis: -layer.size[axis]):
        window = (layer.kernel[axis] - 1) * layer.dilation[axis] + 1
        least = window if layer.transposed else window + layer.stride[axis] - sum(layer.padding[axis])
        size = max(layer.size[axis] // 2, least, 4)
        if size < layer.size[axis]:
            return replace(layer, size=(*layer.size[:axis], size, *layer.size[axis + 1 :]))
    return None


def shrunk(layers: Sequence[Layer], work: float = MODEL_WORK) -> tuple[list[Layer], list[str]]:
    """The layers at a small batch and, where that isn't enough, on smaller maps; and what to tell the user."""
    sharers = Counter(layer.model for layer in layers)
    small = []
    for layer in layers:
        layer = replace(layer, batch=SMALL_BATCH)
        while _work(layer) > work / sharers[layer.model] and (smaller := _halved(layer)):
            layer = smaller
        small.append(layer)
    notice = f"Running on the CPU at batch {SMALL_BATCH}"
    if cut := sum(before.size != after.size for before, after in zip(layers, small, strict=True)):
        notice += f", with the maps of {cut} of {len(layers)} layers made smaller to save time"
    return small, [f"{notice}. Give --batch to run at full size."]
