import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def train(store):
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "FALTUNG_CACHE_DIR": str(store),
        "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    }
    script = Path(__file__).with_name("train_unet.py")
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_a_unet_trains_bit_for_bit_in_fresh_processes(device, tmp_path):
    with ThreadPoolExecutor() as threads:
        first, second = threads.map(train, (tmp_path / "first", tmp_path / "second"))
    assert first == second
    assert first["losses"][-1] < first["losses"][0]
    assert first["pooling_kernels"] == (2 if device == "cuda" else 0)
