"""What `faltung run` does in a script's process and its children: enable, say when it tunes, and report."""

import atexit
import json
import logging
import multiprocessing
import os
import sys
import time
from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import faltung
from faltung import autoload
from faltung.cli.output import note
from faltung.policy import Policy, reported_variables
from faltung.workloads import to_csv
from faltung.workloads.recorded import recorded_layers

if TYPE_CHECKING:
    from faltung.selection import Stats

# Below DEBUG, so that we can tell it from a level that the script sets.
_LISTENING = logging.DEBUG - 1


def _rank() -> str | None:
    """As torchrun, Lightning, Slurm or Open MPI gives it."""
    read = os.environ.get
    if local := read("LOCAL_RANK"):
        node = read("NODE_RANK", "0")
        return read("RANK") or (local if node == "0" else f"{local}.node{node}")
    return read("SLURM_PROCID") or read("OMPI_COMM_WORLD_RANK")


def _is_helper() -> bool:
    """A DataLoader's worker, anew in each epoch, or a program of PyTorch's such as a compile worker."""
    program = Path(getattr(sys.modules["__main__"], "__file__", None) or "")
    torch_folder = sys.modules["torch"].__path__[0]
    return multiprocessing.current_process().daemon or program.is_relative_to(torch_folder)


def _policy_text(policy: Policy | None) -> str:
    from faltung.selection.text import format_bytes

    if policy is None:
        return "none, as the script disabled Faltung"
    changed = {name: value for name, value in vars(policy).items() if value != getattr(Policy, name)}
    if policy.limit is not None:
        changed["workspace_limit"] = format_bytes(policy.limit)
    return ", ".join(f"{name}={value}" for name, value in changed.items()) or "the defaults"


def summary(stats: "Stats") -> str:
    if not stats.calls:
        return "no convolution of this process reached Faltung"
    calls: Counter[str] = Counter()
    problems: Counter[str] = Counter()
    for row in stats:
        calls[row.algorithm] += row.calls
        problems[row.algorithm] += 1
    sources = ", ".join(f"{count} {source}" for source, count in Counter(row.source for row in stats).items())
    lines = [f"  {'algorithm':<14}{'passes':>7}{'calls':>10}"]
    lines += [f"  {name:<14}{problems[name]:>7}{count:>10}" for name, count in calls.most_common()]
    headline = f"convolution calls: {stats.calls}; choices: {sources}; tuning: {stats.tuning_seconds:.1f} s"
    return "\n".join([headline, *lines])


@dataclass(frozen=True)
class Session:
    """One process's part in a run. Children get it as JSON in FALTUNG_RUN, and the policy as variables."""

    model: str
    record: str | None
    started: float = field(default_factory=time.time)
    is_child: bool = False
    parent_rank: str | None = None
    warned_of: tuple[str, ...] = ()  # unknown variables

    @classmethod
    def inherited(cls) -> "Session":
        try:
            return cls(**json.loads(os.environ["FALTUNG_RUN"]))
        except (TypeError, ValueError):
            raise ValueError("FALTUNG_RUN is for `faltung run` to set; unset it") from None

    def start(self) -> None:
        reported_variables.update(self.warned_of)
        faltung.enable()
        logger = logging.getLogger("faltung")
        logger.addFilter(self._announce_tuning)
        logger.setLevel(logger.level or _LISTENING)
        # Registered before the script's handlers, so it runs after them, its threads and its traceback.
        atexit.register(self._finish, os.getpid())
        childs = replace(self, is_child=True, parent_rank=_rank(), warned_of=tuple(reported_variables))
        os.environ.update(autoload.variables_for_children(), FALTUNG_RUN=json.dumps(asdict(childs)))

    def _tag(self) -> str:
        """Empty for the process that the user started, which under torchrun is rank 0."""
        rank, is_spawned = _rank(), multiprocessing.parent_process()
        if self.is_child and not is_spawned and rank not in (None, self.parent_rank):
            return f"rank{rank}"
        parts = [] if rank in (None, "0") else [f"rank{rank}"]
        if self.is_child or is_spawned:
            parts.append(f"pid{os.getpid()}")
        return ".".join(parts)

    def _tell(self, *messages: str, style: str = "") -> None:
        """In one write, so that the ranks' lines don't mix."""
        prefix = f"faltung[{tag}]" if (tag := self._tag()) else "faltung"
        note("\n".join(f"{prefix}: {message}" for message in messages), style)

    def _announce_tuning(self, record: logging.LogRecord) -> bool:
        """A filter on our logger, which hands on only what the script's own settings would have logged."""
        if str(record.msg).startswith("tuning "):
            self._tell(record.getMessage(), style="dim")
        return logging.getLogger("faltung").level != _LISTENING or logging.root.isEnabledFor(record.levelno)

    def _finish(self, pid: int) -> None:
        stats = faltung.stats()
        if os.getpid() != pid or (self.is_child and (_is_helper() or not stats.calls)):
            return
        saved = [self._save(stats, Path(self.record))] if self.record else []
        self._tell(f"policy: {_policy_text(faltung.enabled_policy())}", summary(stats), *saved)

    def _save(self, stats: "Stats", path: Path) -> str:
        layers = recorded_layers(((row.problem, row.calls) for row in stats), self.model)
        if tag := self._tag():
            path = path.with_stem(f"{path.stem}.{tag}")
        if not layers:
            return f"there are no layers to record, so {path} is not written"
        try:
            if self.is_child and path.exists() and path.stat().st_mtime > self.started:
                path = path.with_stem(f"{path.stem}.pid{os.getpid()}")  # the script launched this rank twice
            path.write_text(to_csv(layers), encoding="utf-8")
        except OSError as error:
            return f"can't write {path}: {error.strerror}. The layers were:\n{to_csv(layers)}"
        return f"layers recorded in {path}: {len(layers)}"
