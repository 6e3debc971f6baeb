"""What `faltung run` does round a script: enable Faltung, say when it tunes, and report at exit."""

import atexit
import logging
import multiprocessing
import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import faltung
from faltung.cli.output import note
from faltung.policy import Policy
from faltung.workloads import to_csv
from faltung.workloads.recorded import recorded_layers

if TYPE_CHECKING:
    from faltung.selection import Stats

# Below DEBUG, so that we can tell it from a level that the script sets.
_LISTENING = logging.DEBUG - 1


def _process_tag() -> str:
    """Empty for the process that the user started, which under torchrun is rank 0."""
    rank = os.environ.get("RANK", "0") if "LOCAL_RANK" in os.environ else "0"
    parts = [f"rank{rank}"] if rank != "0" else []
    if multiprocessing.parent_process():
        parts.append(f"pid{os.getpid()}")
    return ".".join(parts)


def _tell(message: str, style: str = "") -> None:
    tag = _process_tag()
    note(f"faltung[{tag}]: {message}" if tag else f"faltung: {message}", style)


def _announce_tuning(record: logging.LogRecord) -> bool:
    """A filter on our logger, which hands on only what the script's own settings would have logged."""
    if str(record.msg).startswith("tuning "):
        _tell(record.getMessage(), "dim")
    return logging.getLogger("faltung").level != _LISTENING or logging.root.isEnabledFor(record.levelno)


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
    policy: Policy
    model: str
    record: Path | None

    def start(self) -> "Session":
        from faltung.calls.state import enabled_policy

        # A spawned child has imported the script by now, which may have chosen its own policy.
        if enabled_policy() is None:
            faltung.enable(**vars(self.policy))
        logger = logging.getLogger("faltung")
        logger.addFilter(_announce_tuning)
        logger.setLevel(logger.level or _LISTENING)
        # Registered before the script's handlers, so it runs after them, its threads and its traceback.
        atexit.register(self._finish, os.getpid())
        # multiprocessing pickles this dictionary into each child that it spawns, which `__reduce__` starts.
        multiprocessing.current_process()._config["faltung"] = self  # type: ignore[attr-defined]
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _start_in_child, (self.policy, self.model, self.record)

    def _finish(self, pid: int) -> None:
        stats = faltung.stats()
        is_worker = multiprocessing.current_process().daemon  # as a DataLoader's are, anew in each epoch
        if os.getpid() != pid or is_worker or (multiprocessing.parent_process() and not stats.calls):
            return
        saved = self._save(stats, self.record) if self.record else None
        _tell(summary(stats))
        if saved:
            _tell(saved)

    def _save(self, stats: "Stats", path: Path) -> str:
        layers = recorded_layers(((row.problem, row.calls) for row in stats), self.model)
        if tag := _process_tag():
            path = path.with_stem(f"{path.stem}.{tag}")
        if not layers:
            return f"there are no layers to record, so {path} is not written"
        try:
            path.write_text(to_csv(layers), encoding="utf-8")
        except OSError as error:
            return f"can't write {path}: {error.strerror}. The layers were:\n{to_csv(layers)}"
        return f"layers recorded in {path}: {len(layers)}"


def _start_in_child(policy: Policy, model: str, record: Path | None) -> Session:
    return Session(policy, model, record).start()
