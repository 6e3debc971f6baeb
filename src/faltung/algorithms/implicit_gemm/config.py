"""What tells one candidate from another, and its id."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass

from faltung.algorithms.base import Unsupported

NAME = "implicit_gemm"
_ID = re.compile(
    NAME + r":(?P<rows>\d+)x(?P<columns>\d+)x(?P<depth>\d+)-w(?P<warps>\d+)-s(?P<stages>\d+)"
    r"(-band(?P<band>\d+))?(-pack(?P<pack>\d+))?(-split(?P<split>\d+))?"
    r"(-cluster(?P<cluster>2|4|8|16))?(-resident(?P<resident>\d+))?(-copy\.(?P<copies>x?w?y?))?"
)


@dataclass(frozen=True)
class Config:
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    band: int = 1  # positions (in wgrad, taps) of the last axis that sit side by side in the columns
    pack: int = 1  # groups in a tile
    split: int = 0  # wgrad splits its sum until about this many programs run; 0 needs no workspace
    resident: int = 0  # about this many programs keep their weights in shared memory; 0 for one a tile
    copies: str = ""  # the tensors that the kernel sees as copies, in the layout that suits it
    cluster: int = 0  # in place of `split`: this many programs share a tile's sum, with no workspace

    @functools.cached_property
    def id(self) -> str:
        parts = [f"{NAME}:{self.rows}x{self.columns}x{self.depth}-w{self.warps}-s{self.stages}"]
        parts += [f"band{self.band}"] * (self.band > 1) + [f"pack{self.pack}"] * (self.pack > 1)
        parts += [
            f"{name}{count}" for name in ("split", "cluster", "resident") if (count := getattr(self, name))
        ]
        parts += [f"copy.{self.copies}"] * bool(self.copies)
        return "-".join(parts)

    @classmethod
    @functools.lru_cache(maxsize=1024)
    def parse(cls, candidate_id: str) -> Config:
        match = _ID.fullmatch(candidate_id)
        if not match:
            raise Unsupported(f"{candidate_id!r} is not an id of {NAME}")
        fields = match.groupdict()
        copies = fields.pop("copies") or ""
        config = cls(**{name: int(text) for name, text in fields.items() if text}, copies=copies)
        sizes_fit = {config.rows, config.columns, config.depth} <= {16, 32, 64, 128, 256}
        counts_fit = config.warps in (1, 2, 4, 8, 16) and 1 <= config.stages <= 8
        if config.id != candidate_id or not (sizes_fit and counts_fit and config.band <= config.columns):
            raise Unsupported(f"{candidate_id!r} has a tile, warp or stage count that the kernel lacks")
        return config
