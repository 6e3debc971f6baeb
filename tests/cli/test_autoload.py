"""FALTUNG_ENABLE, and the children of `faltung run`."""

import os
import re
import tomllib
from pathlib import Path

import pytest
import torch

import faltung
from faltung.autoload import variables_for_children
from faltung.cli.session import Session
from faltung.workloads import load

pytestmark = pytest.mark.host

CONVOLVE = """
import torch
torch.conv1d(torch.ones(1, 1, 5), torch.ones(1, 1, 2))
import faltung
print(faltung.stats().calls, faltung.enabled_policy().limit)
"""

# As Lightning does it: the script starts itself again for rank 1, and tells it only its LOCAL_RANK.
LAUNCHING = """
import os, subprocess, sys, torch
torch.conv1d(torch.ones(1, 1, 5), torch.ones(1, 1, 2))

import faltung
faltung.enable(search="heuristic")
if "LOCAL_RANK" not in os.environ:
    os.environ["LOCAL_RANK"] = "0"
    os.chdir("/")
    subprocess.run([sys.executable, __file__], env=os.environ | {"LOCAL_RANK": "1"}, check=True)
    # Like Inductor's workers: it imports torch and is none of the user's.
    subprocess.run([sys.executable, "-c", "import torch"], check=True)
"""


@pytest.fixture
def installed(python, tmp_path):
    """The entry points of pyproject.toml, as an installer would write them."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    lines = [f"{name} = {value}" for name, value in project["entry-points"]["torch.backends"].items()]
    folder = tmp_path / "site" / "faltung-0.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text("Metadata-Version: 2.1\nName: faltung\nVersion: 0\n")
    (folder / "entry_points.txt").write_text("\n".join(["[torch.backends]", *lines]))


@pytest.fixture
def quick_torch(installed, tmp_path):
    """A stand-in that only calls the entry points, as the real one takes seconds to import."""
    (tmp_path / "torch.py").write_text(
        "from importlib.metadata import entry_points\n"
        "for each in entry_points(group='torch.backends'): each.load()()"
    )


@pytest.mark.parametrize(
    "start",
    [
        "import torch",
        "import faltung; faltung.enable()",
        "from faltung import conv",
        "import faltung.problem",
    ],
)
def test_the_variable_enables_whatever_is_imported_first(python, installed, start):
    result = python("-c", start + CONVOLVE, FALTUNG_ENABLE="1", FALTUNG_WORKSPACE_LIMIT="1MiB")
    assert result == (0, "1 1048576\n", "")


def test_importing_faltung_does_what_a_skipped_entry_point_would_and_leaves_cuda_alone(python):
    script = """
import torch
torch.cuda.init = torch.cuda._lazy_init = torch.cuda.is_available = None  # device_count asks NVML instead
import faltung
print(faltung.enabled_policy().search)
"""
    result = python("-c", script, FALTUNG_ENABLE="yes", TORCH_DEVICE_BACKEND_AUTOLOAD="0")
    assert result == (0, "measure\n", "")


def test_without_the_variable_torch_imports_nothing_of_the_package(python, quick_torch, tmp_path):
    (tmp_path / "faltung.py").write_text("raise SystemExit('a script of the same name')")
    script = "import sys, torch; print([name for name in sys.modules if 'faltung' in name])"
    assert python("-c", script) == (0, "['_faltung_autoload']\n", "")


def test_a_bad_variable_stops_the_import_with_one_line(python, installed):
    code, _, errors = python("-c", "import torch", FALTUNG_ENABLE="1", FALTUNG_SEARCH="quick")
    (line,) = errors.splitlines()
    assert code == 2
    assert "FALTUNG_SEARCH: 'quick' is not a search mode" in line


@pytest.mark.parametrize(
    ("variables", "code", "message"),
    [
        ({"FALTUNG_ENABLED": "1"}, 0, "did you mean FALTUNG_ENABLE?"),
        ({"FALTUNG_ENABLE": "maybe"}, 2, "FALTUNG_ENABLE: expected true or false"),
        ({"FALTUNG_ENABLE": "1", "FALTUNG_RUN": "1"}, 2, "FALTUNG_RUN is for `faltung run`"),
    ],
)
def test_slips_in_the_switch_itself_are_named(python, quick_torch, variables, code, message):
    result = python("-c", "import torch", **variables)
    assert result[0] == code
    assert message in result[2]


def test_compiler_processes_stay_free_of_torch(python, installed):
    script = "import sys; from faltung.launch.worker import serve; print('torch' in sys.modules)"
    assert python("-c", script, FALTUNG_ENABLE="1") == (0, "False\n", "")


def test_run_passes_itself_and_its_flags_to_ranks_that_the_script_starts(python, tmp_path):
    (tmp_path / "train.py").write_text(LAUNCHING)
    flags = ["--deterministic", "--workspace-limit=1MiB", "--search=background", "--cache-dir=store"]
    code, _, errors = python(
        *["-m", "faltung", "run", *flags, "--record", "seen.csv", "train.py"],
        TORCH_DEVICE_BACKEND_AUTOLOAD="0",
        FALTUNG_DETERMINSTIC="1",
    )
    assert code == 0, errors
    policy = f"workspace_limit=1 MiB, deterministic=True, search=heuristic, cache_dir={tmp_path / 'store'}"
    policy += ", fuse=False"  # because it records
    ranks = ["faltung[rank1]", "faltung"]
    assert re.findall(r"(.*): policy: (.*)", errors) == [(rank, policy) for rank in ranks]
    assert re.findall(r"(.*): convolution calls: 1;", errors) == ranks
    assert errors.count("did you mean FALTUNG_DETERMINISTIC?") == 1
    assert load(str(tmp_path / "seen.rank1.csv")) == load(str(tmp_path / "seen.csv"))


def test_a_rank_that_is_launched_twice_keeps_both_records(tmp_path, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    with faltung.enabled(search="heuristic"):
        torch.conv1d(torch.ones(1, 1, 5), torch.ones(1, 1, 2))
    for _ in range(2):
        Session("train", str(tmp_path / "seen.csv"), started=0, is_child=True)._finish(os.getpid())
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "seen.rank1.csv",
        f"seen.rank1.pid{os.getpid()}.csv",
    ]


def test_a_child_keeps_its_sitecustomize_and_says_if_it_cannot_import_faltung(python, tmp_path, monkeypatch):
    (tmp_path / "site" / "sitecustomize.py").write_text("print('customised')")
    (tmp_path / "torch.py").write_text("print('imported')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    script = "import sys; sys.modules['faltung'] = None; import torch; print(sys.path[1])"
    code, output, errors = python("-c", script, **variables_for_children())
    assert (code, output.split("\n")) == (0, ["customised", "imported", str(tmp_path / "site"), ""])
    assert "this process runs without Faltung and its policy" in errors
