"""A compiled int8 ResNet-50 beside the same network in bfloat16, both under `enable()`.

It is quantised by the manual's recipe, which needs `torchao`. Each quantised tensor is also compared with the
one that the quantised graph gives in float32, from the same quantised tensors before it.
"""

import copy
import statistics
from dataclasses import replace
from typing import Any

import common
import torch
import torchvision
from torch import Tensor, fx, nn
from whole_networks import profiled

import faltung
from faltung.bench.contest import machine
from faltung.calls.replay import replayer
from faltung.launch import compiler

ROUNDS, STEPS = 5, 10


def quantized(model: nn.Module, images: Tensor) -> fx.GraphModule:
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    default = x86.get_default_x86_inductor_quantization_config()
    signed = replace(
        default.input_activation,
        dtype=torch.int8,
        quant_min=-128,
        quant_max=127,
        qscheme=torch.per_tensor_symmetric,
    )
    config = replace(default, input_activation=signed, output_activation=signed)
    quantizer = x86.X86InductorQuantizer().set_global(config)
    program = torch.export.export(model, (images,), strict=True)
    observed = prepare_pt2e(program.module(), quantizer)
    observed(images)
    return convert_pt2e(observed)


def _quantizers(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if ".quantize_per_tensor." in str(node.target)]


class _Reference(fx.Interpreter):
    """It goes on from the given value of each quantised tensor, so that no difference reaches the next."""

    def __init__(self, module: fx.GraphModule, given: list[Tensor]) -> None:
        super().__init__(module)
        self._given = dict(zip(_quantizers(module.graph), given, strict=True))
        self.steps_apart: list[int] = []

    def run_node(self, node: fx.Node) -> Any:
        value = super().run_node(node)
        if node in self._given:
            self.steps_apart.append(int((value.int() - self._given[node].int()).abs().max()))
        return self._given.get(node, value)


def steps_apart(module: fx.GraphModule, images: Tensor) -> list[int]:
    """For each quantised tensor, the most by which the fused graph's differs from the reference's."""
    graph, copies = fx.Graph(), {}
    graph.graph_copy(module.graph, copies)
    graph.output([copies[node] for node in _quantizers(module.graph)])
    with faltung.enabled():
        reference = _Reference(module, torch.compile(fx.GraphModule(module, graph))(images))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        reference.run(images)
    return reference.steps_apart


@torch.no_grad()
def main() -> None:
    arguments = common.parse(common.options(__doc__))
    device, is_gpu = arguments.device, arguments.device == "cuda"
    torch.manual_seed(0)
    model = torchvision.models.resnet50().to(device, memory_format=torch.channels_last)
    images = torch.randn((128, 3, 224, 224) if is_gpu else (2, 3, 32, 32), device=device)
    images = images.contiguous(memory_format=torch.channels_last)
    torch.optim.swa_utils.update_bn([images], model)  # or random weights make the activations grow and grow
    int8 = quantized(copy.deepcopy(model).eval(), images)
    if is_gpu:
        replayer.load(wait=True)
    apart = steps_apart(int8, images)
    halves, compiled = images.bfloat16(), [torch.compile(each) for each in (model.bfloat16().eval(), int8)]
    steps = {"bf16": lambda: compiled[0](halves), "int8": lambda: compiled[1](images)}
    with faltung.enabled():
        for step in steps.values():
            common.milliseconds(step, device, 2)
        compiler.wait_for_all()
        rounds = [
            [common.milliseconds(step, device, STEPS if is_gpu else 1) for step in steps.values()]
            for _ in range(ROUNDS if is_gpu else 1)
        ]
        profiles = {name: profiled(step, device) for name, step in steps.items()}
    bf16_ms, int8_ms = (round(statistics.median(each), 3) for each in zip(*rounds, strict=True))
    row = {
        "bf16_ms": bf16_ms,
        "int8_ms": int8_ms,
        "ratio": round(bf16_ms / int8_ms, 3),
        "int8_passes": sum(each.problem.is_integer for each in faltung.stats()),
        "quantised_tensors": len(apart),
        "most_steps_apart": max(apart),
    }
    common.save(
        path := arguments.out / "int8-network.json", {"machine": machine(device), "rows": [row | profiles]}
    )
    print(f"{row}\nwrote {path}")
    raise SystemExit(max(apart) > 1 or (is_gpu and not row["int8_passes"]))


if __name__ == "__main__":
    main()
