"""Read ATen's operators as jobs whose results have the strides that stock gives on a GPU."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from faltung.scatters import grid_sampling, interpolation, nll_loss, replication, unpooling
from faltung.scatters.jobs import Job


class Scatter(NamedTuple):
    fields: str  # the operator's arguments
    read: Callable[[Any], Job | None]  # None for arguments that PyTorch may reject, or that no kernel takes


def _interpolation(name: str, rank: int) -> Scatter:
    factors = " ".join(f"factor{axis}" for axis in range(rank))
    return Scatter(f"dy output_size input_size align_corners {factors}", partial(interpolation.read, name))


SCATTERS = {
    **{name: _interpolation(name, rank) for name, (rank, _) in interpolation.OPERATORS.items()},
    **{
        f"replication_pad{rank}d_backward": Scatter("dy x padding", partial(replication.read, rank))
        for rank in (1, 2, 3)
    },
    **{
        f"grid_sampler_{rank}d_backward": Scatter(
            "dy x grid mode padding align_corners wanted", partial(grid_sampling.read, rank)
        )
        for rank in (2, 3)
    },
    "nll_loss2d_forward": Scatter("x labels weight reduction ignored", nll_loss.read),
    "max_unpool2d": Scatter("x indices output_size", partial(unpooling.read, 2)),
    "max_unpool3d": Scatter("x indices output_size stride padding", partial(unpooling.read, 3)),
}
