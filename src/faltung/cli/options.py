"""Options that commands share. A parameter annotated with a group stands for all of the group's options:

def tune(workloads: Workloads, setup: Setup, flags: PolicyFlags, as_json: Json = False) -> None: ...

app.command()(with_options(tune))
"""

import functools
import inspect
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_type_hints

from typer import Argument, Option

from faltung.cli.output import fail, note
from faltung.errors import FaltungError, PlanFileError
from faltung.policy import SEARCH_MODES, Policy, policy_from_environment, variable_of
from faltung.workloads import Layer, WorkloadError, load
from faltung.workloads.recorded_layer import DTYPE_NAMES, RecordedLayer
from faltung.workloads.table import parse_sizes

if TYPE_CHECKING:
    import torch

    from faltung.bench.layers import Layout
    from faltung.problem import Pass
    from faltung.workloads.placed import Placement

Json = Annotated[bool, Option("--json", help="Print the results as JSON.")]


class OptionGroup:
    """A dataclass whose fields are Typer's options."""


def _option(panel: str, text: str, metavar: str | None = None, *names: str, **more: Any) -> Any:
    # Some Typer releases rename an option after a metavar that spells its name, so none does.
    return Option(*names, help=text, metavar=metavar, rich_help_panel=panel, show_default=False, **more)


_workload = functools.partial(_option, "Workloads")
_setup = functools.partial(_option, "Tensors and device")
_policy = functools.partial(_option, "Policy (also FALTUNG_* variables)")

_WORKLOAD_HELP = (
    "A built-in model such as resnet50, or 'models' or 'hard'; a CSV, benchdnn, oneDNN log, MIOpen or ONNX"
    " file, or - for standard input; a benchdnn descriptor; torchvision:NAME, timm:NAME or"
    " package.module:factory."
)


@dataclass(frozen=True)
class Workloads(OptionGroup):
    workloads: Annotated[list[str], Argument(metavar="WORKLOAD", help=_WORKLOAD_HELP, show_default=False)]
    batch: Annotated[int | None, _workload("Give every layer this batch size.", "N", min=1)] = None
    input_shape: Annotated[
        str | None, _workload("The shape of a model's input, such as 8x3x224x224.", "SHAPE", "--input")
    ] = None
    deconv: Annotated[
        bool, _workload("Read benchdnn descriptors as transposed layers.", None, "--deconv")
    ] = False

    def layers(self, placement: "Placement | None" = None) -> list[Layer]:
        try:
            shape = None if self.input_shape is None else parse_sizes(self.input_shape, "--input")
        except ValueError as error:
            fail(error)
        if shape and min(shape) < 1:
            fail(f"every size in --input must be at least 1, not {self.input_shape}")
        layers = [
            layer
            for name in self.workloads
            for layer in load(name, deconv=self.deconv, input_shape=shape, placement=placement)
        ]
        return [layer.resized(self.batch, layer.size) for layer in layers] if self.batch else layers


_PASSES: "tuple[Pass, ...]" = ("forward", "dgrad", "wgrad")
_LAYOUTS: "dict[str, Layout]" = {
    "channels-first": "channels-first",
    "channels-last": "channels-last",
    "nchw": "channels-first",
    "nhwc": "channels-last",
}


@dataclass(frozen=True)
class Target:
    """What `Setup` comes to on this machine."""

    device: "torch.device"
    dtype: "torch.dtype"
    layout: "Layout"
    passes: "tuple[Pass, ...]"
    converts_models: bool = True  # or leaves a PyTorch model in the layout that it was built in

    def placement(self, *, forward_only: bool = False, either_input: bool = False) -> "Placement":
        from faltung.workloads.placed import Placement

        channels_last = self.layout == "channels-last" if self.converts_models else None
        backward = self.passes != ("forward",) and not forward_only
        return Placement(self.device, self.dtype, channels_last, backward, either_input)


