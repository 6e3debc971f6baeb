import errno
import json
import logging
import os
import tracemalloc
from pathlib import Path

import pytest
import torch

from faltung import selection
from faltung.errors import PlanFileError
from faltung.policy import Policy
from faltung.problem import ActivationStep, Epilogue, SumStep, TensorSpec
from faltung.selection.store import environment, plan_files
from support.problems import make_problem

pytestmark = pytest.mark.host

FORMAT_1 = Path(__file__).parent / "plans-format-1.json"
PROBLEMS = [make_problem(kind, (8,), 3, device="cpu") for kind in ("forward", "dgrad", "wgrad")]


def warnings_in(caplog):
    return [record for record in caplog.records if record.levelno >= logging.WARNING]


def edit(path, change):
    data = json.loads(path.read_text())
    change(data)
    path.write_text(json.dumps(data))


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: b"",
        lambda text: text[: len(text) // 2],
        lambda text: b"\x80\x04\xff\x00" * 9,
        lambda text: b"[" * 100_000,
        lambda text: b"null",
        lambda text: text.replace(b'"format": 1', b'"format": 99'),
        lambda text: text.replace(b'"time": 300', b'"time": NaN'),
        lambda text: text.replace(b'"time": 300', b'"time": "soon"'),
        lambda text: text.replace(b'"float32"', b'"load"'),
    ],
)
def test_damage_costs_a_retune_and_one_warning(rivals, cache_dir, caplog, damage):
    for problem in PROBLEMS:
        rivals.choose(problem)
    for path in cache_dir.rglob("*.json"):
        path.write_bytes(damage(path.read_bytes()))
    for timed in (9, 0):
        rivals.restart()
        assert {rivals.choose(problem) for problem in PROBLEMS} == {"fft:fast"}
        assert selection.stats().timed == timed
    assert len(warnings_in(caplog)) == 1


def test_a_huge_record_costs_a_retune_and_is_not_read_whole(rivals, cache_dir, caplog):
    rivals.choose()
    (path,) = cache_dir.rglob("*.json")
    os.truncate(path, 6 * 10**9)  # sparse, so it takes no room
    rivals.restart()
    tracemalloc.start()
    try:
        assert (rivals.choose(), selection.stats().timed, len(warnings_in(caplog))) == ("fft:fast", 3, 1)
        assert tracemalloc.get_traced_memory()[1] < 2**27
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC])
def test_a_read_only_or_full_store_still_serves(rivals, cache_dir, caplog, monkeypatch, code):
    def write_text(path, text, encoding):
        if code == errno.ENOSPC:
            path.write_bytes(text[:9].encode())
        raise OSError(code, "refused")

    rivals.choose(PROBLEMS[0])
    rivals.restart()
    monkeypatch.setattr(Path, "write_text", write_text)
    for limit in (None, 1000):
        assert {rivals.choose(problem, workspace_limit=limit) for problem in PROBLEMS} == {"fft:fast"}
    assert rivals.plan(make_problem("dgrad", (9,), 3, device="cpu")).source == "nearby"
    assert (selection.stats().timed, len(warnings_in(caplog))) == (6, 1)
    assert sum(path.is_file() for path in cache_dir.rglob("*")) == 1


def test_a_file_in_place_of_the_folder(rivals, tmp_path, caplog):
    (tmp_path / "file").write_text("mine")
    assert {rivals.choose(problem, cache_dir=tmp_path / "file") for problem in PROBLEMS} == {"fft:fast"}
    assert (len(warnings_in(caplog)), (tmp_path / "file").read_text()) == (1, "mine")


def test_a_lying_record_can_not_break_the_limit(rivals, cache_dir):
    rivals.choose()
    (path,) = cache_dir.rglob("*.json")
    edit(path, lambda data: [entry["candidate"].update(workspace=0) for entry in data["entries"]])
    assert rivals.choose(workspace_limit=0) == "gemm:first"


@pytest.mark.parametrize(
    ("owner", "name", "value"), [(environment, "source_hash", "edited"), (torch, "get_num_threads", 999)]
)
def test_other_code_or_threads_tune_again(rivals, monkeypatch, owner, name, value):
    rivals.choose()
    rivals.restart()
    monkeypatch.setattr(owner, name, lambda: value)
    assert rivals.plan().source == "measured"


@pytest.fixture
def exported(rivals, tmp_path):
    """A plan file that chooses gemm:second for the forward pass, made with a store of its own."""
    policy = Policy(cache_dir=tmp_path / "theirs", deny=["fft"])
    selection.plan_for(PROBLEMS[0], policy)
    assert plan_files.export_plans(tmp_path / "plans.json", policy) == 1
    rivals.restart()
    return tmp_path / "plans.json"


