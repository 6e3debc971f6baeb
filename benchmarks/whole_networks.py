"""Steps of nine real networks by the wall clock, stock and under `faltung.enable()`.

Each network has a process of its own, in which the sides take turns. Outputs, gradients and running
statistics are compared with stock's. Last, a profile gives the device time by kind of operator. A network
that has a result from this device and these versions is skipped, so an interrupted run can go on.

With --compiled each side has a process of its own, so that they share no graph and no count towards Dynamo's
limit on recompiling. They compile side by side, and then choose their convolutions' kernels one at a time.
In eager mode, throwaway processes fill the compilers' caches first.
"""

import collections
import contextlib
import functools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import common
import torch
from real_networks import NETWORKS, Network
from torch import Tensor
from torch.autograd import DeviceType

import faltung
from faltung import selection
from faltung.bench.contest import machine
from faltung.calls.replay import replayer
from faltung.comparison.profiling import profile_of
from faltung.hooks import switch
from faltung.launch import compiler
from faltung.selection.store.plan_files import clear_plans

EXTRA_SIDES = {
    "channels_last": {"channels_last": True},
    "no_norms": {"norms": False},
    "unfused": {"fuse": False},
}
Fields = dict[str, Any] | None  # of a policy; None is stock
Sides = dict[str, Fields]
Tensors = dict[str, dict[str, Tensor]]
WARM_STEPS, ROUNDS, STEPS = 2, 5, 3
MOST_ROUNDS, STEADY = 15, 1.03
WARMING_PROCESSES, COMPILING_PROCESSES = 5, 8  # more would not fit on the GPU
COSTLIEST_KERNELS = 12
# A tensor matches if it is no further from stock's than this many times what rounding alone moves stock's.
NOISE_FACTOR = 4


@functools.cache
def built(name: str) -> Network:
    torch.manual_seed(0)
    return NETWORKS[name]()


class Stepper:
    """The learning rate is 0, so that every side sees the same weights."""

    def __init__(self, name: str, device: str) -> None:
        self.network = network = built(name)
        self.device, self.trains = device, network.loss is not None
        placement: dict[str, Any] = {
            "device": device,
            "dtype": torch.float32 if self.trains else torch.bfloat16,
        }
        if network.channels_last:
            placement["memory_format"] = torch.channels_last
        self.model = torch.nn.Module.to(network.model, **placement).train(self.trains)
        self.x = torch.randn(network.input_shape if device == "cuda" else network.tiny_shape).to(**placement)
        self.forward = network.forward
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.0, momentum=0.9)
        self.initial = {name: buffer.clone() for name, buffer in self.model.named_buffers()}
        # Without autocast a GPU still multiplies in TF32.
        self.rounding = torch.finfo(torch.bfloat16 if network.autocast else torch.float16).eps

    def step(self, x: Tensor) -> Tensor:
        network = self.network
        if network.loss is None:
            with torch.inference_mode():
                return self.forward(self.model, x)
        self.optimizer.zero_grad()
        with torch.autocast(self.device, torch.bfloat16, enabled=network.autocast and self.device == "cuda"):
            y = self.forward(self.model, x)
            loss = network.loss(y, x)
        loss.backward()
        self.optimizer.step()
        return y.detach()

    def tensors(self, x: Tensor) -> Tensors:
        """What one step from the initial state gives."""
        torch.manual_seed(1)
        buffers = dict(self.model.named_buffers())
        for name, buffer in buffers.items():
            buffer.copy_(self.initial[name])
        return {
            "output": {"output": self.step(x).clone()},
            "gradients": {
                name: p.grad.clone() for name, p in self.model.named_parameters() if p.grad is not None
            },
            "running_statistics": {name: b.clone() for name, b in buffers.items() if "running_" in name},
        }

    def nudged_tensors(self) -> Tensors:
        return self.tensors(self.x * (1 + self.rounding * torch.randn_like(self.x)))

    def milliseconds(self, steps: int) -> float:
        return common.milliseconds(lambda: self.step(self.x), self.device, steps)

    def profile(self) -> dict[str, Any]:
        return profiled(lambda: self.step(self.x), self.device)


@contextlib.contextmanager
def side(fields: Fields) -> Iterator[None]:
    """Afterwards no override is left to cost another side host time."""
    if fields is not None:
        faltung.enable(**fields)
    yield
    switch.remove_overrides()


def differences(
    ours: dict[str, Tensor], stock: dict[str, Tensor], nudged: dict[str, Tensor], rounding: float
) -> dict[str, Any]:
    """`nudged` is stock's again, from an input that was moved by about one rounding."""

    def lengths(tensors: dict[str, Tensor], origin: dict[str, Tensor] | None = None) -> Tensor:
        vectors = (tensors[name].double() - (origin[name] if origin else 0) for name in stock)
        return torch.stack([vector.norm() for vector in vectors]).cpu()

    size, distance, noise = lengths(stock), lengths(ours, stock), lengths(nudged, stock)
    is_close = distance <= NOISE_FACTOR * noise + rounding * size
    return {
        "tensors": len(stock),
        "difference": float(f"{distance.norm() / size.norm():.3g}"),
        "rounding_alone": float(f"{noise.norm() / size.norm():.3g}"),
        "mismatched": [name for name, matches in zip(stock, is_close.tolist(), strict=True) if not matches],
    }


