"""Do five real networks train to the same weights under `faltung.repeatable`, and what does a step cost?

bits       Each network trains for 20 steps in three fresh processes, eager and compiled. Each process has an
           empty store and an empty Inductor cache. They share Triton's binaries, and run --jobs at a time.
speed      Eager steps by the wall clock, one process at a time, in which the sides take turns.
operators  The same for the forward and backward pass of each operator that Faltung makes repeat.

The side `decomposed` is `repeatable` with the decompositions that PyTorch's switch picks for `F.interpolate`
and `F.pad`. What has a result from this device and these versions is skipped, so an interrupted run can go
on. The exit status is 1 unless every network repeats and is quick enough. The networks need
`pip install -e ".[networks]"`.
"""

import contextlib
import hashlib
import itertools
import math
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import common
import real_networks
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import faltung
from faltung.bench.contest import machine
from faltung.calls.replay import replayer
from faltung.hooks import decompositions, switch
from faltung.launch import compiler

PARTS, MODES = ("bits", "speed", "operators"), ("compiled", "eager")
SIDES = ("stock", "stock_deterministic", "ordinary", "repeatable", "decomposed")
RUNS, TRAINING_STEPS, LEARNING_RATE = 3, 20, 1e-4
WARM_STEPS, ROUNDS, STEPS = 3, 5, 3
MOST_RATIO = 1.15  # of a repeatable step to an ordinary one
Row = dict[str, Any]
_starting = threading.Lock()  # a process takes its variables from this one's, which are changed for it


class Task(NamedTuple):
    model: nn.Module
    input_shape: tuple[int, ...]
    tiny_shape: tuple[int, ...]
    loss: Callable[[Any, Tensor, Tensor], Tensor]  # of the model, the input and the target
    classes: int | None = None  # of a target map. Without them the target is like the input.
    autocast: bool = True


def segresnet() -> Task:
    from monai.losses import DiceCELoss

    network, criterion = real_networks.segresnet_train(), DiceCELoss(to_onehot_y=True, softmax=True)

    def loss(model: Any, x: Tensor, labels: Tensor) -> Tensor:
        return criterion(model(x), labels[:, None])

    return Task(network.model, network.input_shape, network.tiny_shape, loss, classes=3)


