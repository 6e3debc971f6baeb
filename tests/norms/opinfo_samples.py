"""Save PyTorch's own samples and error cases for the norms to a file.

It is a process of its own, because importing them freezes `torch.backends`' flags and reseeds the generators.
"""

import sys

import torch
from torch.testing._internal.common_methods_invocations import op_db

NAMES = ("group_norm", "instance_norm", "batch_norm")


def plain(sample):
    return (sample.input, *sample.args), sample.kwargs


cases = {name: {"samples": [], "errors": []} for name in NAMES}
for info in op_db:
    name = info.name.removeprefix("nn.functional.")
    if name in NAMES and not info.variant_test_name:
        torch.manual_seed(0)
        cases[name]["samples"] += map(plain, info.sample_inputs("cpu", torch.float32, requires_grad=True))
        if info.error_inputs_func:
            cases[name]["errors"] += [plain(error.sample_input) for error in info.error_inputs("cpu")]
torch.save(cases, sys.argv[1])
