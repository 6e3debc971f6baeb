"""What a new size costs, and a size seen before: stock without `cudnn.benchmark`, and under `faltung.enable`.

Each side of each job has a fresh process, in which stock never meets the overrides. Faltung's start with an
empty store and no compiled kernels. Every call is timed by the wall clock, until the device is idle again.
"""

import random
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import common
import torch
import torch.nn.functional as F

import faltung
from faltung.bench.contest import machine
from faltung.calls.replay import replayer
from faltung.launch import compiler

SIDES: dict[str, dict[str, Any] | None] = {
    "stock": None,
    "faltung": {},
    "deterministic": {"deterministic": True},
}
VISITS = 5
SETTLING_SIZES = 5
MANY_LENGTHS, SAMPLED = range(400, 1400), 25
Size = tuple[int, ...]
Step = Callable[[Size], Callable[[], torch.Tensor]]  # it makes the input, which is not timed


def speech(device: str) -> tuple[Step, list[Size]]:
    """HiFi-GAN in float16 at batch 1, on 40 lengths."""
    from transformers import SpeechT5HifiGan, SpeechT5HifiGanConfig

    config = SpeechT5HifiGanConfig(
        upsample_rates=[8, 8, 2, 2], upsample_kernel_sizes=[16, 16, 4, 4], initializer_range=0.02
    )
    dtype, lengths = (torch.float16, range(300, 801)) if device == "cuda" else (torch.float32, range(8, 16))
    model = SpeechT5HifiGan(config).to(device, dtype).eval()

    def step(size: Size) -> Callable[[], torch.Tensor]:
        frames = torch.randn(1, *size, 80, device=device, dtype=dtype)
        return torch.inference_mode()(lambda: model(frames))

    return step, [(length,) for length in random.Random(0).sample(lengths, min(40, len(lengths)))]


def detection(device: str) -> tuple[Step, list[Size]]:
    """A training step of ResNet-50 under bfloat16 autocast, channels-last at batch 2, on 24 sizes."""
    import torchvision

    model = torchvision.models.resnet50().to(device, memory_format=torch.channels_last)
    optimizer, target = torch.optim.SGD(model.parameters(), lr=0.0), torch.arange(2, device=device)

    def step(size: Size) -> Callable[[], torch.Tensor]:
        images = torch.randn(2, 3, *size, device=device).contiguous(memory_format=torch.channels_last)

        def train() -> torch.Tensor:
            optimizer.zero_grad()
            with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
                scores = model(images)
            F.cross_entropy(scores, target).backward()
            optimizer.step()
            return scores.detach()

        return train

    rng, (count, shrink) = random.Random(0), (24, 1) if device == "cuda" else (7, 10)
    return step, [(rng.randint(640, 800) // shrink, rng.randint(800, 1333) // shrink) for _ in range(count)]


JOBS = {"speech": speech, "detection": detection}
_prepared: dict[str, Any] = {}


def prepare(job: str, device: str, policy: dict[str, Any] | None) -> None:
    torch.manual_seed(0)
    _prepared["step"], _prepared["sizes"] = JOBS[job](device)
    _prepared["synchronize"] = torch.get_device_module(device).synchronize
    if policy is not None:
        faltung.enable(**policy)


def milliseconds(size: Size) -> float:
    call, synchronize = _prepared["step"](size), _prepared["synchronize"]
    synchronize()
    start = time.perf_counter()
    call()
    synchronize()
    return round(1e3 * (time.perf_counter() - start), 2)


def visits() -> dict[str, Any]:
    sizes = _prepared["sizes"]
    first, *later = ([milliseconds(size) for size in sizes] for _ in range(VISITS))
    compiler.wait_for_all()
    return {
        "first_call_s": round(first[0] / 1e3, 1),
        "new_size_ms": round(statistics.median(first[1:]), 2),
        "slowest_settled_new_size_ms": max(first[SETTLING_SIZES:]),
        "later_visits_ms": [round(statistics.median(visit), 2) for visit in later],
        "visits_ms": [first, *later],
    }


def outputs() -> list[list[float]]:
    """Part of the result at some sizes, to compare the sides."""
    results = []
    for size in _prepared["sizes"][1::8]:
        torch.manual_seed(1)
        results.append(_prepared["step"](size)().flatten()[-1000:].tolist())
    return results


def many_sizes(is_stock: bool) -> dict[str, Any]:
    """Stock sees only the sample, which its cache of plans can hold. That is its best case."""
    lengths = random.Random(1).sample(MANY_LENGTHS, len(MANY_LENGTHS))
    lengths.sort(key=lambda length: length != MANY_LENGTHS[len(MANY_LENGTHS) // 2])
    sample, medians, memory = lengths[1 :: len(lengths) // SAMPLED], [], []
    for _ in range(4):
        times = {length: milliseconds((length,)) for length in (sample if is_stock else lengths)}
        medians.append(round(statistics.median(times[length] for length in sample), 2))
        memory.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)
    return {"sizes": len(times), "visits_ms": medians, "peak_host_mib": memory}


def difference(ours: list[list[float]], theirs: list[list[float]]) -> float:
    actual, expected = torch.tensor(ours), torch.tensor(theirs)
    return round(float((actual - expected).norm() / expected.norm()), 5)


def main() -> None:
    parser = common.options(__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--sides", nargs="+", choices=list(SIDES)[1:], default=list(SIDES)[1:])
    parser.add_argument("--many", action="store_true", help="also speech on 1,000 lengths")
    arguments = common.parse(parser)
    device, path = arguments.device, arguments.out / "changing-sizes.json"
    if device == "cuda":
        replayer.load(wait=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        cases = [(job, side) for job in arguments.jobs for side in ("stock", *arguments.sides)]
        processes = {case: common.FreshProcess(**common.empty_caches(scratch, replay=True)) for case in cases}
        for future in [
            each.start(prepare, job, device, SIDES[side]) for (job, side), each in processes.items()
        ]:
            future.result()
        rows, results = {(row["job"], row["side"]): row for row in common.load(path).get("rows", [])}, {}
        for (job, side), process in processes.items():
            row = rows[job, side] = {"job": job, "side": side} | process.call(visits)
            results[side] = process.call(outputs)
            row["difference_from_stock"] = difference(results[side], results["stock"])
            if arguments.many and job == "speech" and side != "deterministic":
                row["many_sizes"] = process.call(many_sizes, side == "stock")
            process.close()
            print({name: value for name, value in row.items() if name != "visits_ms"})
            common.save(path, {"machine": machine(device), "rows": list(rows.values())})
    print(f"wrote {path}")


if __name__ == "__main__":
    main()
