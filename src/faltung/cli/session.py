"""What `faltung run` does in a script's process and its children: enable, say when it tunes, and report."""

import atexit
import json
import logging
import multiprocessing
import os
import sys
import time
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import faltung
from faltung import autoload
from faltung.cli.output import note
from faltung.cli.progress import TuningLine
from faltung.cli.summary import plan_file_summary, policy_text, summary
from faltung.policy import reported_variables
from faltung.workloads import to_csv
from faltung.workloads.recorded import is_recorded_whole, recorded_layers

if TYPE_CHECKING:
    from faltung.comparison.result import Comparison
    from faltung.comparison.script import ScriptComparison
    from faltung.selection import Stats

# Below DEBUG, so that we can tell it from a level that the script sets.
_LISTENING = logging.DEBUG - 1
_tuning_line = TuningLine()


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


def _left_out(stats: "Stats") -> list[str]:
    """What a record can't hold."""
    found = []
    if partial := sum(not is_recorded_whole(row.problem) for row in stats):
        found.append(
            f"passes recorded without their post-ops, flip or integers, so `tune` won't cover them: {partial}"
        )
    if beyond := stats.calls - sum(row.calls for row in stats):
        found.append(f"calls on further sizes, which the record has no room for: {beyond}")
    return found


@dataclass(frozen=True)
class Session:
    """One process's part in a run. Children get it as JSON in FALTUNG_RUN, and the policy as variables."""

    model: str
    record: str | None
    started: float = field(default_factory=time.time)
    is_child: bool = False
    parent_rank: str | None = None
    warned_of: tuple[str, ...] = ()  # unknown variables
    compares: bool = False
    compare_steps: int | None = None
    reports: tuple[str, ...] = ()  # files for the comparison
    as_json: bool = False

    @classmethod
    def inherited(cls) -> "Session":
        try:
            return cls(**json.loads(os.environ["FALTUNG_RUN"]))
        except (TypeError, ValueError):
            raise ValueError("FALTUNG_RUN is for `faltung run` to set; unset it") from None

    def start(self) -> None:
        from faltung.selection import usage

        reported_variables.update(self.warned_of)
        faltung.enable()
        logger = logging.getLogger("faltung")
        logger.addFilter(self._announce_tuning)
        logger.setLevel(logger.level or _LISTENING)
        usage.planning_listeners.append(_tuning_line.erase)
        # Registered before the script's handlers, so it runs after them, its threads and its traceback.
        atexit.register(self._finish, os.getpid(), self._start_comparison() if self.compares else None)
        childs = replace(self, is_child=True, parent_rank=_rank(), warned_of=tuple(reported_variables))
        os.environ.update(autoload.variables_for_children(), FALTUNG_RUN=json.dumps(asdict(childs)))

    def _start_comparison(self) -> "ScriptComparison":
        from faltung.comparison.script import ScriptComparison

        comparison = ScriptComparison(
            self.compare_steps, lambda text: self._tell(text, style="yellow"), self._report
        )
        comparison.start()
        return comparison

    def _report(self, found: "Comparison") -> None:
        """As soon as it is known, since the job may go on for days."""
        self._tell(f"{found}\n")
        for path in map(self._own_file, self.reports):
            is_json = path.suffix.lower() == ".json"
            try:
                path.write_text(
                    json.dumps(found.to_json(), indent=2) if is_json else found.to_html(), "utf-8"
                )
                self._tell(f"wrote {path}")
            except OSError as error:
                self._tell(f"can't write {path}: {error.strerror}", style="red")

    def _own_file(self, name: str) -> Path:
        path, tag = Path(name), self._tag()
        return path.with_stem(f"{path.stem}.{tag}") if tag else path

    def _prefix(self) -> str:
        return f"faltung[{tag}]" if (tag := self._tag()) else "faltung"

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
        note("\n".join(f"{self._prefix()}: {message}" for message in messages), style)

    def _announce_tuning(self, record: logging.LogRecord) -> bool:
        """A filter on our logger, which hands on only what the script's own settings would have logged."""
        if str(record.msg).startswith("tuning "):
            _tuning_line.show(self._prefix(), record.getMessage())
        elif record.levelno >= logging.WARNING:
            _tuning_line.erase()
        return logging.getLogger("faltung").level != _LISTENING or logging.root.isEnabledFor(record.levelno)

    def _finish(self, pid: int, comparison: "ScriptComparison | None" = None) -> None:
        stats = faltung.stats()
        if os.getpid() != pid or (self.is_child and (_is_helper() or not stats.calls)):
            return
        _tuning_line.erase()
        try:
            outcome = self._finish_comparison(comparison) if comparison else []
        except RuntimeError as error:  # the script may have ended on a fault of the GPU
            outcome = [f"the comparison failed: {error}"]
        policy = faltung.enabled_policy()
        served = [plan_file_summary(stats, policy)] if policy and policy.plans and stats.calls else []
        saved = [self._save(stats, self._own_file(self.record)), *_left_out(stats)] if self.record else []
        self._tell(f"policy: {policy_text(policy)}", summary(stats), *served, *saved, *outcome)

    def _finish_comparison(self, comparison: "ScriptComparison") -> list[str]:
        from faltung.comparison.presenting import headline

        comparison.finish()
        if comparison.result is None:
            return [f"nothing was compared: {comparison.why_no_result}"]
        if self.as_json and _rank() in (None, "0"):
            print(json.dumps(comparison.result.to_json()), flush=True)
        return [headline(comparison.result)]

    def _save(self, stats: "Stats", path: Path) -> str:
        layers = recorded_layers(((row.problem, row.calls) for row in stats), self.model)
        if not layers:
            return f"there are no layers to record, so {path} is not written"
        try:
            if self.is_child and path.exists() and path.stat().st_mtime > self.started:
                path = path.with_stem(f"{path.stem}.pid{os.getpid()}")  # the script launched this rank twice
            path.write_text(to_csv(layers), encoding="utf-8")
        except OSError as error:
            return f"can't write {path}: {error.strerror}. The layers were:\n{to_csv(layers)}"
        return f"layers recorded in {path}: {len(layers)}"
