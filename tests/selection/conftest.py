import os
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

import pytest

from faltung import algorithms, selection
from faltung.algorithms.base import Candidate, Runner, Unsupported
from faltung.launch import kernel
from faltung.policy import Policy
from faltung.selection import rules
from faltung.selection.measure import timing
from support import reference
from support.problems import make_problem


@pytest.fixture(autouse=True)
def new_process():
    selection.reset()
    yield selection.reset
    selection.reset()


@pytest.fixture
def start_script():
    """Start one of `scripts/` in a fresh Python. Keywords are environment variables."""
    started = []

    def start(name, *arguments, **variables):
        command = [sys.executable, str(Path(__file__).parent / "scripts" / name), *map(str, arguments)]
        environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(sys.path),
            "OMP_NUM_THREADS": "1",
            **variables,
        }
        started.append(subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


@dataclass
class Fake:
    """How a made-up candidate behaves."""

    id: str
    time: float = 100.0
    workspace: object = 0  # or a function of the problem
    attributes: set = field(default_factory=lambda: {"deterministic", "batch_invariant"})
    unknown: set = field(default_factory=set)
    any_alignment: bool = True
    inner: Candidate | None = None
    wrong: bool = False
    error: Exception | None = None  # raised by each call
    suits: object = None  # a function of the problem, where it is not listed for all
    binary: object = None  # a function from the problem to its compilation, where it needs one

    def candidate(self, problem):
        workspace = self.workspace(problem) if callable(self.workspace) else self.workspace
        attributes, unknown = frozenset(self.attributes), frozenset(self.unknown)
        return Candidate(self.id, workspace, attributes, unknown, self.any_alignment, self.inner)


class FakeRunner(Runner):
    def __init__(self, problem, fake, world):
        super().__init__(problem)
        self.fake, self.world = fake, world

    def write(self, first, second, result, extras):
        self.world.operands = (first, second)
        if self.fake.error:
            raise type(self.fake.error)(*self.fake.error.args)
        result.copy_(reference.convolve(self.problem, first, second) + self.fake.wrong)


class World:
    """Made-up algorithms under real names, in the order added, with a clock that reads their `time`."""

    def __init__(self):
        self.fakes, self.places = {}, {}
        self.listed, self.built, self.timed = Counter(), Counter(), Counter()
        self.problem = make_problem("forward", (8,), 3, device="cpu")

    def add(self, id_, time=100.0, workspace=0, places=2, **behaviour):
        self.places.setdefault(id_.partition(":")[0], places)
        self.fakes[id_] = Fake(id_, time, workspace, **behaviour)
        return self.fakes[id_]

    def plan(self, problem=None, **policy):
        return selection.plan_for(problem or self.problem, Policy(**policy))

    def choose(self, problem=None, **policy):
        return self.plan(problem, **policy).candidate.id

    def restart(self):
        selection.reset()
        for counter in (self.listed, self.built, self.timed):
            counter.clear()

    def race(self, functions, device):
        fakes = [function.func.fake for function in functions]
        self.timed.update(fake.id for fake in fakes)
        return [timing.Timing(fake.time, fake.time) for fake in fakes]


class FakeAlgorithm:
    def __init__(self, name, world):
        self.name, self.world = name, world

    def candidates(self, problem, limit):
        for fake in self.world.fakes.values():
            if fake.id.partition(":")[0] == self.name and (not fake.suits or fake.suits(problem)):
                self.world.listed[fake.id] += 1
                yield fake.candidate(problem)

    def candidate(self, problem, candidate_id):
        if candidate_id not in self.world.fakes:
            raise Unsupported("no such id")
        return self.world.fakes[candidate_id].candidate(problem)

    def build(self, problem, candidate):
        self.world.built[candidate.id] += 1
        fake = self.world.fakes[candidate.id]
        if fake.binary:
            kernel._building.compilations.append(fake.binary(problem))
        return FakeRunner(problem, fake, self.world)


@pytest.fixture
def world(monkeypatch):
    world = World()

    def preferences(problem):
        return [rules.Preference(*item) for item in world.places.items() if item[1] is not None]

    monkeypatch.setattr(algorithms, "get", lambda name: FakeAlgorithm(name, world))
    monkeypatch.setattr(rules, "preferences", preferences)
    monkeypatch.setattr(timing, "race", world.race)
    return world


@pytest.fixture
def rivals(world):
    """The rules' first guess is not the fastest, and the fastest needs the most memory."""
    world.add("gemm:first", 300, 0)
    world.add("gemm:second", 200, 100)
    world.add("gemm:third", 50, 5000)
    world.add("fft:fast", 100, 1000, attributes={"deterministic", "fft", "spreads_nan"})
    world.add("winograd:spare", 150, 0, places=0, attributes={"winograd"})
    return world


@pytest.fixture
def unaligned():
    return lambda problem: replace(problem, x=replace(problem.x, aligned=False))
