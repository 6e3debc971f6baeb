"""What only a fresh process can show."""

import json

import pytest

import faltung
from faltung.workloads import load

pytestmark = pytest.mark.host

TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
TORCHRUN += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]

# The real command, but for the part that imports torch.
WITHOUT_SESSION = """
from faltung.cli import main, session
session.Session.start = lambda self: self
main()
"""

INSPECTING = """
import atexit, pickle, sys

class Kept: ...

print(__name__, __file__, __package__, __spec__ and __spec__.name, sys.argv, sys.path, sorted(globals()))
atexit.register(lambda: print(pickle.dumps(Kept())))

def finish():
    exec(sys.argv[1])

finish()
"""

TRAINING = """
import logging, os, torch, faltung

class Blurred(torch.utils.data.Dataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return torch.conv1d(torch.ones(4, 10), torch.ones(4, 4, 2))

def child():
    torch.conv1d(torch.ones(1, 1, 5), torch.ones(1, 1, 2))
    print("child", faltung.stats().rows[0].algorithm, flush=True)

if __name__ == "__main__":
    logging.basicConfig(format="LOGGED %(message)s")
    os.chdir("/")
    process = torch.multiprocessing.get_context("spawn").Process(target=child)
    process.start()
    process.join()
    layer = torch.nn.Conv1d(4, 4, 3, padding=1)
    for x in torch.utils.data.DataLoader(Blurred(), num_workers=1, multiprocessing_context="spawn"):
        assert x.eq(8).all()
        layer(layer(x)).sum().backward()
    torch.conv1d(x, layer.weight)
    raise KeyError("the end")
"""


@pytest.mark.parametrize("arguments", [["--help"], ["--version"], ["layers", "resnet50"]])
def test_quick_commands_import_no_torch(python, arguments):
    code, output, imports = python("-X", "importtime", "-m", "faltung", *arguments)
    assert code == 0
    assert {"--help": "doctor", "--version": faltung.__version__, "layers": "224x224"}[arguments[0]] in output
    assert "torch" not in {line.rpartition("|")[2].strip() for line in imports.splitlines()}


@pytest.mark.parametrize(
    ("command", "code"),
    [
        (["job/train.py", "pass", "--help", "--", "-m", "--record", ""], 0),
        (["./job/train.py", "sys.exit(7)"], 7),
        (["job/train.py", "sys.exit('a message')"], 1),
        (["job/train.py", "raise EOFError from OSError(32, 'cause')"], 1),
        (["job/train.py", "raise KeyboardInterrupt"], -2),
        (["job/train.py", "sys.excepthook = lambda *error: print(error[2].tb_lineno); 1 / 0"], 1),
        (["job/broken.py"], 1),
        (["job", "1 / 0"], 1),
        (["-m", "job.train", "1 / 0", "--search", "x"], 1),
        (["-m", "absent"], 1),
    ],
)
def test_a_script_runs_as_under_plain_python(python, tmp_path, command, code):
    (tmp_path / "job").mkdir()
    for name, text in (("train", INSPECTING), ("__main__", INSPECTING), ("broken", "def (")):
        (tmp_path / "job" / f"{name}.py").write_text(text)
    expected = python(*command)
    assert expected[0] == code
    assert python("-c", WITHOUT_SESSION, "run", *command) == expected


def test_a_failing_script_with_spawned_children_is_summed_up_and_recorded(python, tmp_path):
    (tmp_path / "train.py").write_text(TRAINING)
    code, output, errors = python(
        "-m", "faltung", "run", "--allow", "gemm", "--record", "seen.csv", "train.py"
    )
    assert (code, output) == (1, "child gemm\n"), errors
    assert "faltung: tuning forward of x 1x4x9 w 4x4x3" in errors
    assert errors.count("faltung: tuning ") == 1
    assert "LOGGED" not in errors
    assert errors.count("convolution calls:") == 2  # the child's and the script's; none from the worker
    assert errors.index("KeyError: 'the end'") < errors.index("faltung: convolution calls: 16;")
    assert [(each.model, each.count, each.describe()) for each in load(str(tmp_path / "seen.csv"))] == [
        ("train", 6, "1x4x9 -> 4, kernel 3, padding 1, bias, float32, channels-first"),
        ("train", 1, "1x4x9 -> 4, kernel 3, float32, channels-first"),
    ]
    (childs,) = tmp_path.glob("seen.pid*.csv")
    assert load(str(childs))[0].size == (5,)


