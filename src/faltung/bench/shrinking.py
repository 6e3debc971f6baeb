"""Make layers small enough that a CPU gets through a model in well under a minute."""

import heapq
import itertools
import math
from collections.abc import Sequence

from faltung.workloads import Layer

LARGEST_BATCH = 8
# The work that one model's layers share, in multiply-adds of a single forward pass.
MODEL_WORK = 4e9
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
    """The layer with its longest axis halved, as long as the output stays as long as the kernel."""
    for axis in sorted(range(len(layer.size)), key=lambda axis: -layer.size[axis]):
        kernel, padding = layer.kernel[axis], sum(layer.padding[axis])
        if layer.transposed:
            least = kernel + padding
        else:
            least = (kernel - 1) * (layer.stride[axis] + layer.dilation[axis]) + 1 - padding
        size = max(layer.size[axis] // 2, least, 4)
        if size < layer.size[axis]:
            return layer.resized(layer.batch, (*layer.size[:axis], size, *layer.size[axis + 1 :]))
    return None


def _shrunk_model(layers: list[Layer], work: float) -> list[Layer]:
    batch = min(LARGEST_BATCH, max(layer.batch for layer in layers))
    while batch > 1 and sum(_work(layer.resized(batch, layer.size)) for layer in layers) > work:
        batch //= 2
    small = [layer.resized(min(batch, layer.batch), layer.size) for layer in layers]
    costliest_first = [(-_work(layer), index) for index, layer in enumerate(small)]
    heapq.heapify(costliest_first)
    total = sum(map(_work, small))
    while total > work and costliest_first:
        _, index = heapq.heappop(costliest_first)
        if _work(small[index]) > work / len(small) and (smaller := _halved(small[index])):
            total -= _work(small[index]) - _work(smaller)
            small[index] = smaller
            heapq.heappush(costliest_first, (-_work(smaller), index))
    return small


def shrunk(layers: Sequence[Layer], work: float = MODEL_WORK) -> tuple[list[Layer], str]:
    """Each model at a small batch and, if that isn't enough, on smaller maps; and a notice that says so."""
    models = (list(group) for _, group in itertools.groupby(layers, lambda layer: layer.model))
    small = [layer for model in models for layer in _shrunk_model(model, work)]
    batches = sorted({layer.batch for layer in small})
    notice = f"Running on the CPU at batch {' or '.join(map(str, batches))}"
    if cut := sum(before.size != after.size for before, after in zip(layers, small, strict=True)):
        notice += f", with smaller maps for {cut} of {len(layers)} layers"
    return small, f"{notice}, to save time. With --batch, layers keep their sizes."
