"""The norms' distance from float64, stock's and Faltung's, on the inputs that trained networks give them.

Trained networks have outliers that random ones lack. The first run downloads two of them, shows them a
photograph, and saves some norms' operands in CAPTURE. Later runs need only that file.
With --tiny only the script is tried: on a CPU both sides are PyTorch's kernels.
"""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import common
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import faltung
from faltung.bench.contest import machine
from faltung.calls import table
from faltung.norms import planning, verification

NORMS_A_NETWORK = 3
Operands = dict[str, Any]


def photograph(size: int) -> Tensor:
    """With values from -1 to 1. It comes with Matplotlib."""
    from matplotlib import cbook, image

    pixels = torch.tensor(image.imread(cbook.get_sample_data("grace_hopper.jpg")))
    return F.interpolate(pixels.movedim(-1, 0)[None] / 127.5 - 1, (size, size), mode="area")


def trained_networks() -> Iterator[tuple[str, nn.Module, Tensor]]:
    import timm
    from diffusers import AutoencoderKL

    photo = photograph(128)
    name = "timm/resnet50.a1_in1k"
    yield name, timm.create_model(f"hf_hub:{name}", pretrained=True), 2 * torch.cat([photo, photo.flip(-1)])
    name = "stabilityai/sd-vae-ft-mse"
    yield name, AutoencoderKL.from_pretrained(name), photograph(64)


def outlying(operands: Operands) -> float:
    x = operands["x"]
    return float((x - x.mean()).abs().max() / x.std())


@torch.no_grad()
def capture() -> dict[str, Operands]:
    """Of each network, the norms whose inputs have the furthest outliers."""
    chosen: dict[str, Operands] = {}
    for network, model, images in trained_networks():
        seen: dict[str, Operands] = {}

        def keep(into: dict[str, Operands], name: str, norm: nn.Module, inputs: tuple[Tensor]) -> None:
            vectors = {"weight": norm.weight.data, "bias": norm.bias.data}
            into[name] = {
                "x": inputs[0].clone(),
                "groups": getattr(norm, "num_groups", 0),
                "eps": norm.eps,
                **vectors,
            }

        for name, module in model.named_modules():
            if isinstance(module, nn.GroupNorm | nn.BatchNorm2d):
                module.register_forward_pre_hook(functools.partial(keep, seen, f"{network} {name}"))
        model.eval()(images)
        chosen |= sorted(seen.items(), key=lambda item: -outlying(item[1]))[:NORMS_A_NETWORK]
    return chosen


def results(operands: Operands, device: str, rounded_to: torch.dtype, dtype: torch.dtype) -> list[Tensor]:
    """The output and the three gradients, in training."""
    dy = torch.randn(operands["x"].shape, generator=torch.Generator().manual_seed(0))
    x, weight, bias, dy = (
        each.to(rounded_to).to(device, dtype, copy=True).requires_grad_()
        for each in (operands["x"], operands["weight"], operands["bias"], dy)
    )
    if operands["groups"]:
        y = F.group_norm(x, operands["groups"], weight, bias, operands["eps"])
    else:
        y = F.batch_norm(x, None, None, weight, bias, training=True, eps=operands["eps"])
    return [each.detach().cpu().double() for each in (y, *torch.autograd.grad(y, (x, weight, bias), dy))]


def errors(actual: list[Tensor], exact: list[Tensor]) -> dict[str, float]:
    distances = ((ours - true).norm() / true.norm() for ours, true in zip(actual, exact, strict=True))
    return {
        name: float(f"{each:.3g}")
        for name, each in zip(("y", "dx", "dweight", "dbias"), distances, strict=True)
    }


def main() -> None:
    parser = common.options(__doc__)
    parser.add_argument("capture", type=Path, help="a file, which is written if it isn't there")
    arguments = common.parse(parser)
    if not arguments.capture.exists():
        torch.save(capture(), arguments.capture)
    device, path, rows = arguments.device, arguments.out / "norm-accuracy.json", []
    planning.FEWEST_ELEMENTS = 0
    for name, operands in torch.load(arguments.capture).items():
        for dtype in (torch.float32, torch.bfloat16):
            exact = results(operands, "cpu", dtype, torch.float64)
            row = {"norm": name, "dtype": str(dtype), "furthest_in_deviations": round(outlying(operands), 1)}
            row["stock"] = errors(results(operands, device, dtype, dtype), exact)
            verification.verdicts.clear()
            table.clear()
            with faltung.enabled():
                row["faltung"] = errors(results(operands, device, dtype, dtype), exact)
            faults = [verdict.fault for verdict in verification.verdicts.values()]
            if device == "cuda" and faults != [None, None]:
                raise SystemExit(f"Faltung's kernels didn't serve both passes of {name}")
            rows.append(row)
            print(row)
            common.save(path, {"machine": machine(device), "rows": rows})
    print(f"wrote {path}")


if __name__ == "__main__":
    main()