COMPARED = """
import torch
model = torch.nn.Conv1d(2, 2, 3)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(20):
    model(torch.ones(1, 2, 8)).sum().backward()
    optimizer.step()
print("trained")
"""


def test_run_compares_and_writes_its_reports(python, tmp_path):
    (tmp_path / "train.py").write_text(COMPARED)
    files = ["--report", "page.html", "--report", "found.json"]
    code, output, errors = python(
        "-m", "faltung", "run", "--compare", "--compare-steps", "4", "--json", *files, "train.py"
    )
    assert code == 0, errors
    scripts, ours = output.splitlines()
    found = json.loads(ours)
    assert (scripts, len(found["stock"]["samples_ms"])) == ("trained", 4)
    assert found == json.loads((tmp_path / "found.json").read_text())
    assert "SGD.step()" in errors and "SGD.step()" in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_run_under_torchrun_records_each_rank(python, tmp_path):
    script = (
        "import os, torch; torch.conv1d(torch.ones(1, 1, 5 + int(os.environ['RANK'])), torch.ones(1, 1, 2))"
    )
    (tmp_path / "train.py").write_text(script)
    code, _, errors = python(*TORCHRUN, "-m", "faltung", "run", "--record", "seen.csv", "train.py")
    assert code == 0, errors
    assert "faltung[rank1]: convolution calls: 1;" in errors
    assert [load(str(tmp_path / name))[0].size for name in ("seen.csv", "seen.rank1.csv")] == [(5,), (6,)]


def test_tune_under_torchrun_divides_the_layers_and_exports_them_all(python, tmp_path):
    layers = [f"ic4oc4iw16kw{kernel}" for kernel in (1, 2, 3)]
    options = ["--allow", "torch,gemm", "--passes", "forward,wgrad", "--export", "plans.json", "--json"]
    code, output, errors = python(*TORCHRUN, "-m", "faltung", "tune", *layers, *options)
    assert code == 0, errors
    rows = json.loads(output)
    assert sorted((row["shape"][-1], row["rank"]) for row in rows) == sorted(
        [("1", 0), ("2", 1), ("3", 0)] * 2
    )
    assert {row["source"] for row in rows} == {"measured"}
    exported = json.loads((tmp_path / "plans.json").read_text())["plans"]
    assert sorted(plan["choice"] for plan in exported) == sorted(row["chosen"] for row in rows)


REPEATING = """
import multiprocessing, torch, faltung

def show():
    switches = torch.are_deterministic_algorithms_enabled(), faltung.enabled_policy().deterministic
    print(torch.initial_seed(), *switches)

if __name__ == "__main__":
    faltung.enable()
    show()
    multiprocessing.get_context("spawn").Process(target=show).start()
"""


def test_a_repeatable_run_reaches_the_script_and_its_child(python, tmp_path):
    (script := tmp_path / "job.py").write_text(REPEATING)
    code, output, errors = python("-m", "faltung", "run", "--repeatable", "--seed", "7", str(script))
    assert (code, output.splitlines()) == (0, ["7 True True"] * 2) and "unknown variable" not in errors
    for flags in (["--seed", "7"], ["--repeatable", "--compare"], ["--repeatable", "--no-deterministic"]):
        code, output, errors = python("-m", "faltung", "run", *flags, str(script))
        assert (code, output) == (2, "") and "--repeatable" in errors
