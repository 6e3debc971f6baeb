"""One pass of one layer: Faltung under each policy, and its rivals, on the same operands."""

import contextlib
import functools
from collections.abc import Callable

import torch

from faltung import selection
from faltung.algorithms.stock import HEAP_CORRUPTION, corrupts_heap
from faltung.bench.ceilings import least_bytes
from faltung.bench.checking import Checker, peak_workspace
from faltung.bench.contest import Job
from faltung.bench.noise import FEWEST_SAMPLES
from faltung.bench.results import Entry, Measurement, interval_of
from faltung.bench.rivals import Rival, Stock, compiled_sum_relu, stock_at_its_best
from faltung.bench.schedule import Stopwatch, explain_failure
from faltung.errors import FaltungError
from faltung.policy import Policy
from faltung.problem import Problem
from faltung.selection.failures import log
from faltung.selection.measure.operands import Operands, random_operands
from faltung.selection.measure.timing import sample_interleaved
from faltung.workloads import Layer

GPU_ROUNDS, CPU_ROUNDS, SLOW_CPU_ROUNDS = 5, 9, FEWEST_SAMPLES
SLOW_CALL_SECONDS = 0.1
COMPILED, FUSED_BY_CUDNN = "torch.compile", "cudnn_convolution_add_relu"


def demands_of(job: Job) -> list[tuple[Problem, Policy]]:
    """Every plan that the job will ask for."""
    contest = job.contest
    problem = contest.problem(job.layer, job.layer_pass)
    demands = [(problem, contest.policy), *((problem, policy) for _, policy in contest.variants)]
    if contest.is_int8:
        demands.append((contest.floating.problem(job.layer, "forward"), contest.policy))
    return demands


def prepare(job: Job) -> None:
    demands = demands_of(job)
    for problem, policy in demands:
        selection.prefetch(problem, policy)
    if job.contest.post_ops and job.contest.device.is_gpu:
        compiled_sum_relu(job.layer, demands[0][0])


def _plan(problem: Problem, policy: Policy) -> selection.Plan:
    """Each layer is tuned for itself, so that no result depends on which layers came before."""
    return selection.plan_for(problem, policy, reuse=False)


def _rivals(job: Job, problem: Problem, operands: Operands) -> dict[str, Rival]:
    contest, stock = job.contest, Stock(job.layer, problem)
    if contest.variants:
        return {}
    if contest.is_int8:
        floating = contest.floating.problem(job.layer, "forward")
        plan, others = _plan(floating, contest.policy), random_operands(floating)
        return {f"Faltung in {contest.floating.dtype_name}": lambda: (plan(*others),)}
    if corrupts_heap(problem):
        raise FaltungError(f"PyTorch can't be raced: {HEAP_CORRUPTION}")
    if not contest.post_ops:
        return {"PyTorch": stock.convolution(*operands)}
    rivals = {"eager PyTorch": stock.eager_sum_relu(*operands)}
    return rivals | _fused_rivals(job.layer, problem, operands) if contest.device.is_gpu else rivals


def _fused_rivals(layer: Layer, problem: Problem, operands: Operands) -> dict[str, Rival]:
    first, second, extras = operands
    try:
        compiled = compiled_sum_relu(layer, problem)
        rivals: dict[str, Rival] = {COMPILED: lambda: compiled(first, second, extras.bias, extras.sums[0])}
        rivals[COMPILED]()
    except RuntimeError as error:  # such as a machine with no C compiler
        log.warning("%s has no fused rival, as Inductor failed: %s", layer.name, explain_failure(error))
        return {}
    if not layer.transposed:
        with contextlib.suppress(RuntimeError):  # cuDNN has no fused plan for some layers
            fused = Stock(layer, problem).cudnn_sum_relu(*operands)
            fused()
            rivals[FUSED_BY_CUDNN] = fused
    return rivals


class _Field:
    """Faltung's side. Policies that choose the same candidate share its check and its time."""

    def __init__(self, problem: Problem, operands: Operands, checker: Checker, watch: Stopwatch) -> None:
        self._problem, self._operands, self._checker, self._watch = problem, operands, checker, watch
        self.calls: dict[str, Callable[[], torch.Tensor]] = {}
        self.entries: dict[str, Entry] = {}

    def enter(self, policy: Policy) -> Entry:
        with self._watch("tuning"):
            plan = _plan(self._problem, policy)
        if plan.candidate.id not in self.entries:
            with self._watch("checking"):
                fault = self._checker.fault(plan)
                call = functools.partial(plan, *self._operands)
                peak = peak_workspace(call, self._problem)
            entry: Entry = {"winner": plan.candidate.id, "workspace": plan.candidate.workspace, "peak": peak}
            if fault:
                entry["wrong"] = fault
            self.calls[plan.candidate.id], self.entries[plan.candidate.id] = call, entry
        return self.entries[plan.candidate.id]

    def try_to_enter(self, policy: Policy) -> Entry:
        try:
            return self.enter(policy)
        except Exception as error:
            return {"failure": explain_failure(error)}


def measure(job: Job, watch: Stopwatch) -> Measurement:
    contest = job.contest
    problem = contest.problem(job.layer, job.layer_pass)
    with stock_at_its_best(problem.tf32), torch.no_grad():
        with watch("checking"):
            operands = random_operands(problem, seed=1)  # not the values that tuning checks with
        with watch("rivals' search"):
            rivals = _rivals(job, problem, operands)
            outputs = [rival() for rival in rivals.values()][:1]
        with watch("checking"):
            checker = Checker(problem, operands, outputs[0] if outputs and not contest.is_int8 else None)
            rival_peak = peak_workspace(next(iter(rivals.values())), problem) if rivals else None
        field = _Field(problem, operands, checker, watch)
        ours = field.enter(contest.policy)
        variants = {name: field.try_to_enter(policy) for name, policy in contest.variants}
        is_slow = watch.seconds["rivals' search"] > SLOW_CALL_SECONDS
        rounds = GPU_ROUNDS if problem.device.is_gpu else SLOW_CPU_ROUNDS if is_slow else CPU_ROUNDS
        with watch("timing"):
            timings = sample_interleaved([*field.calls.values(), *rivals.values()], problem.device, rounds)
    sampled = dict(zip([*field.calls, *rivals], timings, strict=True))
    times = {name: round(us, 2) for name, (us, _) in sampled.items()}
    for name, entry in field.entries.items():
        entry["us"] = times.pop(name)
    measurement: Measurement = {
        **ours,
        "flops": problem.flops,
        "bytes": least_bytes(problem),
        "rivals": times,
        "rival_peak": rival_peak,
    }
    if fused := {name: times.pop(name) for name in (COMPILED, FUSED_BY_CUDNN) if name in times}:
        measurement["fused"], times["fused PyTorch"] = fused, min(fused.values())
        sampled["fused PyTorch"] = min(sampled[name] for name in fused)
    measurement["intervals"] = {name: interval_of(sampled[name], sampled[ours["winner"]]) for name in times}
    if variants:
        measurement["variants"] = variants
    return measurement
