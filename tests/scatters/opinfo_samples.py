"""Save PyTorch's own samples to a file, by the name of their function and its variant.

It is a process of its own, because importing them freezes `torch.backends`' flags and reseeds the generators.
"""

import sys

import torch
from torch.testing._internal.common_methods_invocations import op_db

samples = {}
for info in op_db:
    name = ":".join(filter(None, (info.name.removeprefix("nn.functional."), info.variant_test_name)))
    if name in sys.argv[2:]:
        torch.manual_seed(0)
        inputs = info.sample_inputs("cpu", torch.float32, requires_grad=True)
        samples[name] = [((sample.input, *sample.args), sample.kwargs) for sample in inputs]
torch.save(samples, sys.argv[1])
