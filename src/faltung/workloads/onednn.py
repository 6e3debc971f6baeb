"""oneDNN's verbose log, among any other lines."""

import logging
import re
from collections import Counter, defaultdict
from dataclasses import replace

from faltung.workloads.benchdnn import parse_descriptor
from faltung.workloads.layer import Layer, plainest_padding
from faltung.workloads.text import WorkloadError, lines_of, located, printable, quoted

# The library has had three names. Releases add fields, so a field is known by its content, not its place.
_MARK = re.compile(r"(?:onednn|dnnl|mkldnn)_verbose,")
_CALL = re.compile(r"(?:[\w.]*,){0,3}exec(?::\w+)?,(?:[cg]pu[:\d]*,)?(de)?convolution,")
_PASS = re.compile(r",(forward|backward_data|backward_weights)\w*,")
_BIAS = re.compile(r"\b(?:diff_)?f?bia[:_](?!undef)")
_D, _H, _W = ("_" + "".join(rf"{key}{axis}\d+" for key in "ioksdp") for axis in "dhw")
_SHAPE = re.compile(rf",((?:g\d+)?mb\d+_(?:g\d+)?ic\d+oc\d+(?:{_D})?(?:{_H})?{_W})(?=,|\s*$)")


def is_log(text: str) -> bool:
    """A batch file may quote a line of a log in a comment."""
    marked = filter(_MARK.search, lines_of(text))
    return any(_MARK.search(re.split(r"(?<!\S)#", line)[0]) for line in marked)


def _as_in_pytorch(layer: Layer) -> Layer:
    """PyTorch pads both sides alike, and hands oneDNN a 1D layer as 2D with a height of 1."""
    if not layer.transposed:
        sides = zip(layer.padding, layer.stride, layer.dilation, strict=True)
        layer = replace(layer, padding=tuple(plainest_padding(*pair, s, d, False)[0] for pair, s, d in sides))
    if layer.rank == 2 and layer.size[0] == layer.kernel[0] == layer.output_size[0] == 1 < layer.size[1]:
        axes = ("size", "kernel", "stride", "padding", "dilation", "output_padding")
        layer = replace(layer, **{name: getattr(layer, name)[1:] for name in axes})
    return layer


def _call(line: str, model: str, transposed: bool) -> tuple[Layer, str]:
    shape, layer_pass = _SHAPE.search(line), _PASS.search(line)
    if not (shape and layer_pass):
        lacking = (
            "pass, such as forward_training"
            if shape
            else "whole shape, such as mb2_ic8oc8_iw9ow7kw3sw1dw0pw0"
        )
        raise ValueError(f"this convolution has no {lacking}; the line ends {quoted(line[-60:])}")
    layer = parse_descriptor(shape[1], model, "", deconv=transposed, bias=bool(_BIAS.search(line)))
    return _as_in_pytorch(layer), layer_pass[1]


def read_log(text: str, source: str, model: str) -> list[Layer]:
    """A layer's count is that of its most frequent pass."""
    calls: defaultdict[Layer, Counter[str]] = defaultdict(Counter)
    lines = lines_of(text)
    for number, whole_line in enumerate(lines, 1):
        for line in _MARK.split(whole_line)[1:]:  # a progress bar or another thread may share the line
            if not (found := _CALL.match(line)):
                continue
            if number == len(lines) and calls and not _SHAPE.search(line):  # the job was killed
                message = "%s:%d: leaving out the last line, which is cut short"
                logging.getLogger("faltung").warning(message, printable(source), number)
                continue
            with located(source, number):
                layer, layer_pass = _call(line, model, transposed=bool(found[1]))
            calls[layer][layer_pass] += 1
    if not calls:
        raise WorkloadError(
            source, "this oneDNN log has no convolution that ran; make it with ONEDNN_VERBOSE=1"
        )
    for layer, passes in list(calls.items()):
        # The input's gradient is logged without its layer's bias.
        if not layer.bias and set(passes) == {"backward_data"} and replace(layer, bias=True) in calls:
            calls[replace(layer, bias=True)] += calls.pop(layer)
        elif not layer.bias and replace(layer, bias=True) in calls:
            del passes["backward_data"]
    return [
        replace(layer, name=f"layer{number}", count=max(passes.values()))
        for number, (layer, passes) in enumerate(calls.items(), 1)
    ]