def _find_device(name: str | None) -> "torch.device":
    import torch

    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        fail(f"--device must be cpu, cuda or cuda:N, not {name!r}")
    if device.type == "cpu":
        return torch.device("cpu")
    if (device.index or 0) >= torch.cuda.device_count():
        fail(f"--device is {name}, but PyTorch sees {torch.cuda.device_count()} GPUs")
    if device.index is not None:
        torch.cuda.set_device(device)
    return torch.device("cuda", torch.cuda.current_device())


@dataclass(frozen=True)
class Setup(OptionGroup):
    dtype: Annotated[
        str | None,
        _setup(
            "float32, float16, bfloat16, float64 or int8. Default: bfloat16 on a GPU, else float32.", "TYPE"
        ),
    ] = None
    layout: Annotated[
        str | None,
        _setup(
            "channels-first or channels-last. Default: channels-last on a GPU, else channels-first.", "ORDER"
        ),
    ] = None
    passes: Annotated[
        str | None, _setup("Some of forward,dgrad,wgrad. Default: all; forward for int8.", "LIST")
    ] = None
    device: Annotated[
        str | None, _setup("cpu, cuda or cuda:N. Default: the GPU if there is one.", "NAME")
    ] = None

    def target(self) -> Target:
        """Check the options, import torch, and make the device current."""
        dtype = self.dtype and DTYPE_NAMES.get(self.dtype.lower(), self.dtype.lower())
        if dtype not in (None, "int8", *DTYPE_NAMES.values()):
            fail(f"--dtype must be {', '.join(DTYPE_NAMES.values())} or int8, not {self.dtype!r}")
        layout = _LAYOUTS.get((self.layout or "").lower().replace("_", "-"))
        if self.layout is not None and layout is None:
            fail(f"--layout must be channels-first or channels-last, not {self.layout!r}")
        passes = self._passes(_PASSES[:1] if dtype == "int8" else _PASSES)

        import torch

        device = _find_device(self.device)
        on_gpu = device.type == "cuda"
        return Target(
            device,
            getattr(torch, dtype or ("bfloat16" if on_gpu else "float32")),
            layout or ("channels-last" if on_gpu else "channels-first"),
            passes,
            converts_models=on_gpu or layout is not None,
        )

    def over_records(self, layers: Sequence[Layer], policy: Policy) -> list[Layer]:
        """An option that was given wins over what a record says."""

        def overruled(layer: Layer) -> Layer:
            if not isinstance(layer, RecordedLayer):
                return layer
            layer = layer.without_layouts() if self.layout else layer
            layer = replace(layer, dtype=None) if self.dtype else layer
            return layer if policy.tf32 is None else replace(layer, tf32=None)

        made = list(map(overruled, layers))
        if made != list(layers) and (self.dtype or self.layout):
            given = " and ".join(["--dtype"] * bool(self.dtype) + ["--layout"] * bool(self.layout))
            note(f"Using {given} in place of what the job recorded, so its own layers may differ.", "yellow")
        return made

    def _passes(self, possible: "tuple[Pass, ...]") -> "tuple[Pass, ...]":
        if self.passes is None:
            return possible
        wanted = set(self.passes.lower().replace(",", " ").split())
        if not wanted or not wanted.issubset(possible):
            fail(f"--passes may list {', '.join(possible)} for this dtype, not {self.passes!r}")
        return tuple(name for name in possible if name in wanted)


CacheDir = Annotated[str | None, _policy("Where measurements are stored.", "FOLDER")]
_ENTRIES = "algorithms, candidate ids or attributes"