def comparison(ours: Tensors, stock: Tensors, nudged: Tensors, rounding: float) -> dict[str, Any]:
    parts = {
        part: differences(ours[part], stock[part], nudged[part], rounding) for part in stock if stock[part]
    }
    return parts | {"matches": not any(part["mismatched"] for part in parts.values())}


def profiled(step: Callable[[], object], device: str) -> dict[str, Any]:
    """A step's device time, by kind of operator and for the costliest kernels."""
    with torch.profiler.profile(record_shapes=True, acc_events=True) as profile:
        time.sleep(0.2)  # CUPTI can drop the kernels that run just after it has started
        common.milliseconds(step, device, 1)
    events = [event for event in profile.events() if event.device_type == DeviceType.CPU]
    kernels = collections.Counter()
    for event in {event.id: event for event in reversed(events) if event.kernels}.values():
        for kernel in event.kernels:
            is_atens = "at::native" in kernel.name  # whose names are pages of templates
            kernels[event.name if is_atens else kernel.name[:48]] += kernel.duration / 1e3
    kinds = collections.Counter(profile_of(events, device == "cuda").kinds)
    tables = {"device_ms": kinds.most_common(), "kernels_ms": kernels.most_common(COSTLIEST_KERNELS)}
    return {name: {key: round(ms, 2) for key, ms in rows} for name, rows in tables.items()}


def row_of(records: dict[str, dict[str, Any]]) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for each, record in records.items():
        row[f"{each}_ms"] = statistics.median(record["rounds_ms"])
        if each != "stock":
            row[f"{each}_ratio"] = round(row["stock_ms"] / row[f"{each}_ms"], 3)
            row[f"{each}_matches"] = record.pop("matches")
    return row | records


def load(name: str, device: str) -> None:
    """All that can be done while another process is timed."""
    built(name)
    if device == "cuda":
        replayer.load(wait=True)
        x = torch.ones(1, 8, 3, 3, device=device)
        torch.nn.functional.conv2d(x, x).sum().item()


@functools.cache
def prepared(name: str, device: str, compiled: bool) -> Stepper:
    load(name, device)
    torch.backends.cudnn.benchmark = True
    stepper = Stepper(name, device)
    if compiled:
        stepper.forward = torch.compile(stepper.forward)
    return stepper


def fill_caches(name: str, device: str, sides: Sides) -> None:
    stepper = prepared(name, device, compiled=False)
    for fields in sides.values():
        with side(fields):
            stepper.milliseconds(1)
    compiler.wait_for_all()


def compile_side(name: str, device: str, fields: Fields) -> None:
    """No kernel that is chosen on a busy GPU may serve later."""
    stepper, cudnn = prepared(name, device, compiled=True), torch.backends.cudnn
    try:
        # PyTorch can't forget a choice of cuDNN's, but it files each under this flag.
        cudnn.deterministic, cudnn.benchmark = fields is None, fields is not None
        with side(fields):
            stepper.milliseconds(2)
    finally:
        cudnn.deterministic, cudnn.benchmark = False, True
        compiler.wait_for_all()
        clear_plans(faltung.Policy())
        selection.reset()
        torch.cuda.empty_cache()


def warmed_up(stepper: Stepper) -> dict[str, Any]:
    record = {"first_ms": stepper.milliseconds(1), "rounds_ms": []}
    if stepper.device == "cuda":
        stepper.milliseconds(WARM_STEPS - 1)
        torch.cuda.reset_peak_memory_stats()
        stepper.milliseconds(1)
        record["peak_bytes"] = torch.cuda.max_memory_allocated()
    return record


def has_enough_rounds(rounds_ms: list[float], is_gpu: bool) -> bool:
    """Steps that wait for the host scatter, and get more."""
    if len(rounds_ms) < (ROUNDS if is_gpu else 1):
        return False
    return len(rounds_ms) >= MOST_ROUNDS or max(rounds_ms) < STEADY * min(rounds_ms)


def measure(name: str, device: str, sides: Sides) -> dict[str, Any]:
    stepper, is_gpu = prepared(name, device, compiled=False), device == "cuda"
    records: dict[str, dict[str, Any]] = {}
    for each, fields in sides.items():
        with side(fields):
            records[each] = warmed_up(stepper)
    for each, record in records.items():
        with side(sides[each]):
            tensors = stepper.tensors(stepper.x)
        if each == "stock":
            stock, nudged = tensors, stepper.nudged_tensors()
        else:
            record |= comparison(tensors, stock, nudged, stepper.rounding)
    compiler.wait_for_all()
    while not has_enough_rounds(records["stock"]["rounds_ms"], is_gpu):
        for each, record in records.items():
            with side(sides[each]):
                record["rounds_ms"].append(stepper.milliseconds(STEPS if is_gpu else 1))
    # Profiling comes last, since launches may cost more after it.
    for each, record in records.items():
        with side(sides[each]):
            record |= stepper.profile()
    return row_of(records)


