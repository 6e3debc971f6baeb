"""Share `tune`'s work among the processes that torchrun starts."""

import datetime
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from faltung.cli.passes import LayerPass, Row, problems_in
from faltung.policy import Policy
from faltung.workloads import Layer

_LONGEST_WAIT = datetime.timedelta(days=1)


class Ranks(NamedTuple):
    rank: int = 0
    local_rank: int = 0
    size: int = 1

    @classmethod
    def from_environment(cls) -> "Ranks":
        values = [os.environ.get(name, "") for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")]
        return cls(*map(int, values)) if all(map(str.isdecimal, values)) else cls()

    def choose_gpu(self) -> None:
        import torch

        if self.size > 1 and torch.cuda.is_available():
            torch.cuda.set_device(self.local_rank % torch.cuda.device_count())

    def share(self, passes: Sequence[LayerPass]) -> list[LayerPass]:
        """Whole layers, dealt out in turn."""
        layers: dict[Layer, int] = {}
        return [
            each for each in passes if layers.setdefault(each.layer, len(layers)) % self.size == self.rank
        ]

    def gather(self, rows: list[Row], passes: Sequence[LayerPass], policy: Policy) -> list[Row]:
        """All ranks' rows. Each node's store gets all their plans, as nodes may not share a folder."""
        if self.size == 1:
            return rows
        from torch import distributed

        from faltung.selection.store.plan_files import export_plans, import_plans

        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "plans.json")
            export_plans(file, policy, problems_in(passes))
            parts: list[tuple[list[Row], bytes]] = [([], b"")] * self.size
            distributed.init_process_group("gloo", timeout=_LONGEST_WAIT)
            distributed.all_gather_object(parts, (rows, file.read_bytes()))
            distributed.destroy_process_group()
            if self.local_rank == 0:
                for _, plans in parts:
                    file.write_bytes(plans)
                    import_plans(file, policy)
        return [row for part, _ in parts for row in part]
