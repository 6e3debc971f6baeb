import os
import subprocess
import sys

import pytest


@pytest.fixture
def python(tmp_path):
    """Runs a fresh Python in `tmp_path`, with `tmp_path / "site"` on its path. Keywords are variables."""
    (tmp_path / "site").mkdir()
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), *sys.path]),
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }

    def python(*arguments, **variables):
        done = subprocess.run(
            [sys.executable, *arguments],
            cwd=tmp_path,
            env=environment | variables,
            capture_output=True,
            text=True,
            timeout=400,
        )
        return done.returncode, done.stdout, done.stderr

    return python
