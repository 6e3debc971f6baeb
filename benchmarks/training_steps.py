"""Whole training steps by the wall clock, stock and under `faltung.enable()`, with losses compared.

Each network has a process of its own. All of them compile side by side first; then each is timed alone, with
stock and Faltung taking turns. Last, a second process must time nothing.
"""

import contextlib
import copy
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import common
import torch
import torch.nn.functional as F
from networks import CLASSES_3D, NETWORKS

import faltung
from faltung import selection, workloads
from faltung.bench.contest import machine
from faltung.bench.layers import passes_of, problems_of
from faltung.calls.replay import replayer
from faltung.calls.state import resolve
from faltung.devices import describe
from faltung.hooks import switch
from faltung.launch import compiler
from faltung.policy import policy_from_environment

COMPARED_STEPS = 6
ROUNDS, STEPS = 9, 5
LOSS_TOLERANCE = 0.02


class Trainer:
    """SGD on one fixed batch: channels-last, and on a GPU under bf16 autocast."""

    def __init__(self, name: str, device: str) -> None:
        network, self.device = NETWORKS[name], device
        shape = network.input_shape if device == "cuda" else network.tiny_shape
        layout = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
        torch.manual_seed(0)
        build = network.build if device == "cuda" else network.build_tiny
        self.model = build().to(device, memory_format=layout)
        self.x = torch.randn(shape, device=device).to(memory_format=layout)
        self.target = torch.randint(CLASSES_3D, shape[:1] + shape[2:] * (len(shape) == 5), device=device)
        self.initial = copy.deepcopy(self.model.state_dict())
        self.forwards: dict[str, Callable[..., Any]] = {"eager": self.model}
        self.restart()

    def restart(self) -> None:
        torch.manual_seed(1)
        self.model.load_state_dict(self.initial)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-3, momentum=0.9)

    def step(self, mode: str = "eager") -> torch.Tensor:
        self.optimizer.zero_grad()
        with torch.autocast(self.device, torch.bfloat16, enabled=self.device == "cuda"):
            loss = F.cross_entropy(self.forwards[mode](self.x), self.target)
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def seconds(self, steps: int, mode: str = "eager") -> float:
        """A step's share of the wall time until the device is idle again."""
        synchronize = torch.get_device_module(self.device).synchronize
        synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            self.step(mode)
        synchronize()
        return (time.perf_counter() - start) / steps

    def start(self, mode: str) -> dict[str, Any]:
        first = self.seconds(1, mode)
        self.restart()
        losses = [round(float(self.step(mode)), 5) for _ in range(COMPARED_STEPS)]
        return {"first_s": round(first, 2), "losses": losses, "rounds_ms": []}


@contextlib.contextmanager
def overridden() -> Iterator[None]:
    """Afterwards the dispatcher's overrides go too, since they would cost stock host time."""
    faltung.enable()
    yield
    switch.remove_overrides()


_trainers: dict[str, Trainer] = {}


def _prefetch(name: str, compiled: bool) -> None:
    policy, layers = resolve(policy_from_environment()), workloads.load(NETWORKS[name].workload)
    if compiled:  # Inductor splits the bias off
        layers += [replace(layer, bias=False) for layer in layers if layer.bias]
    for layer in layers:
        problems = problems_of(layer, torch.bfloat16, "channels-last", describe("cuda"), policy)
        for layer_pass in passes_of(layer):
            selection.prefetch(problems[layer_pass], policy)


def prepare(name: str, device: str, compiled: bool) -> None:
    """Everything that may run beside other processes. It leaves no compiler busy, which would slow stock."""
    trainer = _trainers[name] = Trainer(name, device)
    if device == "cuda":
        _prefetch(name, compiled)
        replayer.load(wait=True)
    if compiled:
        trainer.forwards["compiled"] = torch.compile(trainer.model, dynamic=False)
        # PyTorch keeps its cuDNN plans by this flag, so what it picks now, on a busy GPU, is not used later.
        torch.backends.cudnn.deterministic = True
        try:
            trainer.seconds(1, "compiled")
        except Exception as error:
            print(f"{name} does not compile: {error!r}")
            del trainer.forwards["compiled"]
        torch.backends.cudnn.deterministic = False
    compiler.wait_for_all()
    torch.cuda.empty_cache()


def compare(name: str) -> list[dict[str, Any]]:
    """The same compiled code serves both sides: it calls the operators that `enable` overrides."""
    trainer = _trainers.pop(name)
    torch.backends.cudnn.benchmark = True
    sides = {"stock": contextlib.nullcontext, "faltung": overridden}
    rounds, steps = (ROUNDS, STEPS) if trainer.device == "cuda" else (1, 1)
    rows = []
    for mode in trainer.forwards:
        calls, records = faltung.stats().calls, {}
        for side, context in sides.items():
            with context():
                records[side] = trainer.start(mode)
        for _, (side, context) in itertools.product(range(rounds), sides.items()):
            with context():
                records[side]["rounds_ms"].append(round(1e3 * trainer.seconds(steps, mode), 3))
        for record in records.values():
            record["ms"] = statistics.median(record["rounds_ms"])
        ours, theirs = records["faltung"], records["stock"]
        pairs = zip(ours["losses"], theirs["losses"], strict=True)
        differences = [abs(mine - other) / abs(other) for mine, other in pairs]
        rows.append(
            {
                "network": name,
                "mode": mode,
                "stock_ms": theirs["ms"],
                "faltung_ms": ours["ms"],
                "ratio": round(theirs["ms"] / ours["ms"], 3),
                "loss_difference": round(max(differences), 5),
                "losses_match": all(difference <= LOSS_TOLERANCE for difference in differences),
                "faltung_calls": faltung.stats().calls - calls,
                "stock": theirs,
                "faltung": ours,
            }
        )
    return rows


def first_step(name: str, device: str, enable: bool) -> dict[str, Any]:
    """For a fresh process: its first step, without `cudnn.benchmark`."""
    trainer = Trainer(name, device)
    if enable:
        faltung.enable()
    record = {"network": name, "seconds": round(trainer.seconds(1), 2)}
    if enable:
        record |= {"faltung_calls": faltung.stats().calls, "candidates_timed": faltung.stats().timed}
    return record


def main() -> None:
    parser = common.options(__doc__)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--compiled", action="store_true", help="also under torch.compile")
    arguments = common.parse(parser)
    device, path, start = arguments.device, arguments.out / "training-steps.json", time.perf_counter()
    size = str(len(arguments.networks))
    processes = {name: common.FreshProcess(LOCAL_WORLD_SIZE=size) for name in arguments.networks}
    second = common.FreshProcess()
    for future in [each.start(prepare, name, device, arguments.compiled) for name, each in processes.items()]:
        if error := future.exception():
            print(f"preparation failed: {error!r}")
    print(f"{time.perf_counter() - start:4.0f} s: prepared")

    steps = {(row["network"], row["mode"]): row for row in common.load(path).get("steps", [])}
    for name, process in processes.items():
        rows = process.call(compare, name)
        process.close()
        for row in rows if isinstance(rows, list) else [{"network": name, "mode": "eager", **rows}]:
            steps[name, row["mode"]] = row
            print(f"{time.perf_counter() - start:4.0f} s:", common.flat(row))
        common.update(path, machine=machine(device), steps=list(steps.values()))
    record = second.call(first_step, arguments.networks[0], device, True)
    common.update(path, second_process=[record])
    print(f"{time.perf_counter() - start:4.0f} s: a second process: {record}\nwrote {path}")


if __name__ == "__main__":
    main()
