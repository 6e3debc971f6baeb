import importlib
import json
import shlex
import sys
from dataclasses import fields, replace
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import faltung
from faltung import selection
from faltung.cli.app import app
from faltung.cli.options import PolicyFlags
from faltung.cli.progress import TuningLine
from faltung.cli.summary import plan_file_summary
from faltung.devices import describe
from faltung.selection.store.plan_files import read_plans
from faltung.workloads import to_csv
from faltung.workloads.recorded import recorded_layers

SMALL = "ic8oc8ih8kh3"
HUGE = "mb999999999999ic8oc8ih8kh3 ic8oc8id999999999kd3"
QUICK = "--device cpu --allow torch,gemm"


@pytest.fixture(autouse=True)
def fresh_start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    selection.reset()


def call(line, code=0, **settings):
    result = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False, **settings)
    assert result.exit_code == code, result.output
    return result


def call_json(line, code=0):
    return json.loads(call(f"{line} --json", code).stdout)


def test_every_policy_field_has_a_flag_that_wins_over_its_variable(monkeypatch):
    assert [each.name for each in fields(PolicyFlags)] == [each.name for each in fields(faltung.Policy)]
    monkeypatch.setenv("FALTUNG_TF32", "1")
    monkeypatch.setenv("FALTUNG_TUNE_BUDGET", "7")
    flags = PolicyFlags(tf32=False, workspace_limit="1MiB", deny=["fft,gemm", "split"], force=["wgrad=torch"])
    policy = flags.policy(tune_budget=None, search="exhaustive")
    assert (policy.tf32, policy.limit, policy.tune_budget, policy.search) == (False, 2**20, 7, "exhaustive")
    assert (policy.deny, policy.forced("wgrad")) == (("fft", "gemm", "split"), "torch")


def test_flags_as_variables_give_the_same_policy(monkeypatch):
    monkeypatch.setenv("FALTUNG_DENY", "fft")
    flags = PolicyFlags(tf32=False, deny=[""], force=["wgrad=torch", "forward=gemm"], plans="plans.json")
    expected = flags.policy()
    for name, value in flags.variables().items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir("/")
    assert PolicyFlags().policy() == expected


def test_layers_joins_workloads_and_reads_its_own_output():
    printed = call("layers hard ic8oc8iw10ow5kw3 --batch 3").stdout
    assert printed.splitlines()[-1] == "benchdnn,ic8oc8iw10ow5kw3,1,3,8,8,10,3,1,'-1:-2,1,1,0,0,0"
    assert call("layers -", input=printed).stdout == printed
    (layer,) = call_json("layers ic4oc2iw5kw3 --deconv")
    assert (layer["transposed"], layer["size"], layer["padding"]) == (True, [5], [[0, 0]])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("layers bad.csv", "bad.csv:3: size must be whole numbers"),
        ("layers absent.csv", "absent.csv: no such file"),
        ("layers .", ".: Is a directory"),
        ("layers timm:resnet18 --input 8by3", "--input must be whole numbers"),
        ("layers timm:resnet18 --input 0x3x8x8", "at least 1"),
        (f"tune {SMALL} --dtype float8", "--dtype must be"),
        (f"tune {SMALL} --layout sideways", "--layout must be"),
        (f"tune {SMALL} --passes backward", "--passes may list forward, dgrad, wgrad"),
        (f"tune {SMALL} --dtype int8 --passes wgrad", "--passes may list forward for"),
        (f"tune {SMALL} --device cuda:99", "but PyTorch sees"),
        (f"tune {SMALL} --device tpu", "--device must be"),
        (f"tune {SMALL} --workspace-limit lots", "workspace_limit: expected"),
        (f"tune {SMALL} --export absent/plans.json", "there is no folder absent"),
        (f"explain {SMALL} --force gem", "did you mean 'gemm'"),
        (f"explain {SMALL} --device cpu --plans bad.csv", "bad.csv: is not a plan file"),
        ("plans import bad.csv", "bad.csv: is not a plan file"),
        ("plans export .", "is a folder"),
        (f"tune {SMALL} --batches 8", "--batches must be like 1..32"),
        (f"tune {SMALL} --batches 1x2..3x4", "--batches must be two numbers"),
        (f"tune {SMALL} --sizes 9..8", "--sizes must go from at least 1 up"),
        (f"tune {SMALL} --sizes 8x8x8..9", "--sizes has 3 axes"),
        (f"tune {SMALL} --sizes 1..999999999999", "the most is 1000"),
        ("run --json bad.csv", "need --compare"),
        ("run --compare --report train.py bad.csv", "takes an .html or a .json file"),
        ("run --compare --report absent/page.html bad.csv", "there is no folder absent"),
        ("run --compare --report config.json bad.csv config.json", "would overwrite config.json"),
        ("run absent.py", "absent.py: no such script"),
        ("run --record train.py bad.csv", "would overwrite train.py"),
        ("run --plans absent.json bad.csv", "no such plan file"),
    ],
)
def test_bad_input_gets_a_message_and_exit_code_2(line, message):
    Path("bad.csv").write_text("in_channels,out_channels,size,kernel\n1,1,8,3\n1,1,big,3\n")
    result = call(line, code=2)
    assert message in result.stderr
    assert result.stdout == ""