def measure_compiled_side(name: str, device: str, fields: Fields, stocks_file: Path) -> dict[str, Any]:
    stepper, is_gpu = prepared(name, device, compiled=True), device == "cuda"
    with side(fields):
        record = warmed_up(stepper)
        compiler.wait_for_all()
        for _ in range(ROUNDS if is_gpu else 1):
            record["rounds_ms"].append(stepper.milliseconds(STEPS if is_gpu else 1))
        tensors = stepper.tensors(stepper.x)
        if fields is None:
            torch.save((tensors, stepper.nudged_tensors()), stocks_file)
        else:
            record |= comparison(tensors, *torch.load(stocks_file), stepper.rounding)
        return record | stepper.profile()


def loading(names: list[str], device: str) -> dict[str, list[common.FreshProcess]]:
    processes = {name: [common.FreshProcess()] for name in names}
    for name, (process,) in processes.items():
        process.start(load, name, device)
    return processes


def compiling(
    names: list[str], device: str, sides: Sides, stores: str
) -> dict[str, list[common.FreshProcess]]:
    """Each side's process, once all have compiled. One that ran out of memory tries again in its turn."""
    shares = {"LOCAL_WORLD_SIZE": "4", "TORCHINDUCTOR_COMPILE_THREADS": "4"}
    processes = {
        name: [common.FreshProcess(FALTUNG_CACHE_DIR=f"{stores}/{name}-{each}", **shares) for each in sides]
        for name in names
    }
    with ThreadPoolExecutor(COMPILING_PROCESSES) as pool:
        for name in names:
            for process, fields in zip(processes[name], sides.values(), strict=True):
                process.start(load, name, device)
                pool.submit(process.call, compile_side, name, device, fields)
    return processes


def last_call(process: common.FreshProcess, function: Callable[..., Any], *arguments: Any) -> Any:
    with contextlib.closing(process):
        return process.call(function, *arguments)


def measure_compiled(
    processes: list[common.FreshProcess], name: str, device: str, sides: Sides
) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        records = {
            each: last_call(process, measure_compiled_side, name, device, fields, Path(folder, "stock.pt"))
            for process, (each, fields) in zip(processes, sides.items(), strict=True)
        }
    failures = [f"{each}: {record['failure']}" for each, record in records.items() if "failure" in record]
    return records | {"failure": failures[0]} if failures else row_of(records)


def warm(names: list[str], device: str, sides: Sides) -> None:
    """What the processes pick on a busy GPU ends with them, and with their store."""
    with tempfile.TemporaryDirectory() as store, ThreadPoolExecutor(WARMING_PROCESSES) as pool:
        for name in names:
            process = common.FreshProcess(FALTUNG_CACHE_DIR=store, LOCAL_WORLD_SIZE=str(WARMING_PROCESSES))
            pool.submit(last_call, process, fill_caches, name, device, sides)


def main() -> None:
    parser, stages = common.options(__doc__), ["warm", "measure"]
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--sides", nargs="+", choices=EXTRA_SIDES, default=[], help="beside the two")
    parser.add_argument("--stages", nargs="+", choices=stages, default=stages, help="in eager mode")
    parser.add_argument("--compiled", action="store_true", help="measure under torch.compile")
    parser.add_argument("--again", action="store_true", help="also measure networks that have a result")
    arguments = common.parse(parser)
    device, compiled = arguments.device, arguments.compiled
    sides: Sides = {"stock": None, "faltung": {}} | {each: EXTRA_SIDES[each] for each in arguments.sides}
    path = arguments.out / ("whole-networks-compiled.json" if compiled else "whole-networks.json")
    here, earlier = machine(device), common.load(path)
    rows = {row["network"]: row for row in earlier["networks"]} if earlier.get("machine") == here else {}

    def is_done(row: dict[str, Any]) -> bool:
        return all(f"{each}_ms" in row for each in sides)

    names = [name for name in arguments.networks if arguments.again or not is_done(rows.get(name, {}))]
    if "warm" in arguments.stages and device == "cuda" and not compiled:
        warm(names, device, sides)
    if "measure" not in arguments.stages:
        return
    stores = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    ahead = compiling(names, device, sides, stores.name) if compiled else loading(names, device)
    for name, processes in ahead.items():
        rows[name] = {"network": name} | (
            measure_compiled(processes, name, device, sides)
            if compiled
            else last_call(processes[0], measure, name, device, sides)
        )
        print(common.flat(rows[name]))
        done = list(filter(is_done, rows.values()))
        summary = {"networks": len(done)} | {
            each: round(statistics.geometric_mean(row[f"{each}_ratio"] for row in done), 3)
            for each in sides
            if done and each != "stock"
        }
        common.save(path, {"machine": here, "geometric_mean": summary, "networks": list(rows.values())})
    print(f"geometric mean: {common.load(path)['geometric_mean']}\nwrote {path}")


if __name__ == "__main__":
    main()
