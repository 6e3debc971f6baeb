"""What tells one candidate from another, and its id."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass

from faltung.algorithms.shared.ids import parse_numbers

NAME = "halo"
LONGEST_STRIDE = 8
_ID = re.compile(
    NAME + r":(?P<depth>8|16|32|64|128)x(?P<columns>16|32|64|128|256)-p(?P<patches>[1-9]\d?)"
    r"(-t(?P<teams>3))?(-pack(?P<pack>[1-9]\d*))?"
)


@dataclass(frozen=True)
class Config:
    depth: int  # the channels of a patch
    columns: int
    patches: int  # of a program in the weight gradient; else the planes of the result that a team holds
    teams: int = 2  # of four warps
    pack: int = 1  # groups in a tile

    @functools.cached_property
    def id(self) -> str:
        parts = [f"{NAME}:{self.depth}x{self.columns}-p{self.patches}"]
        parts += [f"t{self.teams}"] * (self.teams > 2) + [f"pack{self.pack}"] * (self.pack > 1)
        return "-".join(parts)

    @classmethod
    @functools.lru_cache(maxsize=1024)
    def parse(cls, candidate_id: str) -> Config:
        return parse_numbers(cls, _ID, candidate_id)
