import logging
import threading
from dataclasses import replace

import pytest
import torch

from faltung import selection
from faltung.algorithms.base import Candidate
from faltung.errors import FaltungError, NoCandidateError
from faltung.policy import Policy
from faltung.selection import failures, family, ranking, usage
from faltung.selection.measure import trial
from faltung.selection.measure.verification import random_operands
from faltung.selection.store.records import Entry
from support.problems import GPUS, make_problem

pytestmark = pytest.mark.host


def sized(size, batch=2):
    return make_problem("forward", (size,), 3, batch=batch, device="cpu")


def test_heuristic_takes_the_first_and_lists_no_more(rivals):
    assert rivals.choose(search="heuristic") == "gemm:first"
    assert list(rivals.listed) == ["gemm:first"]
    assert (selection.stats().timed, selection.stats().checked) == (0, 1)


def test_measure_times_the_short_list_and_checks_only_the_winner(rivals):
    assert rivals.choose() == "fft:fast"
    assert set(rivals.listed) == set(rivals.timed) == {"gemm:first", "gemm:second", "fft:fast"}
    assert selection.stats().checked == 1


def test_exhaustive_times_only_what_is_left(rivals):
    rivals.choose()
    assert rivals.choose(search="exhaustive") == "gemm:third"
    assert rivals.timed == dict.fromkeys(rivals.fakes, 1)


@pytest.mark.parametrize("policy", [{}, {"search": "heuristic"}, {"deterministic": True}, {"force": "gemm"}])
def test_a_warm_process_builds_the_winner_and_nothing_else(rivals, policy):
    winner = rivals.choose(**policy)
    rivals.restart()
    assert rivals.choose(**policy) == winner
    assert (list(rivals.built), selection.stats().timed, selection.stats().checked) == ([winner], 0, 0)


def test_stored_takes_a_stored_choice_or_raises(rivals):
    with pytest.raises(NoCandidateError, match="faltung tune"):
        rivals.choose(search="stored")
    rivals.choose()
    rivals.restart()
    assert rivals.choose(search="stored") == "fft:fast"
    assert rivals.choose(search="stored", workspace_limit=0) == "gemm:first"
    assert not rivals.timed and not rivals.listed


def test_a_new_limit_is_answered_from_the_record(rivals):
    rivals.choose()
    rivals.restart()
    assert rivals.choose(workspace_limit=1000) == "fft:fast"
    assert not rivals.listed
    assert rivals.choose(workspace_limit=999) == "gemm:second"
    assert rivals.choose(workspace_limit=0) == "gemm:first"
    assert not rivals.timed


@pytest.mark.parametrize("narrow", [{"workspace_limit": 100}, {"force": "gemm"}, {"search": "heuristic"}])
def test_a_narrow_search_does_not_settle_a_free_one(rivals, narrow):
    assert rivals.choose(**narrow).startswith("gemm")
    assert rivals.choose() == "fft:fast"
    assert max(rivals.timed.values()) == 1


def test_split_joins_when_the_limit_alone_refuses_a_leader(rivals):
    rivals.add("split:2/fft", 110, 500, places=0, inner=rivals.fakes["fft:fast"].candidate(None))
    assert rivals.choose() == "fft:fast"
    assert "split:2/fft" not in rivals.listed
    assert rivals.choose(workspace_limit=500) == "split:2/fft"


def test_a_slow_listing_is_given_up_only_if_something_else_serves(world):
    for index in range(20):
        world.add(f"cudnn:{index}", 1, workspace=19 - index)
    world.add("gemm:a")
    assert world.choose(workspace_limit=0) == "gemm:a"
    assert "cudnn:10" not in world.listed
    assert world.choose(workspace_limit=0, deny=["gemm"]) == "cudnn:19"


def test_the_limit_excludes_what_has_no_bound(rivals):
    rivals.add("torch", 10, None)
    assert rivals.choose() == "torch"
    assert rivals.choose(workspace_limit="1TiB") == "fft:fast"


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ({"deny": ["fft"]}, "gemm:second"),
        ({"deny": ["spreads_nan", "gemm:second"]}, "gemm:third"),
        ({"allow": ["winograd"]}, "winograd:spare"),
        ({"allow": ["gemm:third", "gemm:first"]}, "gemm:third"),
        ({"allow": ["batch_invariant"]}, "gemm:second"),
        ({"require": ["deterministic", "batch_invariant"]}, "gemm:second"),
        ({"force": "gemm:first"}, "gemm:first"),
        ({"force": {"forward": "winograd"}}, "winograd:spare"),
        ({"force": {"dgrad": "winograd"}}, "fft:fast"),
        ({"tune_budget": 0}, "gemm:first"),
    ],
)
def test_filters(rivals, policy, expected):
    assert rivals.choose(**policy) == expected


def test_force_names_the_pass_as_the_user_sees_it(rivals):
    transposed_forward = make_problem("dgrad", (8,), 3, device="cpu", transposed=True)
    assert (
        rivals.choose(transposed_forward, force={"forward": "winograd", "dgrad": "gemm"}) == "winograd:spare"
    )