@pytest.mark.parametrize(
    "command", ["layers", f"tune {QUICK} --passes forward", f"explain {QUICK} --passes forward"]
)
def test_names_stay_text(command):
    Path("odd.csv").write_text("name,in_channels,out_channels,size,kernel\n[/red]:smile:\x1b[2J,1,1,8,3\n")
    assert r"[/red]:smile:\x1b[2J" in call(f"{command} odd.csv").stdout
    assert r"[/red]\x1b[2J: no such file" in call(f"{command} '[/red]\x1b[2J'", code=2).stderr


def test_explain_shows_the_choice_and_why_the_others_lost():
    line = f"explain {SMALL} --device cpu --passes forward,wgrad --force gemm"
    rows = call_json(line)
    assert [row["pass"] for row in rows] == ["forward", "wgrad"]
    for row in rows:
        chosen, *others = row["candidates"]
        assert chosen["id"] == row["chosen"] and chosen["id"].startswith("gemm:")
        assert chosen["time_us"] is not None and chosen["error"] < 1e-4
        assert "force=gemm" in next(each["outcome"] for each in others if each["id"] == "torch")
    assert rows[0]["chosen"] in call(line).stdout


@pytest.mark.parametrize("command", ["tune", "explain"])
def test_a_layer_that_is_too_big_is_reported_and_the_rest_go_on(command):
    huge, absurd, small = call_json(f"{command} {HUGE} {SMALL} {QUICK} --passes dgrad")
    assert "too big for the device" in huge["skipped"] and "too big" in absurd["skipped"]
    assert small["chosen"].startswith(("torch", "gemm"))
    assert "too big for the device" in call(f"{command} {HUGE} {QUICK}", code=1).output


@pytest.mark.parametrize("command", ["tune", "explain"])
def test_a_pass_that_nothing_serves_fails_after_the_rest(command):
    forward, wgrad = call_json(
        f"{command} {SMALL} --device cpu --passes forward,wgrad --force forward=cudnn", 1
    )
    assert "nothing can serve" in forward["failure"]
    assert wgrad["chosen"]


@pytest.mark.parametrize("layout", ["channels-first", "channels-last"])
def test_tuned_plans_serve_a_model_that_may_not_tune(device, layout):
    setup = f"--device {device} --dtype fp32 --layout {layout}"
    call(f"tune {SMALL} {setup} --allow torch,gemm --export plans.json")
    selection.reset()
    memory_format = torch.channels_last if layout == "channels-last" else torch.contiguous_format
    model = torch.nn.Conv2d(8, 8, 3, bias=False).to(device, memory_format=memory_format)
    x = torch.ones(2, 8, 8, 8).to(device, memory_format=memory_format).requires_grad_()
    with faltung.enabled(plans="plans.json", search="stored", cache_dir="empty"):
        y = model(x)
        y.backward(torch.ones_like(y))
    assert [row.source for row in faltung.stats()] == ["plan file"] * 3
    assert faltung.stats().timed == 0


