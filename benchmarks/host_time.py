"""Host time: of a repeated call, of a model that is called from a new thread each time, and of a new size.

The layers are so small that the GPU keeps up, so the wall clock measures the host. The sides take turns, and
for stock's the overrides are removed. The cost of a new size is measured on the CPU.
"""

import itertools
import statistics
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import common
import torch
import torch.nn.functional as F
import torchvision

import faltung
from faltung import selection
from faltung.bench.contest import machine
from faltung.calls.replay import replayer
from faltung.hooks.switch import remove_overrides

CHANNELS = 64
CHAIN = 50  # operators in a compiled graph, which share the graph's own host time
Function = Callable[[], object]
Row = dict[str, Any]


def operands(groups: int, device: str) -> list[torch.Tensor]:
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    x, w = (
        torch.randn(shape, device=device, dtype=dtype).to(memory_format=torch.channels_last) / 24
        for shape in ((1, CHANNELS, 8, 8), (CHANNELS, CHANNELS // groups, 3, 3))
    )
    return [x, w, torch.randn(CHANNELS, device=device, dtype=dtype)]


def layer_call(groups: int, device: str) -> Function:
    x, w, _ = operands(groups, device)
    inputs = itertools.cycle([x, x.clone()])  # in a model, equal layers share a plan but not an address
    return lambda: F.conv2d(next(inputs), w, None, 1, 1, 1, groups)


def fused(x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return faltung.conv(x, w, bias, padding=1, post_ops=[faltung.Sum(x), faltung.Activation("relu")])


def chain(x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    for _ in range(CHAIN):
        x = fused(x, w, bias)
    return x


def seconds(call: Function, count: int, device: str) -> float:
    """A round is too short to fill the launch queue."""
    call()
    torch.get_device_module(device).synchronize()
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) / count


def in_turns(stock: Callable[[], float], ours: Callable[[], float], policy: Row, rounds: int) -> Row:
    """Both give seconds."""
    times: tuple[list[float], list[float]] = [], []
    for _ in range(rounds):
        times[0].append(stock())
        faltung.enable(**policy)
        times[1].append(ours())
        remove_overrides()
    stock_us, us = (round(1e6 * statistics.median(each), 2) for each in times)
    return {"stock_us": stock_us, "us": us, "ratio": round(us / stock_us, 3)}


def repeated_calls(device: str) -> Iterator[Row]:
    """Stock's side is always `F.conv2d` alone, without a bias."""
    rounds, count = (31, 200) if device == "cuda" else (2, CHAIN)
    dense, tensors, compiled = (
        layer_call(1, device),
        operands(1, device),
        torch.compile(chain, fullgraph=True),
    )
    depthwise = layer_call(CHANNELS, device)
    winners = ["implicit_gemm", "sliding", "cudnn", "torch"] if device == "cuda" else ["torch"]
    cases = [("F.conv2d", "depthwise", depthwise, depthwise, 1)] * (device == "cuda")
    cases += [("F.conv2d", winner, dense, dense, 1) for winner in winners]
    for winner in [None, *winners[:-1]]:
        cases.append(("faltung.conv", winner, dense, lambda: fused(*tensors), 1))
        cases.append(("faltung.conv, compiled", winner, dense, lambda: compiled(*tensors), CHAIN))
    for name, winner, stock, ours, calls in cases:
        selection.reset()
        row = in_turns(
            lambda stock=stock: seconds(stock, count, device),
            lambda ours=ours, calls=calls: seconds(ours, count // calls, device) / calls,
            {"force": winner, "search": "heuristic" if winner else "measure"},
            rounds,
        )
        yield {"call": name, "forced": winner, "winner": faltung.stats().rows[-1].candidate} | row


def new_threads(device: str) -> Row:
    dtype, size = (torch.bfloat16, 224) if device == "cuda" else (torch.float32, 32)
    model = torchvision.models.vgg16().to(device, dtype, memory_format=torch.channels_last).eval()
    x = torch.randn(1, 3, size, size, device=device, dtype=dtype).to(memory_format=torch.channels_last)

    def on_a_new_thread() -> None:
        thread = threading.Thread(target=torch.no_grad()(model), args=[x])
        thread.start()
        thread.join()
        torch.get_device_module(device).synchronize()

    def timed() -> float:
        return seconds(on_a_new_thread, 3, device)

    torch.backends.cudnn.benchmark = False  # or stock would search again in each thread
    return {"call": "VGG-16 from a new thread"} | in_turns(timed, timed, {}, 9 if device == "cuda" else 1)


def new_sizes(batch: int) -> Row:
    """A pass at a length that is new to the process. From batch 2 on, oneDNN generates code for it."""
    w, lengths = torch.randn(32, 32, 3, requires_grad=True), itertools.count(200)
    repeats: dict[bool, list[float]] = {False: [], True: []}

    def a_pass(x: torch.Tensor, dy: torch.Tensor) -> float:
        start = time.thread_time()
        torch.autograd.grad(F.conv1d(x, w, padding=1), (x, w), dy)
        return (time.thread_time() - start) / 3

    def at_new_lengths() -> float:
        tensors = [
            (torch.randn(batch, 32, length, requires_grad=True), torch.randn(batch, 32, length))
            for length in itertools.islice(lengths, 5)
        ]
        new, seen = (statistics.median(a_pass(*each) for each in tensors) for _ in range(2))
        repeats[faltung.enabled_policy() is not None].append(seen)
        return new

    torch.set_num_threads(1)
    selection.reset()
    row = in_turns(at_new_lengths, at_new_lengths, {}, 39)
    stock_us, us = (round(1e6 * statistics.median(each), 1) for each in repeats.values())
    winners = " ".join(sorted({each.algorithm for each in faltung.stats()}))
    call = f"a new size on the CPU, batch {batch}"
    return {"call": call, "winner": winners} | row | {"repeat_stock_us": stock_us, "repeat_us": us}


def main() -> None:
    parts: dict[str, Callable[[str], Iterable[Row]]] = {
        "repeats": repeated_calls,
        "threads": lambda device: [new_threads(device)],
        "new-sizes": lambda _: map(new_sizes, (1, 2)),
    }
    parser = common.options(__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    arguments = common.parse(parser)
    device, rows = arguments.device, []
    path = arguments.out / ("host-time.json" if device == "cuda" else "host-time-cpu.json")
    torch.backends.cudnn.benchmark = True
    if device == "cuda":
        replayer.load(wait=True)
    for name in arguments.parts:
        for row in parts[name](device):
            rows.append(row)
            print(row)
            common.save(path, {"machine": machine(device), "rows": rows})
    print(f"wrote {path}")


if __name__ == "__main__":
    main()
