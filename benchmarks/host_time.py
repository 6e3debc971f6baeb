"""Host time for a repeated `F.conv2d`: stock, and under `faltung.enable` with each kind of winner.

The layers are so small that the GPU keeps up, so the wall clock measures the host. Stock is measured first,
while this process has never enabled Faltung: `disable` leaves the dispatcher's override in place.
"""

import itertools
import time
from collections.abc import Callable

import common
import torch
import torch.nn.functional as F

import faltung
from faltung.bench.contest import machine
from faltung.calls.replay import replayer

CHANNELS = 64
# Groups, and the algorithms to force. Each is set beside stock on the same layer.
GPU_LAYERS = {
    "depthwise": (CHANNELS, ["depthwise"]),
    "dense": (1, ["implicit_gemm", "sliding", "cudnn", "torch"]),
}
CPU_LAYERS = {"dense": (1, ["torch"])}


def layer_call(groups: int, device: str) -> Callable[[], torch.Tensor]:
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    x, w = (
        torch.randn(shape, device=device, dtype=dtype).to(memory_format=torch.channels_last)
        for shape in ((1, CHANNELS, 8, 8), (CHANNELS, CHANNELS // groups, 3, 3))
    )
    inputs = itertools.cycle([x, x.clone()])  # in a model, equal layers share a plan but not an address
    return lambda: F.conv2d(next(inputs), w, None, 1, 1, 1, groups)


def host_us(call: Callable[[], object], device: str) -> float:
    """The median of rounds that are too short to fill the launch queue."""
    rounds, calls = (41, 200) if device == "cuda" else (3, 5)
    call()
    times = []
    for _ in range(rounds):
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        times.append((time.perf_counter() - start) / calls * 1e6)
    return round(sorted(times)[rounds // 2], 2)


def main() -> None:
    arguments = common.parse(common.options(__doc__))
    device, path = arguments.device, arguments.out / "host-time.json"
    layers = CPU_LAYERS if arguments.tiny else GPU_LAYERS
    torch.backends.cudnn.benchmark = True
    calls = {name: layer_call(groups, device) for name, (groups, _) in layers.items()}
    stock = {name: host_us(call, device) for name, call in calls.items()}
    rows = []
    for name, (_, algorithms) in layers.items():
        for algorithm in algorithms:
            try:
                with faltung.enabled(force=algorithm, search="heuristic"):
                    if device == "cuda":
                        replayer.attach(wait=True)
                    us = host_us(calls[name], device)
            except faltung.FaltungError as error:
                print(f"{name} by {algorithm} failed: {error}")
                continue
            ratio = round(us / stock[name], 3)
            rows.append(
                {"layer": name, "winner": algorithm, "stock_us": stock[name], "us": us, "ratio": ratio}
            )
            print(rows[-1])
            common.save(path, {"machine": machine(device), "rows": rows})
    print(f"wrote {path}")


if __name__ == "__main__":
    main()