@pytest.mark.parametrize(
    "policy", [{}, {"search": "stored"}, {"search": "heuristic"}, {"deterministic": True}]
)
def test_a_plan_file_wins_and_is_checked(rivals, exported, policy):
    plan = rivals.plan(plans=exported, **policy)
    assert (plan.candidate.id, plan.source) == ("gemm:second", "plan file")
    assert (selection.stats().timed, selection.stats().checked) == (0, 1)


def test_a_plan_file_wins_over_the_store_but_not_over_the_limit(rivals, exported, caplog):
    assert (rivals.choose(), rivals.choose(plans=exported)) == ("fft:fast", "gemm:second")
    assert rivals.choose(plans=exported, workspace_limit=0) == "gemm:first"
    assert "the plan file's gemm:second is not used" in caplog.text
    assert rivals.choose(PROBLEMS[1], plans=exported) == "fft:fast"


def test_a_plan_file_serves_other_batches_unless_that_could_change_bits(rivals, exported):
    other = make_problem("forward", (8,), 3, batch=3, device="cpu")
    assert rivals.choose(other, plans=exported) == "gemm:second"
    assert rivals.choose(other, plans=exported, deterministic=True) == "gemm:first"
    assert rivals.choose(other, plans=exported, batch_invariant=True) == "gemm:second"


def test_import_merges_and_clear_removes_only_records(rivals, exported, cache_dir):
    rivals.choose(PROBLEMS[1])
    rivals.choose(force="winograd")
    assert plan_files.import_plans(exported, Policy()) == 1
    listed = {plan.problem.kind: plan for plan in plan_files.list_plans(Policy())}
    assert {kind: plan.to_json()["choice"] for kind, plan in listed.items()} == {
        "forward": "gemm:second",
        "dgrad": "fft:fast",
    }
    assert set(listed["forward"].record.entries) == {"gemm:first", "gemm:second", "winograd:spare"}
    rivals.restart()
    assert (rivals.choose(deny=["fft"]), selection.stats().timed) == ("gemm:second", 0)
    (cache_dir / "notes.json").write_text("{}")
    assert plan_files.clear_plans(Policy()) == 2
    assert [path.name for path in cache_dir.iterdir()] == ["notes.json"]


@pytest.mark.parametrize("search", ["measure", "stored"])
@pytest.mark.parametrize("imported", [False, True])
def test_an_earlier_releases_plan_file_serves_after_a_new_check(rivals, exported, imported, search):
    edit(exported, lambda data: data["plans"][0]["environment"].update(faltung="earlier"))
    if imported:
        assert plan_files.import_plans(exported, Policy()) == 1
    assert rivals.choose(plans=None if imported else exported, deny=["fft"], search=search) == "gemm:second"
    assert (selection.stats().timed, selection.stats().checked) == (0, 1)


@pytest.mark.parametrize("name", ["device", "torch"])
def test_a_partly_foreign_file_is_refused_whole_and_by_name(rivals, exported, name):
    def add_foreign_plan(data):
        ours = data["plans"][0]
        data["plans"].append({**ours, "environment": {**ours["environment"], name: "elsewhere"}})

    edit(exported, add_foreign_plan)
    for use in (lambda: rivals.choose(plans=exported), lambda: plan_files.import_plans(exported, Policy())):
        with pytest.raises(PlanFileError, match=rf"plans\.json.*{name} 'elsewhere'"):
            use()
    assert plan_files.list_plans(Policy()) == []


@pytest.mark.parametrize(
    "text", [None, "", "[]", '{"faltung_plans": 2}', '{"faltung_plans": 1, "plans": [{}]}']
)
def test_a_missing_or_damaged_plan_file_is_an_error(rivals, tmp_path, text):
    if text is not None:
        (tmp_path / "bad.json").write_text(text)
    with pytest.raises(PlanFileError, match=r"bad\.json"):
        rivals.choose(plans=tmp_path / "bad.json")


def test_format_1_always_opens(rivals, tmp_path):
    """Its figures are made up. It stands for files that users have, so it must never be edited."""
    plain, fused = plan_files.read_plans(FORMAT_1)
    assert (plain.choice, plain.entry.time, plain.entry.candidate.workspace) == ("gemm:second", 200, 100)
    summed = SumStep(TensorSpec.dense((2, 4, 6), torch.float32), scaled=True)
    assert fused.problem.epilogue == Epilogue(torch.float32, "channel", (summed, ActivationStep("elu", 0.5)))
    with pytest.raises(PlanFileError, match="Example GPU"):
        rivals.choose(plans=FORMAT_1)
    here, copy = environment.environment_of(rivals.problem.device), tmp_path / "here.json"
    copy.write_bytes(FORMAT_1.read_bytes())
    edit(copy, lambda data: [plan.update(environment=here) for plan in data["plans"]])
    assert rivals.choose(plans=copy) == "gemm:second"
