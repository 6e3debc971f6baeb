"""`faltung doctor`."""

import os
import platform
from importlib import metadata
from typing import TYPE_CHECKING, Any

from faltung import __version__
from faltung.cli.options import Json, PolicyFlags
from faltung.cli.output import console, print_json, say, table
from faltung.policy import Policy
from faltung.workloads import Layer

if TYPE_CHECKING:
    from faltung.problem import Device

# Nothing uses the cuDNN front end, but its version is a released field of the JSON.
_PACKAGES = ("triton", "nvidia-cudnn-frontend", "onnx", "timm", "torchvision")
# Dense, grouped and depthwise: every algorithm takes one. The last one's refusal is the most telling.
_PROBES = [
    Layer(
        "", "", 1, 2, 16, 16, (8, 8), (3, 3), (1, 1), ((1, 1), (1, 1)), (1, 1), groups, False, (0, 0), False
    )
    for groups in (1, 2, 16)
]


def _installed(package: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=package)), None)


def _versions() -> dict[str, str | None]:
    import torch

    from faltung.devices import cudnn_version

    cudnn = cudnn_version() if torch.cuda.is_available() else None
    return {
        "faltung": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "cudnn": str(cudnn) if cudnn else None,
    } | {package: _installed(package) for package in _PACKAGES}


def _why_unavailable(name: str, device: "Device") -> str | None:
    """Runs a small layer and checks it, since a missing compiler or library shows only then."""
    import torch

    from faltung import algorithms
    from faltung.algorithms.base import Unsupported
    from faltung.bench.layers import problems_of
    from faltung.selection.measure.trial import Trial, running_on

    dtype, reasons = torch.float16 if device.is_gpu else torch.float32, []
    for layer in _PROBES:
        problem = problems_of(layer, dtype, "channels-last", device, Policy())["forward"]
        try:
            with running_on(device):
                candidate = next(iter(algorithms.get(name).candidates(problem, None)), None)
                if candidate is None:
                    raise Unsupported("it has no candidate for a small layer")
                trial = Trial(problem)
                if not trial.make_operands():
                    return "the device has no free memory"
                verdict = trial.check(candidate)
            return None if verdict.right else f"{candidate.id} gave a wrong result: {verdict.detail}"
        except Unsupported as reason:
            reasons.append(str(reason))
        except Exception as error:
            return f"{type(error).__name__}: {error}"
    return reasons[-1]


def _devices() -> list[dict[str, Any]]:
    import torch

    from faltung.algorithms import NAMES
    from faltung.devices import describe

    by_model: dict[str, list[Device]] = {}
    for name in (*(f"cuda:{index}" for index in range(torch.cuda.device_count())), "cpu"):
        device = describe(name)
        by_model.setdefault(device.name, []).append(device)
    found = []
    for model, devices in by_model.items():
        reasons = {name: _why_unavailable(name, devices[0]) for name in NAMES}
        found.append(
            {
                "name": model,
                "devices": [str(device.to_torch()) for device in devices],
                "capability": "{}.{}".format(*devices[0].capability) if devices[0].is_gpu else None,
                "algorithms": {name: {"available": not why, "reason": why} for name, why in reasons.items()},
            }
        )
    return found


def _replay_status(has_gpu: bool) -> dict[str, Any]:
    from faltung.calls.replay import replayer

    if has_gpu:
        replayer.load(wait=True)
    reason = replayer.why_unavailable if has_gpu else "needs a GPU"
    return {"available": not reason, "reason": reason}


def doctor(as_json: Json = False) -> None:
    """Show versions and devices, and try each algorithm."""
    policy = PolicyFlags().policy()

    from faltung.selection.store.folder import cache_folder

    variables = {name: value for name, value in sorted(os.environ.items()) if name.startswith("FALTUNG_")}
    versions, devices, folder = _versions(), _devices(), str(cache_folder(policy))
    replay = _replay_status(any(device["capability"] for device in devices))
    if as_json:
        found = {"versions": versions, "devices": devices, "replay": replay}
        print_json(found | {"cache_dir": folder, "variables": variables})
        return
    console().print(
        table(("package", "version"), [(name, each or "none") for name, each in versions.items()])
    )
    for device in devices:
        capability = f", compute capability {device['capability']}" if device["capability"] else ""
        say(f"\n{', '.join(device['devices'])}: {device['name']}{capability}", "bold")
        cells = [(name, each["reason"] or "works") for name, each in device["algorithms"].items()]
        console().print(table(("algorithm", "status"), cells))
    if not any(device["capability"] for device in devices):
        say(f"\nPyTorch sees no GPU{'' if versions['cuda'] else ': this build of it has no CUDA'}.")
    say(f"\nNative replay of repeated calls: {replay['reason'] or 'works'}")
    say(f"\nMeasurements are stored in {folder}")
    for name, value in variables.items():
        say(f"{name}={value}")
