"""One of two gloo ranks that train a model together. The arguments are the rank and a rendezvous file."""

import copy
import json
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn

import faltung

rank = int(sys.argv[1])
store = dist.FileStore(sys.argv[2], 2)
dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=120))
torch.manual_seed(0)
model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3, groups=8))
stock, shared = copy.deepcopy(model), nn.parallel.DistributedDataParallel(model)
# The ranks meet different problems, so a collective in tuning would hang.
batches = [torch.randn(2, 3, size, size) for size in (8, 20)]
for batch in batches:
    (stock(batch).square().mean() / 2).backward()
faltung.enable()
shared(batches[rank]).square().mean().backward()
for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
    torch.testing.assert_close(ours.grad, theirs.grad)
print(json.dumps({"passes": sorted({row.layer_pass for row in faltung.stats()})}))
dist.barrier()
dist.destroy_process_group()
