"""Print the hashes of some layers' results and gradients, with a clock that runs at random.

The arguments are the device and a seed, which sets the clock, the order of the layers and their alignment.
"""

import hashlib
import json
import random
import sys
import time

import torch

import faltung

LAYERS = {
    "dense": ((3, 16, 9, 9), (16, 16, 3, 3), 1, torch.float32),
    "depthwise": ((3, 16, 70), (16, 1, 7), 16, torch.bfloat16),
}


def hashes_of(device, seed):
    hashes, offset = {}, seed % 2
    for name in sorted(LAYERS, reverse=seed > 0):
        *shapes, groups, dtype = LAYERS[name]
        generator, tensors = torch.Generator().manual_seed(0), []
        for shape in (*shapes, shapes[1][:1]):
            values = torch.randn(shape, generator=generator)
            memory = torch.empty(values.numel() + offset, dtype=dtype, device=device)
            tensors.append(memory[offset:].view(shape).copy_(values).requires_grad_())
        y = faltung.conv(*tensors, padding="same", groups=groups, policy=faltung.Policy(deterministic=True))
        results = (y, *torch.autograd.grad(y, tensors, y.detach().flip(0)))
        hashes[name] = [
            hashlib.sha256(t.detach().float().cpu().numpy().tobytes()).hexdigest() for t in results
        ]
    return hashes


if __name__ == "__main__":
    # PyTorch aborts if one of its autograd threads is still dropping tensors when the process ends.
    torch.autograd.set_multithreading_enabled(False)
    time.perf_counter = random.Random(sys.argv[2]).random
    print(json.dumps({"hashes": hashes_of(sys.argv[1], int(sys.argv[2])), "timed": faltung.stats().timed}))
