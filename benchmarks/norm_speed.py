"""Each norm's device time, stock and Faltung's, against the time of copying the bytes that it must move.

Forward reads x twice, or once in evaluation, and writes y. Backward reads x and dy twice and writes dx.
With --tiny only the script is tried: on a CPU both sides are PyTorch's kernels.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import common
import torch
from torch import Tensor, nn

import faltung
from faltung.bench.contest import machine
from faltung.calls.replay import replayer
from faltung.hooks import switch
from faltung.selection.measure.timing import time_interleaved

F32, BF16 = torch.float32, torch.bfloat16


class Case(NamedTuple):
    norm: str
    shape: tuple[int, ...]
    dtype: torch.dtype = BF16
    channels_last: bool = False
    autocast: bool = False  # with float32 parameters
    training: bool = True

    @property
    def name(self) -> str:
        flags = [name for name in ("channels_last", "autocast") if getattr(self, name)]
        words = [self.norm, "x".join(map(str, self.shape)), str(self.dtype).removeprefix("torch."), *flags]
        return " ".join(words + ["evaluation"] * (not self.training))


CASES = [
    Case("group", (1, 128, 1024, 1024)),
    Case("group", (1, 512, 256, 256)),
    Case("group", (1, 512, 256, 256), channels_last=True),
    Case("group", (16, 128, 128, 128), autocast=True),
    Case("group", (1, 32, 128, 128, 128), autocast=True),
    Case("group", (4, 64, 97, 97, 17), F32),
    Case("group", (4, 64, 97, 97, 17)),
    Case("group", (16, 512, 8, 8), autocast=True),
    Case("instance", (2, 32, 128, 128, 128), autocast=True),
    Case("instance", (2, 64, 64, 64, 64), channels_last=True, autocast=True),
    Case("instance", (2, 64, 64, 64, 64), channels_last=True),
    Case("instance", (8, 64, 256, 256), F32),
    Case("batch", (128, 256, 56, 56), F32),
    Case("batch", (128, 1024, 14, 14), F32),
    Case("batch", (256, 2048, 7, 7), F32),
    Case("batch", (512, 2048, 7, 7), autocast=True),
    Case("batch", (256, 1024, 14, 14), autocast=True),
    Case("batch", (256, 96, 112, 112), channels_last=True, autocast=True),
    Case("batch", (256, 672, 14, 14), channels_last=True, autocast=True),
    Case("batch", (128, 256, 56, 56), channels_last=True, training=False),
    Case("batch", (8, 64, 28, 28), F32),
    Case("batch", (32, 64, 28, 28), F32),
    Case("batch", (8, 64, 28, 28), autocast=True),
]


def _module(case: Case) -> nn.Module:
    channels, rank = case.shape[1], len(case.shape) - 2
    if case.norm == "group":
        return nn.GroupNorm(min(32, channels // 4), channels)
    module = getattr(nn, f"{case.norm.title()}Norm{rank}d")(channels, affine=True)
    module.num_batches_tracked = None  # counting is a launch of the module's, and no part of the operator
    return module


def _passes(case: Case, module: nn.Module, x: Tensor) -> dict[str, tuple[Callable[[], Any], int]]:
    """Each with the bytes that it must move."""

    def forward() -> Tensor:
        with torch.autocast(x.device.type, BF16, enabled=case.autocast and x.is_cuda):
            return module(x)

    y = forward()
    if not case.training:
        return {"forward": (forward, x.nbytes + y.nbytes)}
    dy, inputs = torch.randn_like(y), [x, *module.parameters()]
    return {
        "forward": (forward, 2 * x.nbytes + y.nbytes),
        "backward": (
            lambda: torch.autograd.grad(y, inputs, dy, retain_graph=True),
            3 * x.nbytes + 2 * y.nbytes,
        ),
    }


def _copy_us_a_byte(device: str) -> float:
    """Of a copy too large for any cache."""
    source, target = torch.rand(2, 2**27 if device == "cuda" else 2**16, device=device)
    return time_interleaved([lambda: target.copy_(source)], device)[0] / (2 * source.nbytes)


def measure(case: Case, device: str, copy_us_a_byte: float) -> list[dict[str, Any]]:
    shape = case.shape if device == "cuda" else (2, 8, *[4] * (len(case.shape) - 2))
    module = _module(case._replace(shape=shape)).to(device, F32 if case.autocast else case.dtype)
    x = torch.randn(shape, device=device, dtype=case.dtype)
    x = (x.movedim(1, -1).contiguous().movedim(-1, 1) if case.channels_last else x).requires_grad_()
    rows: dict[str, dict[str, Any]] = {}
    for side in ("stock", "faltung"):
        if side == "faltung":
            faltung.enable()
        for name, (function, moved) in _passes(case, module.train(case.training), x).items():
            row = rows.setdefault(name, {"case": case.name, "pass": name, "MB": round(x.nbytes / 1e6, 1)})
            row["copy_us"] = float(f"{moved * copy_us_a_byte:.4g}")
            row[f"{side}_us"] = round(time_interleaved([function], device)[0], 1)
    switch.remove_overrides()
    for row in rows.values():
        row["over_copy"] = round(row["faltung_us"] / row["copy_us"], 2)
        row["ratio"] = round(row["stock_us"] / row["faltung_us"], 2)
    return list(rows.values())


def main() -> None:
    parser = common.options(__doc__)
    parser.add_argument("--only", default="", help="the cases whose names hold this text")
    arguments = common.parse(parser)
    device, path = arguments.device, arguments.out / "norms.json"
    if device == "cuda":
        replayer.load(wait=True)
    earlier, here, copy_us_a_byte = common.load(path), machine(device), _copy_us_a_byte(device)
    kept = earlier["passes"] if earlier.get("machine") == here else []
    rows = {(row["case"], row["pass"]): row for row in kept}
    for case in CASES:
        if arguments.only in case.name:
            for row in measure(case, device, copy_us_a_byte):
                rows[row["case"], row["pass"]] = row
                print(row)
            common.save(path, {"machine": here, "passes": list(rows.values())})
    print(f"wrote {path}")


if __name__ == "__main__":
    main()
