"""ResNet-50's training steps from a cold start: stock, `search="background"`, and `search="measure"`.

Each has a fresh process, with an empty store and no compiled kernels, cuDNN's and the native module included.
Steps are steady once every layer is tuned and that module is built.
"""

import statistics
import tempfile
import time
from typing import Any

import common
from training_steps import Trainer

import faltung
from faltung.bench.contest import machine
from faltung.calls.replay import replayer
from faltung.selection.family import families

LONGEST_SECONDS = 120
STEADY_STEPS = 40
_trainers: list[Trainer] = []


def prepare(network: str, device: str) -> None:
    _trainers.append(Trainer(network, device))


def cold_start(search: str | None) -> dict[str, Any]:
    """The time that `enable` takes counts towards the first step."""
    (trainer,), start = _trainers, time.perf_counter()

    def elapsed() -> float:
        return time.perf_counter() - start

    if search:
        faltung.enable(search=search)
    trainer.seconds(1)
    record: dict[str, Any] = {"search": search or "stock", "first_step_s": round(elapsed(), 2)}
    steps = []
    while any(family.is_tuning for family in families.values()) and elapsed() < LONGEST_SECONDS:
        steps.append(trainer.seconds(1))
    record["tuned_by_s"] = round(elapsed(), 1)
    while search and trainer.device == "cuda" and not (replayer.load(wait=False) or replayer.why_unavailable):
        steps.append(trainer.seconds(1))
    if steps:
        record |= {"steps_until_steady": len(steps), "slowest_of_them_s": round(max(steps), 2)}
    trainer.seconds(5)
    steady = [trainer.seconds(1) for _ in range(STEADY_STEPS if trainer.device == "cuda" else 1)]
    record |= {
        "steady_ms": round(1e3 * statistics.median(steady), 2),
        "steady_by_s": round(elapsed(), 1),
    }
    return record | {"candidates_timed": faltung.stats().timed}


def main() -> None:
    arguments = common.parse(common.options(__doc__))
    device, path, rows = arguments.device, arguments.out / "background.json", []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        searches = (None, "background", "measure")
        processes = {search: common.FreshProcess(**common.empty_caches(scratch)) for search in searches}
        network = "unet_3d" if arguments.tiny else "resnet50"
        for future in [process.start(prepare, network, device) for process in processes.values()]:
            future.result()
        for search, process in processes.items():
            rows.append(process.call(cold_start, search))
            process.close()
            print(rows[-1])
            common.save(path, {"machine": machine(device), "rows": rows})
    print(f"wrote {path}")


if __name__ == "__main__":
    main()
