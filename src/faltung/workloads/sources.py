"""From a workload's name to the reader for it."""

import difflib
import functools
import io
import os
import re
import sys
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING

from faltung.workloads import benchdnn, miopen, onednn, table
from faltung.workloads.layer import Ints, Layer
from faltung.workloads.onnx_model import read_onnx
from faltung.workloads.text import WorkloadError, located, read_text

if TYPE_CHECKING:
    from faltung.workloads.placed import Placement

_ONNX_START = b"\x08"  # the tag of a model's first field, ir_version
_KINDS = "a CSV table, benchdnn descriptors, a oneDNN log, MIOpenDriver commands or an ONNX model"


@functools.cache
def _bundled() -> dict[str, list[Layer]]:
    workloads = {}
    for name in ("models", "hard"):
        text = (resources.files("faltung.workloads") / "data" / f"{name}.csv").read_text("utf-8")
        workloads[name] = table.read_csv(text, name, name)
    for layer in workloads["models"]:
        workloads.setdefault(layer.model, []).append(layer)
    return workloads


def _read(
    stream: io.BufferedReader, source: str, path: Path | None, deconv: bool, input_shape: Ints | None
) -> list[Layer]:
    model, suffix = (path.stem, path.suffix.lower()) if path else ("stdin", "")
    if suffix == ".onnx" or stream.peek(1).startswith(_ONNX_START):
        return read_onnx(stream, model, input_shape, source)
    text = read_text(stream, source)
    if not text.strip():
        raise ValueError("it is empty")
    if onednn.is_log(text):
        return onednn.read_log(text, source, model)
    if miopen.has_commands(text):
        return miopen.read_commands(text, source, model)
    if table.find_header(text):
        return table.read_csv(text, source, model)
    if benchdnn.is_batch_file(text):
        return benchdnn.read_batch_file(text, source, model, path, deconv)
    cause = f"expected {_KINDS}; a table needs a header with {', '.join(table.REQUIRED)}"
    raise WorkloadError(source, cause, 1)


def _layers(
    workload: str, source: str, deconv: bool, input_shape: Ints | None, placement: "Placement | None"
) -> list[Layer]:
    if workload == "-":
        return _read(io.BufferedReader(sys.stdin.buffer), source, None, deconv, input_shape)  # type: ignore[arg-type]
    if workload in _bundled():
        return list(_bundled()[workload])
    if os.path.exists(workload):
        with open(workload, "rb") as stream:
            return _read(stream, source, Path(workload), deconv, input_shape)
    if workload in ("models.csv", "hard.csv"):
        return list(_bundled()[workload.removesuffix(".csv")])
    if benchdnn.is_descriptor(workload):
        return [benchdnn.parse_descriptor(workload, "benchdnn", workload, deconv=deconv)]
    if miopen.has_commands(workload):
        return miopen.read_commands(workload, "argument", "miopen")
    if factory := re.fullmatch(r"([\w.]+):([\w.-]+)", workload):
        from faltung.workloads.traced import trace_model

        return trace_model(factory[1], factory[2], input_shape, placement)
    close = difflib.get_close_matches(workload, _bundled(), 1, 0.8)
    hint = f"did you mean {close[0]}?" if close else f"the built-in ones are {', '.join(_bundled())}"
    raise ValueError(f"no such file or workload; {hint}")


def load(
    workload: str,
    *,
    deconv: bool = False,
    input_shape: Ints | None = None,
    placement: "Placement | None" = None,
) -> list[Layer]:
    """The layers of a built-in workload, a file, `-`, a descriptor or a model. Raises WorkloadError.

    `deconv` makes benchdnn descriptors transposed. `input_shape` is for ONNX and PyTorch models.
    With `placement`, a PyTorch model also runs on a device, and its layers keep the strides found there.
    """
    source = "<stdin>" if workload == "-" else workload
    with located(source):
        layers = _layers(workload, source, deconv, input_shape, placement)
    if not layers:
        raise WorkloadError(source, "it has no convolutions")
    return layers