def test_what_the_rules_omit_runs_only_when_named(rivals):
    rivals.add("depthwise:a", 1, places=None)
    assert rivals.choose(force="depthwise") == rivals.choose(allow=["depthwise"]) == "depthwise:a"
    assert rivals.choose(search="exhaustive") == "gemm:third"


def test_an_unknown_attribute_counts_against_a_candidate(world):
    world.add("torch", 1, unknown={"spreads_nan", "direct"})
    world.add("gemm:a", 50, attributes={"direct"})
    assert world.choose(deny=["spreads_nan"]) == world.choose(require=["direct"]) == "gemm:a"


def test_filters_see_through_wrappers(world):
    for name, time in (("fft", 1), ("gemm", 2)):
        world.add(f"split:{name}", time, inner=Candidate(f"{name}:a", 0))
    world.add("gemm:a", 3)
    assert world.choose(allow=["split"]) == world.choose(force="split") == "split:fft"
    assert world.choose(deny=["fft"]) == world.choose(allow=["split", "gemm"]) == "split:gemm"
    assert world.choose(allow=["gemm"]) == world.choose(force="gemm") == "gemm:a"


def test_the_error_lists_each_candidate_and_why(rivals):
    with pytest.raises(NoCandidateError) as caught:
        rivals.choose(workspace_limit=10, deny=["gemm:first"], require=["deterministic"])
    lines = {line.split()[0]: line for line in str(caught.value).splitlines()}
    assert "deny has gemm:first" in lines["gemm:first"]
    assert "needs 100 B, over the limit of 10 B" in lines["gemm:second"]
    assert "not deterministic" in lines["winograd:spare"]
    with pytest.raises(NoCandidateError, match="no such id"):
        rivals.choose(force="gemm:fourth")


def test_a_wrong_candidate_is_logged_stored_and_passed_over(rivals, caplog):
    rivals.fakes["fft:fast"].wrong = True
    assert rivals.choose() == "gemm:second"
    assert "fft:fast is wrong" in caplog.text
    rivals.restart()
    assert rivals.choose() == "gemm:second"
    with pytest.raises(NoCandidateError, match="wrong"):
        rivals.choose(force="fft")
    assert "fft:fast" not in rivals.built


def test_elements_left_unwritten_are_wrong(rivals, monkeypatch):
    runner = type(rivals.plan(sized(100))._run.__self__)
    monkeypatch.setattr(runner, "write", lambda *_: None)
    with pytest.raises(NoCandidateError, match="not all written"):
        rivals.choose()


@pytest.mark.parametrize("error", [RuntimeError("the compiler crashed"), torch.OutOfMemoryError()])
def test_a_failure_is_remembered_by_one_process_only(rivals, error):
    rivals.fakes["fft:fast"].error = error
    assert rivals.choose() == "gemm:second"
    rivals.fakes["fft:fast"].error = None
    rivals.restart()
    assert rivals.choose() == "fft:fast"
    assert list(rivals.timed) == ["fft:fast"]


def test_a_device_fault_is_raised_with_the_candidates_id(rivals, monkeypatch):
    def wait_for(device):
        if hasattr(rivals, "operands"):
            raise RuntimeError("an illegal memory access")

    monkeypatch.setattr(failures, "wait_for", wait_for)
    with pytest.raises(FaltungError, match=r"gemm:first.*illegal memory access"):
        rivals.choose()


def test_a_candidate_that_faulted_the_device_is_never_run_again(rivals, monkeypatch):
    def wait_for(device):
        if vars(rivals).pop("operands", None):
            raise RuntimeError("an illegal memory access")

    with monkeypatch.context() as patch, pytest.raises(FaltungError, match="device fault"):
        patch.setattr(failures, "wait_for", wait_for)
        rivals.choose()
    rivals.fakes["gemm:first"].error = SystemExit("it ran again")
    for search, expected in (("measure", "fft:fast"), ("heuristic", "gemm:second")):
        rivals.restart()
        assert rivals.choose(search=search) == expected
    with pytest.raises(FaltungError, match=r"gemm:first.*faulted the device in an earlier run"):
        rivals.choose(deterministic=True)


def test_where_test_tensors_do_not_fit_the_rules_decide(rivals, monkeypatch):
    monkeypatch.setattr(trial, "free_memory", lambda device: 2**20)
    assert rivals.choose(sized(2**24)) == "gemm:first"
    assert (selection.stats().timed, selection.stats().checked) == (0, 0)


def test_the_budget_is_for_the_whole_process(rivals):
    assert rivals.choose(tune_budget=1e-9) == "fft:fast"
    assert rivals.choose(sized(100), tune_budget=1e-9) == "gemm:first"


