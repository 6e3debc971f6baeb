from dataclasses import replace
from unittest import mock

import pytest
import torch

from faltung.algorithms.base import Candidate, Extras, Runner, Unsupported
from faltung.algorithms.shared.finish import Finished, finish_attributes, raw_problem
from faltung.algorithms.shared.finish_pass import KernelPass, TorchPass
from faltung.algorithms.shared.staging import LayoutCopy, Staged, staged_problem, staging_bytes
from faltung.devices import describe
from faltung.problem import PASSES, Epilogue, TensorSpec
from support import reference
from support.compiling import recorded_launches
from support.harness import assert_right, place, random_call, random_tensor
from support.problems import GPUS, make_problem, spec


class Exact(Runner):
    """The reference as a raw runner, which insists on the layouts that it was built for."""

    def write(self, first, second, result, extras):
        for tensor, role in ((first, "first"), (second, "second"), (result, "result")):
            assert TensorSpec.of(tensor) == getattr(self.problem, role)
        result.copy_(reference.convolve(self.problem, first, second))


COPIES = [
    ((3, 72, 7, 7), "first", (3, 72, 7, 7), "last", torch.float16),
    ((3, 45, 14, 14), "first", (3, 48, 14, 14), "last", torch.bfloat16),
    ((3, 48, 4, 4, 4), "last", (3, 45, 4, 4, 4), "first", torch.float32),
    ((2, 3, 50), "last", (2, 16, 50), "last", torch.int8),
    ((5, 3, 3, 3), "first", (8, 8, 3, 3), "last", torch.float16),
    ((1, 1, 1, 3), "first", (8, 8, 1, 3), "last", torch.float16),
    ((8, 8, 3, 3), "last", (5, 3, 3, 3), "first", torch.float16),
    ((2, 5, 3, 4, 6), "view", (2, 5, 3, 4, 6), "last", torch.float64),
]


@pytest.mark.parametrize("kind", [KernelPass, TorchPass])
@pytest.mark.parametrize(("shape", "layout", "target_shape", "target_layout", "dtype"), COPIES)
def test_a_copy_crops_or_pads_with_zeros(shape, layout, target_shape, target_layout, dtype, kind, device):
    source_spec, target_spec = spec(shape, dtype, layout), spec(target_shape, dtype, target_layout)
    source = random_tensor(source_spec, device, torch.Generator().manual_seed(0))
    target, buffer = place(target_spec, device, 77)
    kind(source_spec, target_spec, Epilogue(), describe(device))(source, target)
    expected = torch.zeros_like(target)
    common = tuple(slice(min(sizes)) for sizes in zip(shape, target_shape, strict=True))
    expected[common] = source[common]
    assert torch.equal(target, expected)
    target.fill_(77)
    assert (buffer == 77).all()


@pytest.mark.parametrize("kind", PASSES)
@pytest.mark.parametrize(("layout", "multiple", "transposed"), [("first", 1, False), ("view", 8, True)])
def test_a_staged_runner_gives_the_problems_result(kind, layout, multiple, transposed):
    problem = make_problem(
        kind, (6, 5), 3, channels=3, filters=5, layout=layout, bias=True, transposed=transposed
    )
    staged = staged_problem(problem, "xwy", multiple)
    assert all(s.is_channels_last and s.shape[1] % multiple == 0 for s in (staged.x, staged.w, staged.y))
    assert staging_bytes(problem, staged) >= staged.x.nbytes + staged.w.nbytes + staged.y.nbytes
    first, second, extras = random_call(problem)
    result = Staged(problem, Finished(staged, Exact(raw_problem(staged))))(first, second, extras)
    assert_right(problem, Candidate("staged", 0, finish_attributes(problem)), first, second, extras, result)


def test_tensors_that_are_ready_are_not_copied():
    problem = make_problem("forward", (6, 5), 1, channels=8, filters=8, layout=("last", "first", "last"))
    assert staged_problem(problem, "xwy", 8) == problem
    assert staging_bytes(problem, problem) == 0


def test_groups_are_not_padded():
    with pytest.raises(Unsupported, match="groups"):
        staged_problem(make_problem("forward", (6,), 1, channels=6, filters=6, groups=2), "xwy", 8)


@pytest.mark.parametrize(("multiple", "copies_of_gradient"), [(1, 1), (8, 2)])
def test_two_gradients_share_one_copy_and_hold_no_other(multiple, copies_of_gradient):
    dgrad = make_problem("dgrad", (6, 5), 3, channels=3, filters=5, layout="first")
    wgrad = replace(dgrad, kind="wgrad")
    (gradient, w, _), (x, _, _) = random_call(dgrad), random_call(wgrad)
    extras, staged = Extras(shared_copies={}), staged_problem(wgrad, "xwy", multiple)
    with mock.patch.object(LayoutCopy, "fresh", autospec=True, side_effect=LayoutCopy.fresh) as fresh:
        Staged(dgrad, Exact(staged_problem(dgrad, "xwy")))(gradient, w, extras)
        result = Staged(wgrad, Exact(staged))(x, gradient, extras)
    assert sum(call.args[1] is gradient for call in fresh.call_args_list) == copies_of_gradient
    assert [copy for _, copy, _ in extras.shared_copies] == [staged.y]
    assert_right(wgrad, Candidate("staged", 0), x, gradient, extras, result)


@pytest.mark.host
@pytest.mark.parametrize(
    ("gpu", "size"), [("sm_80", (7, 7)), ("sm_90", (56, 56)), ("sm_100", (32800, 32800))]
)
def test_the_copy_compiles(gpu, size):
    source, target = (
        spec((2, 45, *size), torch.bfloat16, "first"),
        spec((2, 48, *size), torch.bfloat16, "last"),
    )
    with recorded_launches() as launches:
        LayoutCopy(source, target, GPUS[gpu])
    assert [bool(launch.binary().cubin) for launch in launches] == [True]
