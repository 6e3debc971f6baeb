"""Writes a release's files. Run it from the root of that release's checkout: `write.py FOLDER`.

They stand for what users have, so they are never written again or edited.
"""

import json
import os
import pickle
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import faltung
from faltung.cli import main

folder = Path(sys.argv[1])
os.environ["FALTUNG_CACHE_DIR"] = tempfile.mkdtemp()
policy = faltung.Policy(workspace_limit="8MiB", deterministic=True, deny=["fft"], force={"forward": "gemm"})


class Block(torch.nn.Module):
    def forward(self, x, w, bias):
        post_ops = [faltung.Sum(x, 0.5), faltung.Activation("leaky_relu", 0.25)]
        y = faltung.conv(x, w, bias, padding=1, scale=2.0, post_ops=post_ops, policy=policy)
        return faltung.max_pool(y, 2), faltung.conv_weight_grad(y, x, w.shape, padding=1)


pages = [Path("README.md"), *sorted(Path("docs").glob("*.md"))]
pattern = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
examples = {page.name: pattern.findall(page.read_text(encoding="utf-8")) for page in pages}
(folder / "examples.json").write_text(
    json.dumps({name: code for name, code in examples.items() if code}, indent=1)
)

modules = sorted(".".join(path.with_suffix("").parts[1:]) for path in Path("src").rglob("*.py"))
(folder / "modules.txt").write_text("".join(f"{name.removesuffix('.__init__')}\n" for name in modules))

objects = [policy, faltung.Sum(torch.arange(3.0), 0.5), faltung.Activation("elu", 0.25)]
(folder / "objects.pickle").write_bytes(pickle.dumps(objects))

program = torch.export.export(Block(), (torch.ones(1, 2, 4, 4), torch.ones(2, 2, 3, 3), torch.ones(2)))
for node in program.graph.nodes:
    node.meta.pop("stack_trace", None)
torch.export.save(program, folder / "block.pt2")

JOB = """
import torch
from torch import nn

model = nn.Sequential(
    nn.Conv2d(3, 8, 3, 2, 1),
    nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=4, bias=False),
    nn.ConvTranspose2d(8, 4, 3, 2, 1, 1),
)
for _ in range(2):
    y = model(torch.ones(2, 3, 12, 12))
    for _ in range(3):
        torch.conv1d(y.flatten(2), torch.ones(2, 4, 5))
    y.square().sum().backward()
"""
job = Path(tempfile.mkdtemp(), "job.py")
job.write_text(JOB)
subprocess.run([sys.executable, "-m", "faltung", "run", "--record", folder / "layers.csv", job], check=True)

sys.argv[1:] = ["tune", "mb2ic4oc4ih8kh3ph1", "--allow", "gemm", "--export", str(folder / "plans.json")]
main()