def test_out_of_memory_moves_on_to_a_smaller_need(rivals):
    chosen, operands = rivals.plan(), random_operands(rivals.problem)
    expected = chosen(*operands)
    for id_ in ("fft:fast", "gemm:second"):
        rivals.fakes[id_].error = torch.OutOfMemoryError()
    assert torch.equal(chosen(*operands), expected)
    assert {row.candidate: row.calls for row in selection.stats()} == {"fft:fast": 1, "gemm:first": 1}


def test_when_nothing_fits_the_error_is_raised_and_the_plan_stays(rivals):
    chosen = rivals.plan()
    for fake in rivals.fakes.values():
        fake.error = torch.OutOfMemoryError()
    with pytest.raises(torch.OutOfMemoryError):
        chosen(*random_operands(rivals.problem))
    assert chosen.candidate.id == "fft:fast"


def test_a_stored_choice_that_no_longer_compiles_is_replaced(rivals):
    rivals.choose()
    rivals.restart()
    rivals.fakes["fft:fast"].error = OSError("no space left on device")
    chosen = rivals.plan()
    chosen(*random_operands(rivals.problem))
    assert chosen.candidate.id == "gemm:second"


def test_a_nearby_shape_reuses_the_choice_and_a_far_one_is_tuned(rivals, cache_dir):
    rivals.choose(sized(100))
    rivals.restart()
    for problem in (sized(101), sized(40), sized(100, batch=1), sized(120, batch=4)):
        assert (rivals.choose(problem), rivals.plan(problem).source) == ("fft:fast", "nearby")
    assert not rivals.timed and len(list(cache_dir.rglob("*.json"))) == 1
    other_layout = make_problem("forward", (100,), 3, device="cpu", layout="first")
    assert rivals.plan(sized(400)).source == rivals.plan(other_layout).source == "measured"
    assert selection.plan_for(sized(101), Policy(), reuse=False).source == "measured"


def test_a_reused_choice_still_keeps_the_limit(rivals):
    rivals.fakes["fft:fast"].workspace = lambda problem: problem.x.shape[2]
    assert rivals.choose(sized(100), workspace_limit=100) == "fft:fast"
    assert rivals.choose(sized(101), workspace_limit=100) == "gemm:second"


def test_memory_for_plans_and_stats_is_bounded(rivals, monkeypatch):
    monkeypatch.setattr(family, "MOST_FAMILIES", 4)
    monkeypatch.setattr(usage, "MOST_ROWS", 4)
    for problem in (make_problem("forward", (20,), taps, device="cpu") for taps in range(1, 11)):
        rivals.plan(problem)(*random_operands(problem))
    assert (len(family.families), len(selection.stats()), selection.stats().calls) == (4, 4, 10)


def test_threads_share_one_search(rivals):
    threads = [threading.Thread(target=rivals.choose) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert selection.stats().timed == 3


@pytest.mark.parametrize(
    ("device", "figures", "expected"),
    [
        ("gpu", {"a": (100, 20, 9), "b": (101.9, 20, 0)}, "b"),
        ("gpu", {"a": (100, 20, 9), "b": (103, 20, 0)}, "a"),
        ("gpu", {"a": (5, 25, 0), "b": (6, 10, 0)}, "b"),
        ("gpu", {"a": (5, 25, 0), "b": (6, 23, 0), "c": (7, 10, 0)}, "a"),
        ("cpu", {"a": (100, 100, 0), "torch": (108, 108, None)}, "torch"),
        ("cpu", {"a": (100, 100, 0), "torch": (120, 120, None)}, "a"),
    ],
)
def test_near_ties(device, figures, expected):
    problem = replace(sized(8), device=GPUS["sm_90"]) if device == "gpu" else sized(8)
    entries = [Entry(Candidate(id_, need), time, host) for id_, (time, host, need) in figures.items()]
    assert ranking.ranked(entries, problem)[0].candidate.id == expected


def test_the_log_has_a_line_a_decision_and_the_table_at_debug(rivals, caplog):
    with caplog.at_level(logging.DEBUG, "faltung"):
        rivals.choose()
        rivals.choose()
    (line,) = [record.getMessage() for record in caplog.records if record.levelno == logging.INFO]
    assert "fft:fast (measured)" in line and "\n" not in line
    assert "slower: 3.00" in caplog.text


def test_explain_says_why_each_candidate_lost(rivals):
    explanation = selection.explain_problem(rivals.problem, Policy(workspace_limit=1000))
    rows = {row.id: row for row in explanation.rows}
    assert explanation.chosen == explanation.to_json()["chosen"] == "fft:fast"
    assert (rows["gemm:second"].time, rows["gemm:second"].candidate.workspace) == (200, 100)
    assert rows["gemm:second"].outcome.startswith("slower: 2.00") and rows["gemm:second"].error < 1e-6
    assert "over the limit" in rows["gemm:third"].outcome
    assert rows["winograd:spare"].outcome == "not on the short list"
    assert selection.explain_problem(rivals.problem, Policy(require=["tensor_core"])).chosen is None