@dataclass(frozen=True)
class PolicyFlags(OptionGroup):
    workspace_limit: Annotated[
        str | None, _policy("The most scratch memory a call may take: 64MiB.", "BYTES")
    ] = None
    deterministic: Annotated[bool | None, _policy("Give the same bits on every run.")] = None
    batch_invariant: Annotated[bool | None, _policy("Make a sample's bits independent of its batch.")] = None
    search: Annotated[str | None, _policy(f"How to choose: {', '.join(SEARCH_MODES)}.", "MODE")] = None
    tune_budget: Annotated[str | None, _policy("How long to time in all; then rules decide.", "SECONDS")] = (
        None
    )
    allow: Annotated[list[str] | None, _policy(f"Use only these {_ENTRIES}.", "A,B")] = None
    deny: Annotated[list[str] | None, _policy(f"Never use these {_ENTRIES}.", "A,B")] = None
    require: Annotated[list[str] | None, _policy("Attributes that a candidate must have.", "A,B")] = None
    force: Annotated[
        list[str] | None, _policy("An algorithm or candidate id; for one pass, wgrad=gemm.", "NAME")
    ] = None
    tf32: Annotated[bool | None, _policy("Let a GPU multiply float32 as TF32.")] = None
    plans: Annotated[str | None, _policy("An exported file whose choices win.", "FILE")] = None
    cache_dir: CacheDir = None
    norms: Annotated[bool | None, _policy("Also serve group, instance and batch norm on a GPU.")] = None
    fuse: Annotated[bool | None, _policy("Rewrite torch.compile's graphs round the convolutions.")] = None
    channels_last: Annotated[bool | None, _policy("Give channels-last results in eager mode.")] = None

    def _given(self) -> dict[str, Any]:
        return {
            name: ",".join(value) if isinstance(value, list) else value
            for name, value in vars(self).items()
            if value is not None
        }

    def policy(self, **defaults: Any) -> Policy:
        """The flags, over the FALTUNG_* variables, over the command's own defaults."""
        unset = {name: value for name, value in defaults.items() if not os.environ.get(variable_of(name))}
        try:
            return policy_from_environment(**(unset | self._given()))
        except (TypeError, ValueError) as error:
            fail(error)

    def tuning_policy(self) -> Policy:
        """For a command whose job is to tune: it has no budget, and waits for the compiler."""
        policy = self.policy(tune_budget=None)
        return replace(policy, search="measure") if policy.search == "background" else policy

    def variables(self) -> dict[str, str]:
        """The flags as FALTUNG_* variables. Paths are absolute, as a script may change its folder."""
        policy = self.policy()
        paths = {name: path for name in ("plans", "cache_dir") if (path := getattr(policy, name))}
        return {variable_of(name): str(value) for name, value in (self._given() | paths).items()}


def check_writable(path: Path, what: str) -> None:
    """Fail now rather than after a long run, and leave what is there alone."""
    if os.path.isdir(path):
        fail(f"{what} must be a file, but {path} is a folder")
    if not os.path.isdir(path.parent):
        fail(f"{what} can't be written: there is no folder {path.parent}")
    if not os.access(path if os.path.exists(path) else path.parent, os.W_OK):
        fail(f"{what} can't be written: no permission for {path}")


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    hints = get_type_hints(function, include_extras=True)
    return [
        each.replace(kind=each.KEYWORD_ONLY, annotation=hints[name])
        for name, each in inspect.signature(function).parameters.items()
    ]


def with_options(command: Callable[..., None]) -> Callable[..., None]:
    """Spell out a command's option groups for Typer, and turn bad input into a message and exit code 2."""
    groups: dict[str, type] = {}
    flat = []
    for each in _parameters(command):
        if each.annotation in OptionGroup.__subclasses__():
            groups[each.name] = each.annotation
            flat += _parameters(each.annotation)
        else:
            flat.append(each)

    @functools.wraps(command)
    def wrapper(**values: Any) -> None:
        built = {
            name: group(**{field.name: values.pop(field.name) for field in fields(group)})
            for name, group in groups.items()
        }
        try:
            command(**values, **built)
        except (WorkloadError, PlanFileError) as error:
            fail(error)
        except FaltungError as error:
            fail(error, code=1)

    wrapper.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {each.name: each.annotation for each in flat}
    return wrapper
