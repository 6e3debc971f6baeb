"""What a pass of a norm computes. Kernels take its sizes at run time, and are compiled for its form."""

from __future__ import annotations

from typing import NamedTuple

import torch


class Sizes(NamedTuple):
    """Instance norm and batch norm have a group for each channel. But see `with_planes_as_channels`."""

    batch: int
    channels: int
    positions: int  # in one channel of one item of the batch
    groups: int
    across_batch: bool = False  # the whole batch shares its statistics

    @property
    def samples(self) -> int:
        return 1 if self.across_batch else self.batch

    @property
    def rows(self) -> int:
        """How many elements of a channel belong to one sample."""
        return self.batch * self.positions if self.across_batch else self.positions

    @property
    def group_size(self) -> int:
        return self.channels // self.groups

    @property
    def parameters(self) -> int:
        """How many weights there are. Batch norm has one for each group."""
        return self.groups if self.across_batch else self.channels

    @property
    def sharing(self) -> int:
        """How many channels have the same weight."""
        return self.channels // self.parameters

    @property
    def statistics(self) -> int:
        return self.samples * self.groups


class Dense(NamedTuple):
    """A tensor of the input's shape, with no gaps, and aligned."""

    dtype: torch.dtype
    channels_last: bool


class ForwardForm(NamedTuple):
    """Each dtype is that of an optional vector, or a pair of them."""

    x: Dense
    y: Dense
    weight: torch.dtype | None = None
    bias: torch.dtype | None = None
    saved: torch.dtype | None = torch.float32  # the mean and rstd that it gives
    running: torch.dtype | None = None
    training: bool = True  # or else the running statistics normalise x, and stay as they are
    activation: str = ""
    alpha: float = 0.0

    @property
    def reduced(self) -> tuple[Dense, ...]:
        """What the first kernel reads."""
        return (self.x,)

    @property
    def mapped(self) -> tuple[Dense, ...]:
        """What the last kernel reads, and then what it writes."""
        return self.x, self.y


class BackwardForm(NamedTuple):
    """A gradient that isn't wanted is None."""

    dy: Dense
    x: Dense
    dx: Dense | None
    weight: torch.dtype | None = None
    dweight: torch.dtype | None = None
    dbias: torch.dtype | None = None
    statistics: torch.dtype = torch.float32
    from_variance: bool = False  # it is given the variance in place of rstd
    training: bool = True  # or else the statistics don't depend on x
    activation: str = ""  # only in training
    alpha: float = 0.0
    bias: torch.dtype | None = None  # if an activation needs it

    @property
    def reduced(self) -> tuple[Dense, ...]:
        return self.dy, self.x

    @property
    def mapped(self) -> tuple[Dense, ...]:
        return *(self.reduced if self.training else (self.dy,)), self.dx or self.dy


Form = ForwardForm | BackwardForm