MIXED = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.split = nn.Conv2d(3, 8, 3), nn.Conv2d(4, 8, 3)
        self.up = nn.ConvTranspose2d(8, 4, 2, 2)

    def forward(self, x):
        skipped, used = self.stem(x).chunk(2, 1)
        y = self.split(used).permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
        return {"maps": [torch.cat([self.up(y).relu(), self.up(y)], 1)]}
"""


@pytest.fixture
def mixed(monkeypatch):
    """A model with views, and with channels-last activations that meet contiguous weights."""
    Path("mixed_net.py").write_text(MIXED)
    monkeypatch.syspath_prepend(Path.cwd())
    yield importlib.import_module("mixed_net").Net
    del sys.modules["mixed_net"]


@pytest.mark.parametrize("options", ["", "--layout channels-last", "--batch 5"])
def test_plans_for_a_traced_model_serve_that_model(mixed, options):
    call(f"tune mixed_net:Net --input 2x3x12x12 {QUICK} {options} --export plans.json")
    selection.reset()
    model, inputs = mixed(), [torch.ones(5 if "batch" in options else 2, 3, 12, 12)]
    if "layout" in options:
        model.to(memory_format=torch.channels_last)
        inputs.append(inputs[0].to(memory_format=torch.channels_last))
    with faltung.enabled(plans="plans.json", search="stored", cache_dir="empty"):
        for x in inputs:
            model(x)["maps"][0].square().sum().backward()
    assert {row.source for row in faltung.stats()} == {"plan file"}


def record(job):
    selection.reset()
    with faltung.enabled(search="heuristic"):
        job()
    problems = {row.problem for row in faltung.stats()}
    Path("job.csv").write_text(
        to_csv(recorded_layers([(row.problem, row.calls) for row in faltung.stats()], "job"))
    )
    selection.reset()
    return problems


def step_of(model, batch, size, dtype=torch.float64):
    return lambda: (
        model.to(dtype)(torch.ones(batch, 3, size, size, dtype=dtype))["maps"][0].square().sum().backward()
    )


def test_a_record_gives_tune_the_very_problems_of_the_job(mixed):
    problems = record(step_of(mixed(), 2, 12))
    call(f"tune job.csv {QUICK} --export plans.json")
    tuned = {replace(plan.problem, device=describe("cpu")) for plan in read_plans("plans.json")}
    assert tuned == problems


def test_a_record_tuned_over_ranges_serves_all_of_them(mixed):
    record(step_of(mixed(), 1, 12))
    call("tune job.csv --device cpu --allow torch --batches 1..3 --sizes 12..21 --export plans.json")
    selection.reset()
    with faltung.enabled(plans="plans.json", search="stored", cache_dir="empty"):
        for batch, size in ((1, 12), (3, 21), (2, 16), (1, 21), (3, 13)):
            step_of(mixed(), batch, size)()
    assert {row.source for row in faltung.stats()} == {"plan file"}


def test_bench_races_what_was_recorded_unless_options_overrule_it(mixed):
    record(step_of(mixed(), 2, 12))
    report = call_json(f"bench job.csv {QUICK}")
    assert (report["setup"]["dtype"], report["setup"]["layout"]) == ("float64", "layouts as recorded")
    assert [row["layer_pass"] for row in report["rows"] if row["name"] == "layer1"] == ["forward", "wgrad"]
    assert any("input 800x100x10x1" in row["shape"] for row in report["rows"])

    ran = call(f"tune job.csv {QUICK} --dtype fp32 --layout nhwc --passes dgrad --export plans.json")
    assert "in place of what the job recorded" in ran.stderr
    problems = [plan.problem for plan in read_plans("plans.json")]
    assert {(p.layer_pass, p.dtype, p.x.is_channels_last) for p in problems} == {
        ("dgrad", torch.float32, True)
    }


def test_the_summary_counts_the_layers_that_the_plan_file_served(caplog):
    call(f"tune {SMALL} {QUICK} --passes forward --export plans.json")
    selection.reset()
    x = torch.ones(2, 8, 8, 8)
    with faltung.enabled(plans="plans.json", search="heuristic"):
        for kernel in range(1, 6):
            torch.conv2d(x, torch.ones(8, 8, kernel, kernel))
        lines = plan_file_summary(faltung.stats(), faltung.enabled_policy()).splitlines()
    assert (lines[0], lines[-1]) == ("the plan file served 1 of 5 layers (1 of 5 passes)", "  and 1 more")
    assert lines[2].endswith("which has weight 8x8x3x3 (here 8x8x1x1)")
    assert caplog.text.count("the plan file doesn't serve") == 1


def test_a_terminal_gets_one_line_that_is_erased(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "31")
    line = TuningLine()
    line.show("faltung", "tuning a")
    line.show("faltung", "tuning a long name")
    line.erase()
    line.erase()
    shown = capsys.readouterr().err.split("\r\x1b[K")
    assert shown == ["", "faltung: pass 1: tuning a", "faltung: pass 2: tuning a long", ""]


def test_plans_for_convnext_serve_convnext():
    models = pytest.importorskip("torchvision").models
    only = "--device cpu --allow torch"
    call(f"tune torchvision:convnext_tiny --input 2x3x64x64 --passes forward {only} --export plans.json")
    selection.reset()
    with faltung.enabled(plans="plans.json", search="stored", cache_dir="empty"), torch.no_grad():
        models.convnext_tiny().eval()(torch.ones(2, 3, 64, 64))
    assert {row.source for row in faltung.stats()} == {"plan file"}


def test_bench_tells_apart_layers_that_differ_only_in_strides(mixed):
    rows = call_json(f"bench mixed_net:Net --input 2x3x12x12 --passes dgrad {QUICK}")["rows"]
    assert [row["name"] for row in rows] == ["stem", "split", "up", "up"]
    assert len({row["shape"] for row in rows}) == 4
    assert "x with strides 800x100x10x1" in rows[1]["shape"]


def test_a_model_too_big_to_run_is_still_listed(mixed, caplog):
    rows = call_json(f"tune mixed_net:Net --input 99999999999x3x12x12 {QUICK} --passes forward", code=1)
    assert [row["name"] for row in rows if "too big" in row["skipped"]] == ["stem", "split", "up"]
    assert "taken to be dense" in caplog.text


def test_commands_that_tune_take_background_as_measure(monkeypatch):
    line = f"{SMALL} {QUICK} --passes forward"
    assert call_json(f"tune {line} --search background")[0]["source"] == "measured"
    monkeypatch.setenv("FALTUNG_SEARCH", "background")
    assert PolicyFlags().policy().search == "background"
    assert PolicyFlags().tuning_policy().search == "measure"


def test_plans_go_out_and_come_back_merged():
    assert "run `faltung tune` first" in call("plans export none.json", code=1).stderr
    tuned = call_json(f"tune {SMALL} {SMALL} {QUICK}")
    assert call_json("plans export plans.json") == {"exported": 3}
    assert call_json("plans clear") == {"removed": 3}
    assert call_json("plans list") == []
    assert len(call_json("plans list --plans plans.json")) == 3

    call(f"tune ic4oc4iw9kw3 {QUICK} --passes forward")
    assert call_json("plans import plans.json") == {"imported": 3}
    listed = call_json("plans list")
    assert len(listed) == 4
    assert {each["pass"]: each["choice"] for each in listed if "2x8x8x8" in each["problem"]} == {
        each["pass"]: each["chosen"] for each in tuned
    }
    assert "x 2x4x9 w 4x4x3" in call("plans list").stdout


def test_doctor_says_what_works_and_why_not(monkeypatch, cache_dir, device):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    found = call_json("doctor")
    assert (found["versions"]["torch"], found["cache_dir"]) == (torch.__version__, str(cache_dir))
    on_cpu = found["devices"][-1]["algorithms"]
    missing = {name: each["reason"] for name, each in on_cpu.items() if not each["available"]}
    assert missing == dict.fromkeys(("cudnn", "implicit_gemm", "sliding", "halo", "depthwise"), "needs a GPU")
    assert found["replay"]["reason"] == (None if device == "cuda" else "needs a GPU")
    if device == "cuda":
        gpu = found["devices"][0]
        lacking = [name for name, each in gpu["algorithms"].items() if each["reason"]]
        assert lacking == ([] if gpu["capability"] == "9.0" else ["sliding", "halo"])
    assert "needs a GPU" in call("doctor").stdout
