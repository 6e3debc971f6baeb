"""What the scripts share: options, result files, and fresh processes."""

import argparse
import json
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

RESULTS = Path(__file__).parent / "results"


def options(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, help=f"the folder for results (default: {RESULTS.name}/)")
    parser.add_argument("--tiny", action="store_true", help="try the script on a CPU, with small layers")
    return parser


def parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    import torch

    arguments = parser.parse_args()
    if not arguments.tiny and not torch.cuda.device_count():
        parser.error("there is no GPU; --tiny tries the script on a CPU")
    arguments.device = "cpu" if arguments.tiny else "cuda"
    # A trial never overwrites real results.
    arguments.out = arguments.out or (
        Path(tempfile.mkdtemp(prefix="faltung-")) if arguments.tiny else RESULTS
    )
    arguments.out.mkdir(parents=True, exist_ok=True)
    sys.stdout.reconfigure(line_buffering=True)
    return arguments


def _compact(value: Any, depth: int) -> str:
    """JSON whose top two levels have a line for each item, so that diffs stay readable."""
    if depth == 2 or not value or not isinstance(value, dict | list):
        return json.dumps(value, separators=(",", ":"), ensure_ascii=False)
    if isinstance(value, list):
        return "[\n" + ",\n".join(_compact(item, depth + 1) for item in value) + "\n]"
    items = (f"{json.dumps(key)}:{_compact(item, depth + 1)}" for key, item in value.items())
    return "{\n" + ",\n".join(items) + "\n}"


def load(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}


def save(path: Path, value: Any) -> None:
    unfinished = path.with_suffix(".tmp")
    unfinished.write_text(_compact(value, 0) + "\n", encoding="utf-8")
    unfinished.replace(path)


def update(path: Path, **sections: Any) -> None:
    save(path, load(path) | sections)


def flat(record: dict[str, Any]) -> dict[str, Any]:
    """The fields that are one value each."""
    return {key: value for key, value in record.items() if not isinstance(value, dict | list | None)}


def milliseconds(step: Callable[[], object], device: str, steps: int) -> float:
    """Of one step, by the wall clock."""
    import torch

    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(steps):
        step()
    synchronize()
    return round(1e3 * (time.perf_counter() - start) / steps, 3)


def empty_caches(scratch: str, replay: bool = False) -> dict[str, str]:
    """Variables that give a process caches of its own. With `replay` they hold the native module."""
    from faltung.calls import extension

    folder = tempfile.mkdtemp(dir=scratch)
    variables = {
        name: f"{folder}/{name}" for name in ("FALTUNG_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
    }
    if replay and extension.is_built():
        built = extension.binary_path().parent
        shutil.copytree(built, Path(variables["TRITON_CACHE_DIR"], built.name))
    return variables


class FreshProcess:
    """A new interpreter that starts importing at once, and keeps its state from call to call."""

    def __init__(self, **environment: str) -> None:
        self._executor = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with mock.patch.dict(os.environ, environment, PYTHONUNBUFFERED="1"):
            self._executor.submit(int)  # the first job starts the process

    def start(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        return self._executor.submit(function, *arguments)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """The function's result, or its failure: one crash must not end a long run."""
        try:
            return self.start(function, *arguments).result()
        except Exception as error:
            print(f"{function.__name__} failed: {error!r}")
            return {"failure": repr(error)[:300]}

    def close(self) -> None:
        self._executor.shutdown(wait=False)
