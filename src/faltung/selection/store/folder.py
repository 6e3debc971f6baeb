"""The records on disk: FOLDER/records-v1/ENVIRONMENT/FAMILY/SIZES-PROBLEM.json.

There are no locks, as they hang on network file systems and outlive killed jobs. A file is published whole
by a rename, and of two racing writers the loser costs one retune.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path

import platformdirs

from faltung.policy import Policy
from faltung.problem import Ints, Problem
from faltung.selection import shapes
from faltung.selection.failures import log
from faltung.selection.store.encoding import FORMAT, MALFORMED, decode_record, digest, encode_record, plain
from faltung.selection.store.environment import Environment, environment_of
from faltung.selection.store.records import Record

_MOST_UNSAVED = 4096
_MOST_NEIGHBOURS = 16
_LARGEST_RECORD = 2**24
_FILE_NAME = re.compile(r"([1-9]\d*(?:x[1-9]\d*)+)-\w+\.json")

_unsaved: dict[Path, Record] = {}  # what the disk refused still serves this process
_warned: set[Path] = set()


def reset() -> None:
    _unsaved.clear()
    _warned.clear()


def cache_folder(policy: Policy) -> Path:
    folder = policy.cache_dir or os.environ.get("FALTUNG_CACHE_DIR") or platformdirs.user_cache_dir("faltung")
    return Path(os.path.expanduser(folder))


def publish(path: Path, text: str) -> None:
    """Readers see the old file or the new one, never a part."""
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.write_text(text, encoding="utf-8")
        os.replace(draft, path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


class Store:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    @functools.cached_property
    def root(self) -> Path:
        return cache_folder(self._policy) / f"records-v{FORMAT}"

    def load(self, problem: Problem, environment: Environment | None = None) -> Record:
        """The problem's record, which is empty if there is none."""
        record = Record(problem, environment or environment_of(problem.device))
        self._absorb_stored(record, self._path(problem, record.environment))
        return record

    def save(self, record: Record) -> bool:
        """Merge into what is stored. Returns whether that reached the disk."""
        path = self._path(record.problem, record.environment)
        self._absorb_stored(record, path)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            publish(path, json.dumps({"format": FORMAT, **encode_record(record)}))
        except OSError as error:
            self._warn(f"can't be written, so other processes will tune again: {error}")
            _unsaved[path] = record
            if len(_unsaved) > _MOST_UNSAVED:
                del _unsaved[next(iter(_unsaved))]
            return False
        _unsaved.pop(path, None)
        return True

    def sizes(self, problem: Problem) -> set[Ints]:
        """Those at which the problem's layer has a record."""
        return set(self._relatives(self._path(problem, environment_of(problem.device)), problem).values())

    def nearby(self, problem: Problem) -> list[Record]:
        """Records of the same layer at sizes close to the problem's, the closest first."""
        own, sizes = self._path(problem, environment_of(problem.device)), shapes.sizes_of(problem)
        relatives = self._relatives(own, problem)
        distances = sorted((shapes.size_distance(sizes, others), name) for name, others in relatives.items())
        closest = [name for distance, name in distances if distance <= shapes.NEARBY and name != own.name]
        records = filter(None, (self._read(own.with_name(name)) for name in closest[:_MOST_NEIGHBOURS]))
        family = shapes.family_of(problem)
        return [
            record
            for record in records
            if shapes.family_of(record.problem) == family
            and shapes.distance(problem, record.problem) <= shapes.NEARBY
        ]

    def _relatives(self, own: Path, problem: Problem) -> dict[str, Ints]:
        """The sizes of each file in a record's folder."""
        names = {path.name for path in _unsaved if path.parent == own.parent}
        with contextlib.suppress(OSError):
            names.update(os.listdir(own.parent))
        matches = filter(None, map(_FILE_NAME.fullmatch, names))
        found = {match[0]: tuple(map(int, match[1].split("x"))) for match in matches}
        return {name: sizes for name, sizes in found.items() if len(sizes) == 1 + problem.rank}

    def files(self) -> list[Path]:
        return sorted(self.root.glob("*/*/*.json"))

    def records(self) -> Iterator[Record]:
        """Every readable record, of any device and version."""
        paths = {*self.files(), *(path for path in _unsaved if self.root in path.parents)}
        return filter(None, map(self._read, sorted(paths)))

    def _path(self, problem: Problem, environment: Environment) -> Path:
        name = f"{'x'.join(map(str, shapes.sizes_of(problem)))}-{digest(shapes.canonical(problem))}.json"
        return self.root / digest(environment) / digest(shapes.family_of(problem)) / name

    def _absorb_stored(self, record: Record, path: Path) -> None:
        stored = self._read(path)
        if (
            stored
            and stored.environment == record.environment
            and plain(shapes.canonical(stored.problem)) == plain(shapes.canonical(record.problem))
        ):
            record.absorb(stored)

    def _read(self, path: Path) -> Record | None:
        if path in _unsaved:
            return _unsaved[path]
        try:
            with path.open("rb") as file:
                data = json.loads(file.read(_LARGEST_RECORD))  # a longer file is cut short, and so malformed
            if data["format"] != FORMAT:
                raise ValueError(f"format {data['format']!r:.20}")
            return decode_record(data)
        except FileNotFoundError:
            return None
        except (OSError, *MALFORMED) as error:
            self._warn(f"has a record that can't be read, and is ignored: {path.name}: {error!r:.200}")
            return None

    def _warn(self, trouble: str) -> None:
        if self.root not in _warned:
            _warned.add(self.root)
            log.warning("Faltung's store in %s %s", self.root.parent, trouble)
