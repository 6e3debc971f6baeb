"""Read a kernel's registers, spills and instructions without a GPU: `print(summary(launch))`."""

import collections
import re
import subprocess
import tempfile

import triton

from faltung.launch.kernel import Launch


def _dump(launch: Launch, flag: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(launch.binary().cubin)
        file.flush()
        tools = triton.knobs.nvidia
        command = [tools.nvdisasm.path, "-c"] if flag == "sass" else [tools.cuobjdump.path, flag]
        return subprocess.run([*command, file.name], capture_output=True, text=True, check=True).stdout


def sass(launch: Launch) -> str:
    return _dump(launch, "sass")


def summary(launch: Launch) -> str:
    usage = " ".join(re.findall(r"(?:REG|STACK):\d+", _dump(launch, "-res-usage")))
    counts = collections.Counter(re.findall(r"\*/\s+(?:@!?U?P\d\s+)?([A-Z][\w.]+)", sass(launch)))
    memory = {
        name: n for name, n in counts.items() if re.match(r"LD[GSL]|ST[GSL]|.G?MMA|BAR|SHFL|FFMA|HFMA2", name)
    }
    binary = launch.binary()
    return f"{binary.name} {usage} SHARED:{binary.shared_memory} instructions:{counts.total()} {memory}"