def dynunet() -> Task:
    network = real_networks.dynunet_train()

    def loss(model: Any, x: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(model(x), labels)

    return Task(network.model, network.input_shape, network.tiny_shape, loss, classes=4)


def deeplabv3() -> Task:
    from torchvision.models.segmentation import deeplabv3_resnet50

    def loss(model: Any, x: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(model(x)["out"], labels, ignore_index=21)

    model = deeplabv3_resnet50(weights_backbone=None, num_classes=21)
    return Task(model, (8, 3, 520, 520), (2, 3, 17, 17), loss, classes=22)


def voxelmorph() -> Task:
    """It integrates its field with seven `Warp`s, and moves the image with one more."""
    from monai.losses import DiffusionLoss
    from monai.networks.nets import VoxelMorph

    roughness = DiffusionLoss()

    def loss(model: Any, moving: Tensor, fixed: Tensor) -> Tensor:
        moved, field = model(moving, fixed)
        return F.mse_loss(moved, fixed) + roughness(field)

    # bfloat16 can't hold its coordinates.
    return Task(VoxelMorph(), (1, 1, 128, 128, 128), (1, 1, 16, 16, 16), loss, autocast=False)


def unet2d() -> Task:
    network = real_networks.ddpm_unet_train()

    def loss(model: Any, x: Tensor, noise: Tensor) -> Tensor:
        return F.mse_loss(network.forward(model, x + noise).float(), noise)

    return Task(network.model, network.input_shape, network.tiny_shape, loss)


NETWORKS = {build.__name__: build for build in (deeplabv3, unet2d, voxelmorph, segresnet, dynunet)}


class Trainer:
    def __init__(self, name: str, device: str, compiled: bool = False) -> None:
        self.task, self.device = NETWORKS[name](), device
        self.model = self.task.model.to(device).train()
        self.loss = torch.compile(self.task.loss) if compiled else self.task.loss
        self.optimizer = torch.optim.AdamW(self.model.parameters(), LEARNING_RATE, weight_decay=0)

    def batch(self) -> tuple[Tensor, Tensor]:
        task = self.task
        x = torch.randn(task.input_shape if self.device == "cuda" else task.tiny_shape, device=self.device)
        if task.classes is None:
            return x, torch.randn_like(x)
        return x, torch.randint(task.classes, (len(x), *x.shape[2:]), device=self.device)

    def step(self, x: Tensor, target: Tensor) -> Tensor:
        self.optimizer.zero_grad()
        with torch.autocast(self.device, torch.bfloat16, enabled=self.task.autocast and x.is_cuda):
            loss = self.loss(self.model, x, target)
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def weights(self) -> Tensor:
        return nn.utils.parameters_to_vector(self.model.parameters()).detach()


def train(name: str, device: str, mode: str) -> Row:
    start = time.perf_counter()
    faltung.repeatable(seed=0)
    trainer = Trainer(name, device, mode == "compiled")
    initial = trainer.weights()
    losses = [trainer.step(*trainer.batch()).item() for _ in range(TRAINING_STEPS if device == "cuda" else 2)]
    digest = hashlib.sha256()
    for tensor in trainer.model.state_dict().values():
        digest.update(tensor.cpu().contiguous().numpy().tobytes())
    return {
        "digest": digest.hexdigest()[:16],
        "moved": float(f"{(trainer.weights() - initial).norm() / initial.norm():.3g}"),
        "losses": [losses[0], losses[-1]],
        "seconds": round(time.perf_counter() - start),
    }


def in_fresh_process(function: Callable[..., Row], *arguments: Any) -> Row:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        with _starting:
            process = common.FreshProcess(
                FALTUNG_CACHE_DIR=f"{folder}/store", TORCHINDUCTOR_CACHE_DIR=f"{folder}/inductor"
            )
        with contextlib.closing(process):
            return process.call(function, *arguments)


def repeats(runs: list[Row]) -> bool:
    """Weights that never moved, or that are NaN, would agree for nothing."""
    trained = len(runs) >= RUNS and all(0 < run.get("moved", 0) < math.inf for run in runs)
    return trained and len({run["digest"] for run in runs}) == 1


@contextlib.contextmanager
def side(name: str) -> Iterator[None]:
    torch.backends.cudnn.benchmark = name in ("stock", "ordinary")
    torch.utils.deterministic.fill_uninitialized_memory = True
    torch.use_deterministic_algorithms(name == "stock_deterministic")
    if name == "ordinary":
        faltung.enable()
    elif name in ("repeatable", "decomposed"):
        faltung.repeatable()
    undiverted = mock.patch.object(decompositions, "_has_kernels", lambda x: False)
    try:
        with undiverted if name == "decomposed" else contextlib.nullcontext():
            yield
    finally:
        switch.remove_overrides()  # they would cost stock host time


def race(step: Callable[[], Any], device: str, steps: int) -> Row:
    is_gpu, row, rounds = device == "cuda", {}, {}
    if is_gpu:
        replayer.load(wait=True)
    for each in SIDES:
        try:
            with side(each):
                common.milliseconds(step, device, WARM_STEPS if is_gpu else 1)
            rounds[each] = []
        except RuntimeError as error:
            if each != "stock_deterministic" or "deterministic implementation" not in str(error):
                raise
            row["stock_refuses"] = str(error).split()[0]
    compiler.wait_for_all()
    for _, each in itertools.product(range(ROUNDS if is_gpu else 1), rounds):
        with side(each):
            if is_gpu:
                step()
            rounds[each].append(common.milliseconds(step, device, steps if is_gpu else 1))
    row |= {f"{each}_ms": statistics.median(times) for each, times in rounds.items()}
    return row | {"ratio": round(row["repeatable_ms"] / row["ordinary_ms"], 3), "rounds_ms": rounds}


def time_network(name: str, device: str) -> Row:
    torch.manual_seed(0)
    trainer = Trainer(name, device)
    return race(partial(trainer.step, *trainer.batch()), device, STEPS)


def operator_cases(device: str) -> Iterator[tuple[str, Callable[..., Tensor], list[Tensor]]]:
    length, draw = 128 if device == "cuda" else 8, partial(torch.randn, device=device)
    images, volumes = draw(8, 64, length, length), draw(1, 32, *[length // 2] * 3)
    for mode, x in (
        ("linear", images.flatten(2)),
        ("bilinear", images),
        ("trilinear", volumes),
        ("bicubic", images),
    ):
        yield f"{mode} x2", partial(F.interpolate, scale_factor=2, mode=mode), [x]
    yield (
        "antialiased /4",
        partial(F.interpolate, scale_factor=0.25, mode="bicubic", antialias=True),
        [images],
    )
    for rank, x in ((2, images), (3, volumes)):
        yield f"replicate {rank}d", partial(F.pad, pad=(1, 1) * rank, mode="replicate"), [x]
    sample = partial(F.grid_sample, align_corners=False)
    for rank, x in ((2, images), (3, draw(1, 3, *[length] * 3))):
        identity = torch.eye(rank, rank + 1, device=device).expand(len(x), -1, -1)
        grid = F.affine_grid(identity, list(x.shape), align_corners=False)
        yield f"grid_sample {rank}d", sample, [x, grid + draw(grid.shape) / (4 * length)]
    yield "grid_sample 3d, one pixel", sample, [x, torch.zeros_like(grid)]
    yield "cross_entropy", F.cross_entropy, [images, images.argmax(1)]
    if device == "cuda":  # on a CPU it stays with PyTorch, whose switch refuses it
        pooled = F.max_pool2d(images, 2, return_indices=True)
        yield "max_unpool", partial(F.max_unpool2d, kernel_size=2), list(pooled)


def both_passes(function: Callable[..., Tensor], tensors: list[Tensor]) -> Callable[[], Any]:
    dy = torch.randn_like(function(*tensors))
    tensors = [each.detach().requires_grad_(each.is_floating_point()) for each in tensors]
    inputs = [each for each in tensors if each.requires_grad]
    return lambda: torch.autograd.grad(function(*tensors), inputs, dy)


def time_operators(device: str) -> dict[str, Row]:
    torch.manual_seed(0)
    cases = [(name, both_passes(function, tensors)) for name, function, tensors in operator_cases(device)]
    return {name: race(step, device, 10) for name, step in cases}


def check_bits(arguments: Any, bits: dict[str, Row], save: Callable[[], None]) -> None:
    cases = {f"{name} {mode}": (name, mode) for mode in arguments.modes for name in arguments.networks}
    for label in cases:
        runs = [] if arguments.again else bits.get(label, {}).get("runs", [])
        runs = [run for run in runs if "failure" not in run]
        bits[label] = {"repeats": repeats(runs), "runs": runs}
    # Every case's first run goes first, so that the later ones find its binaries.
    missing = [label for run in range(RUNS) for label in cases if len(bits[label]["runs"]) <= run]
    with ThreadPoolExecutor(arguments.jobs) as pool:
        started = {
            pool.submit(in_fresh_process, train, cases[label][0], arguments.device, cases[label][1]): label
            for label in missing
        }
        for done in as_completed(started):
            row = bits[started[done]]
            row["runs"].append(done.result())
            row["repeats"] = repeats(row["runs"])
            print(started[done], done.result())
            save()


def main() -> None:
    parser = common.options(__doc__)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES, help="of the part `bits`")
    parser.add_argument("--jobs", type=int, default=1, help="training processes that share the device")
    parser.add_argument("--again", action="store_true", help="also measure what has a result")
    arguments = common.parse(parser)
    # Inductor would otherwise keep Triton's binaries in its own cache.
    os.environ.setdefault("TRITON_CACHE_DIR", str(Path.home() / ".triton" / "cache"))
    compilers = max(min(os.cpu_count() or 1, 16) // arguments.jobs, 2)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(compilers))
    path, here = arguments.out / "repeatable-runs.json", machine(arguments.device)
    earlier = common.load(path)
    results = earlier if earlier.get("machine") == here else {"machine": here} | {part: {} for part in PARTS}
    save, failed = partial(common.save, path, results), []

    if "bits" in arguments.parts:
        check_bits(arguments, results["bits"], save)
        labels = (f"{name} {mode}" for name in arguments.networks for mode in arguments.modes)
        failed += [f"{label} doesn't repeat" for label in labels if not results["bits"][label]["repeats"]]
    for name in arguments.networks if "speed" in arguments.parts else ():
        if arguments.again or "ratio" not in results["speed"].get(name, {}):
            results["speed"][name] = in_fresh_process(time_network, name, arguments.device)
            save()
        row = results["speed"][name]
        print(name, common.flat(row))
        if "failure" in row or (row["ratio"] > MOST_RATIO and not arguments.tiny):
            failed.append(f"{name} isn't within {MOST_RATIO} of its ordinary step")
    if "operators" in arguments.parts:
        if arguments.again or not results["operators"] or "failure" in results["operators"]:
            results["operators"] = in_fresh_process(time_operators, arguments.device)
            save()
        if "failure" in results["operators"]:
            failed.append("the operators failed")
        else:
            for name, row in results["operators"].items():
                print(name, common.flat(row))
    print(*failed, f"wrote {path}", sep="\n")
    raise SystemExit(bool(failed))


if __name__ == "__main__":
    main()
