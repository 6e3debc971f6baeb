"""Find the steps of a script that knows nothing of Faltung, and have the sides take turns at them."""

import os
import threading
from collections.abc import Callable
from typing import Any
from weakref import WeakSet, ref

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from faltung.bench.noise import FEWEST_SAMPLES
from faltung.calls import state
from faltung.comparison.fairness import lapse_warning
from faltung.comparison.judging import judge
from faltung.comparison.outermost import OutermostModules, outermost_module
from faltung.comparison.result import Comparison
from faltung.comparison.sides import Callers, Sides
from faltung.comparison.turns import Turns
from faltung.compat import hidden_from_dynamo
from faltung.selection import usage

_NO_STEPS = (
    "no step was repeated under Faltung. A step ends with an optimiser's step(), or is a call of a module"
    " with convolutions, in eval mode or without gradients. For any other loop, use faltung.compare(step)"
)


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _name_of(module: nn.Module) -> str:
    """`torch.compile` puts a module of its own round the user's."""
    children = list(module.children())
    is_wrapper = type(module).__name__ == "OptimizedModule" and len(children) == 1
    return f"the compiled {_name_of(children[0])}" if is_wrapper else type(module).__name__


class ScriptComparison:
    """The sides change only between steps: one side's backward pass can't follow the other's forward."""

    def __init__(
        self, steps: int | None, warn: Callable[[str], None], report: Callable[[Comparison], None]
    ) -> None:
        self.result: Comparison | None = None
        self.why_no_result = _NO_STEPS
        self._steps, self._warn, self._report = steps, warn, report
        self._callers, self._modules = Callers(), OutermostModules(self._around_call)
        self._optimizers: WeakSet[Optimizer] = WeakSet()
        self._source: ref[Any] | None = None  # the optimiser or module whose steps count
        self._turns: Turns | None = None
        self._step_name, self._pid, self._thread = "", os.getpid(), 0
        self._is_training = self._has_warned = self._is_over = False

    def start(self) -> None:
        usage.planning_listeners.append(self._note_caller)

        def after_step(optimizer: Optimizer, *_: object) -> None:
            if not torch.compiler.is_compiling():
                self._after_optimizer(optimizer)

        self._hook = register_optimizer_step_post_hook(after_step)

    def finish(self) -> None:
        """At the script's end."""
        if self._turns:
            advice = f"Give it more steps, or time fewer, as with --compare-steps {FEWEST_SAMPLES}."
            self._conclude(
                [f"The steps ended before the profile, {self._turns.steps_run} into the turns. {advice}"]
            )
        self._release()
        self._hook.remove()
        usage.planning_listeners.remove(self._note_caller)

    def _release(self) -> None:
        """The optimisers' hook stays, since PyTorch may be looping over its hooks."""
        self._is_over = True
        self._modules.release()

    def _note_caller(self) -> None:
        if self._is_over:
            return
        self._callers.note()
        if not (self._is_training or self._source):
            self._modules.note()

    def _open(self, source: object, step_name: str) -> None:
        if self._turns:
            self._turns.close()
            self._turns = None
        self._source, self._step_name, self._thread = ref(source), step_name, threading.get_ident()

    def _begin(self) -> None:
        if self._turns is None and (policy := state.enabled_policy()):
            self._turns = Turns(Sides(policy, self._callers), usage.calls_since([]), self._steps)
            if not self._has_warned and (warning := lapse_warning(policy, self._turns.device.type == "cuda")):
                self._has_warned = True
                self._warn(warning)
        if self._turns:
            self._turns.begin()

    def _conclude(self, notices: list[str]) -> None:
        assert self._turns
        turns, self._turns = self._turns, None
        turns.close()
        self.result = judge(turns, self._step_name, usage.effort.planning_seconds, notices)
        self._modules.release()
        self._report(self.result)

    def _counts(self, source: object) -> bool:
        return self._source is not None and self._source() is source and threading.get_ident() == self._thread

    @hidden_from_dynamo
    def _after_optimizer(self, optimizer: Optimizer) -> None:
        if self._is_over or os.getpid() != self._pid:
            return
        if _is_capturing():
            self._give_up_to_capture()
        elif optimizer not in self._optimizers:
            # Of several, as in a GAN, the last to take its first step ends a step of the job.
            self._optimizers.add(optimizer)
            self._is_training = True
            self._modules.release()
            self._open(optimizer, f"the time from one {type(optimizer).__name__}.step() to the next")
        elif self._counts(optimizer):
            if self._turns:
                self._turns.end()
            if self._turns and self._turns.is_done:
                self._conclude([])
                self._release()
            else:
                self._begin()

    def _give_up_to_capture(self) -> None:
        """Nothing may wait for the GPU now."""
        self.why_no_result = "the script captured a CUDA graph, which keeps one side's kernels"
        if self._turns:
            if state.enabled_policy() is None:
                self._warn(
                    "The script captured a CUDA graph in stock's turn, so that graph runs without Faltung."
                )
            self._turns.abandon()
            self._turns = None
        self._release()

    def _around_call(self, module: nn.Module, call: Callable[[], Any]) -> Any:
        may_train = module.training and torch.is_grad_enabled()
        if may_train or os.getpid() != self._pid or outermost_module() is not None:
            return call()
        if _is_capturing():
            self._give_up_to_capture()
            return call()
        if self._source is None and self._modules.is_the_main_one(module):
            self._open(module, f"a call of {_name_of(module)}")
        if self._counts(module):
            self._begin()
        if not (self._counts(module) and (turns := self._turns)):
            return call()
        try:
            result = call()
            turns.end()
        finally:
            turns.pause()
        if turns.is_done:
            self._conclude([])
        return result
