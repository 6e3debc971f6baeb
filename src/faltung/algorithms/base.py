"""The protocol between selection and the algorithms."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from faltung.devices import allocator
from faltung.problem import Problem, TensorSpec


class Unsupported(Exception):
    """An algorithm or candidate can't serve a problem. Users read the message as the reason."""


@dataclass(frozen=True)
class Candidate:
    """One way to run one problem."""

    # "algorithm" or "algorithm:details", without spaces or commas. It names no batch or image size,
    # so that it also rebuilds for a nearby problem.
    id: str
    # The most bytes that a call requests beyond its results. None where there is no tested bound.
    workspace: int | None
    attributes: frozenset[str] = frozenset()
    # Attributes that it may or may not have. They fail `require` and match `deny`.
    unknown: frozenset[str] = frozenset()
    # Under this id it runs with the same bits and workspace however its tensors are aligned.
    any_alignment: bool = False
    # The candidate that a wrapper such as `split` hands its parts to.
    inner: Candidate | None = None

    @property
    def algorithm(self) -> str:
        return self.id.partition(":")[0]


class Extras(NamedTuple):
    """A call's values beside its two operands. Per-channel tensors are 1D, dense, and in any alignment."""

    bias: Tensor | None = None
    bias_grad: Tensor | None = None  # written by a problem with `bias_grad`; it has the result's dtype
    scale: float | Tensor = 1.0  # per channel: float32, or float64 for float64 operands
    sums: tuple[Tensor, ...] = ()
    sum_scales: tuple[float, ...] = ()  # one for each of `sums`
    input_zero_point: int = 0
    weight_zero_point: int | Tensor = 0  # per channel of the result: int32
    output_zero_point: int = 0
    # One dictionary given to both gradients of a layer lets them share a layout copy.
    shared_copies: dict[tuple[int, TensorSpec, bool], Tensor] | None = None


NO_EXTRAS = Extras()
_NO_POST_OPS = NO_EXTRAS[2:-1]


def quick_extras(bias: Tensor | None, bias_grad: Tensor | None, shared_copies: Any) -> Extras:
    """For calls without post-ops. Extras' own constructor takes three times as long."""
    return tuple.__new__(Extras, (bias, bias_grad, *_NO_POST_OPS, shared_copies))


class Runner(ABC):
    """A built candidate. It keeps no tensors between calls, and any thread may call it.

    The caller makes the problem's device current, and turns autograd and autocast off. A call uses the
    current stream and never waits for the device, so a CUDA graph can capture it.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        result = problem.result
        self._allocate = allocator(result.shape, result.strides, result.dtype, problem.device)

    def __call__(self, first: Tensor, second: Tensor, extras: Extras = NO_EXTRAS) -> Tensor:
        result = self._allocate()
        self.write(first, second, result, extras)
        return result

    @abstractmethod
    def write(self, first: Tensor, second: Tensor, result: Tensor, extras: Extras) -> None:
        """Write every element of `result`, which may be a view, and nothing around it."""


class Algorithm(Protocol):
    name: str

    def candidates(self, problem: Problem, limit: int | None) -> Iterator[Candidate]:
        """Yield candidates lazily, the best guess first, or raise `Unsupported`.

        The order depends on the arguments and library versions alone. `limit` is the workspace limit, for
        algorithms that size their tiles to it. Candidates above it may be listed: selection filters.
        """

    def candidate(self, problem: Problem, candidate_id: str) -> Candidate:
        """Rebuild a candidate from its id, or raise `Unsupported`."""

    def build(self, problem: Problem, candidate: Candidate) -> Runner:
        """Return at once: kernels compile in the background, and the first call waits for them."""
