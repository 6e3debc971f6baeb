"""What tells one candidate from another, and its id."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass

from faltung.algorithms.shared.ids import parse_numbers

NAME = "sliding"
_ID = re.compile(
    NAME + r":(?P<channels>8|16|32|64)x(?P<columns>16|32|64)-t(?P<teams>[23])-s(?P<stages>[2-8])"
    r"(-tiles(?P<tiles>[2-7]))?(-pack(?P<pack>[1-9]\d*))?"
)


@dataclass(frozen=True)
class Config:
    channels: int  # of the source, in one load
    columns: int
    teams: int  # of four warps
    stages: int
    tiles: int = 1  # of 64 rows, that a team multiplies in one stage
    pack: int = 1  # groups in a tile

    @functools.cached_property
    def id(self) -> str:
        parts = [f"{NAME}:{self.channels}x{self.columns}-t{self.teams}-s{self.stages}"]
        parts += [f"tiles{self.tiles}"] * (self.tiles > 1) + [f"pack{self.pack}"] * (self.pack > 1)
        return "-".join(parts)

    @classmethod
    @functools.lru_cache(maxsize=1024)
    def parse(cls, candidate_id: str) -> Config:
        return parse_numbers(cls, _ID, candidate_id)
