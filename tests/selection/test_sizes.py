"""A known layer at a new size."""

import builtins
import io
import os
from concurrent.futures import Future

import pytest
import torch

from faltung import selection
from faltung.errors import FaltungError
from faltung.policy import Policy
from faltung.recording import NEVER
from faltung.selection import rules, shapes
from support.problems import make_problem

pytestmark = pytest.mark.host


def at(length, **fields):
    return make_problem("forward", (length,), 3, device="cpu", **fields)


def compiled():
    binary = Future()
    binary.set_result(None)
    return binary


@pytest.mark.parametrize("policy", [{}, {"search": "heuristic"}, {"deterministic": True}])
def test_a_new_size_touches_no_disk_and_ranks_times_and_checks_nothing(rivals, monkeypatch, policy):
    chosen, before = rivals.choose(at(101), **policy), (rivals.listed.copy(), selection.stats())
    with monkeypatch.context() as patch:
        for owner, name in ((os, "listdir"), (os, "stat"), (os, "replace"), (io, "open"), (builtins, "open")):
            patch.setattr(owner, name, lambda *_, **__: pytest.fail("it touched the disk"))
        assert {rivals.choose(at(length), **policy) for length in range(65, 128, 2)} == {chosen}
    assert (rivals.listed, selection.stats()) == before


def test_a_later_process_takes_the_nearest_stored_size(rivals):
    assert rivals.choose(at(100)) == "fft:fast"
    rivals.fakes["gemm:first"].time = 1
    selection.plan_for(at(200), Policy(), reuse=False)
    rivals.restart()
    assert [rivals.choose(at(length)) for length in (110, 190, 120)] == ["fft:fast", "gemm:first", "fft:fast"]
    assert selection.stats().timed == 0


@pytest.fixture
def slow_to_set_up(world, monkeypatch):
    """The winner saves 10 µs a call, and takes 1,000 µs to set up for each size."""
    world.add("cudnn:plan", 90)
    world.add("implicit_gemm:tile", 100)
    monkeypatch.setattr(rules, "setup_time", lambda candidate, _: 1000.0 * (candidate.algorithm == "cudnn"))
    assert world.choose(at(100)) == "cudnn:plan"
    return world


def test_a_size_gets_a_costly_setup_once_it_has_lost_as_much(slow_to_set_up):
    plans = [selection.plan_for(at(101), Policy(), earlier=calls) for calls in (0, 60, 100)]
    served = [(plan.candidate.id, plan.patience) for plan in plans]
    assert served == [("implicit_gemm:tile", 100), ("implicit_gemm:tile", 40), ("cudnn:plan", NEVER)]
    assert slow_to_set_up.choose(at(100)) == "cudnn:plan"


def test_a_rival_serves_while_a_new_binary_compiles(slow_to_set_up):
    binary = Future()
    slow_to_set_up.fakes["implicit_gemm:tile"].binary = lambda problem: binary
    plan = slow_to_set_up.plan(at(101))
    assert (plan.candidate.id, plan.awaited) == ("cudnn:plan", (binary,))
    binary.set_result(None)
    assert slow_to_set_up.choose(at(101)) == "implicit_gemm:tile"


@pytest.mark.parametrize("policy", [{"search": "heuristic"}, {"deterministic": True}])
def test_each_binary_is_checked_once(rivals, policy):
    binaries = [compiled(), compiled()]
    rivals.fakes["gemm:first"].binary = lambda problem: binaries[problem.x.shape[2] % 2]
    checked = []
    for length in (100, 102, 101, 103, 104):
        assert rivals.choose(at(length), **policy) == "gemm:first"
        checked.append(selection.stats().checked)
    assert checked == [1, 1, 2, 2, 2]


def test_a_wrong_binary_never_serves_though_another_of_its_candidate_was_right(rivals):
    binaries, fake = [compiled(), compiled()], rivals.fakes["gemm:first"]
    fake.binary = lambda problem: binaries[problem.x.shape[2] % 2]
    assert rivals.choose(at(100), search="heuristic") == "gemm:first"
    fake.wrong = True
    assert rivals.choose(at(101), search="heuristic") == "gemm:second"
    with pytest.raises(FaltungError, match="wrong"):
        rivals.choose(at(103), deterministic=True)


def test_deterministic_choices_do_not_depend_on_the_order_of_sizes(world):
    world.add("gemm:short", suits=lambda problem: problem.x.shape[2] < 90)
    world.add("gemm:middling", suits=lambda problem: problem.x.shape[2] < 150)
    world.add("gemm:any")
    lengths, choices = [33, 64, 65, 89, 91, 96, 127, 129, 200], []
    for order in (lengths, lengths[::-1], lengths[1::2] + lengths[::2]):
        world.restart()
        choices.append({length: world.choose(at(length), deterministic=True) for length in order})
    assert choices[0] == choices[1] == choices[2]
    assert len(set(choices[0].values())) == 3


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [((56, 224), (56, 224)), ((57, 224), (48, 192)), ((33, 255), (48, 192)), ((7, 129), (7, 192))],
)
def test_a_round_size_stands_for_itself_and_others_move_to_the_middle_of_their_octave(sizes, expected):
    layer = {"stride": 2, "padding": 1, "device": "cpu", "dtype": torch.float16}
    problem = shapes.representative(make_problem("forward", sizes, 3, **layer))
    assert problem == make_problem("forward", expected, 3, **layer)
