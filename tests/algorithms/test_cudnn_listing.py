"""cuDNN lists and builds plans from a description of a GPU, so these tests need none."""

import contextvars
from dataclasses import replace

import pytest
import torch

from faltung.algorithms.base import Unsupported
from faltung.algorithms.cudnn import ALGORITHM, may_compile, plans
from faltung.algorithms.cudnn import candidate as candidate_module
from faltung.algorithms.cudnn.candidate import parse_id
from faltung.algorithms.cudnn.constants import Attr, BehaviorNote, HeurMode, Kind, NumericalNote
from faltung.algorithms.cudnn.graph import padding_after
from faltung.algorithms.cudnn.variants import Variant, variants
from faltung.problem import PASSES, ActivationStep, Epilogue, SumStep
from support.cudnn_model import forget, layer, listed, modelled
from support.problems import make_problem

pytestmark = pytest.mark.host

BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def cudnn():
    with modelled() as model:
        yield model


def variant_of(candidate):
    return parse_id(candidate.id)[0]


def with_residual(problem):
    return replace(problem, epilogue=Epilogue(BF16, steps=(SumStep(problem.y), ActivationStep("relu"))))


@pytest.mark.parametrize("kind", PASSES)
@pytest.mark.parametrize(
    "fields",
    [
        {"bias": True},
        {"layout": "first", "size": (500,), "dtype": torch.float32, "tf32": True},
        {"size": (8, 8, 8), "channels": 45, "stride": 2, "padding_after": 2, "flip": True},
    ],
)
def test_every_id_rebuilds_with_nothing_cached(kind, fields):
    even = {"padding_after": None} if kind == "wgrad" else {}  # cuDNN gets no uneven weight gradient
    problem = layer(kind, **fields | even)
    candidates = listed(problem)
    assert len({candidate.id for candidate in candidates}) == len(candidates) > 3
    for candidate in candidates[:: len(candidates) // 8 + 1]:
        forget()
        assert ALGORITHM.candidate(problem, candidate.id) == candidate


def test_a_plan_is_built_with_the_engine_and_knobs_of_its_name(cudnn):
    problem = layer("wgrad")
    names = [parse_id(candidate.id)[1] for candidate in listed(problem) if variant_of(candidate) == Variant()]
    assert any(name.knobs for name in names)
    for name in names:
        plan = plans.execution_plan(problem, name).descriptor
        (config,) = cudnn.attributes[plan.address][Attr.EXECUTION_PLAN_ENGINE_CONFIG]
        (engine,) = cudnn.attributes[config][Attr.ENGINECFG_ENGINE]
        choices = [
            cudnn.attributes[choice] for choice in cudnn.attributes[config][Attr.ENGINECFG_KNOB_CHOICES]
        ]
        knobs = tuple((*c[Attr.KNOB_CHOICE_KNOB_TYPE], *c[Attr.KNOB_CHOICE_KNOB_VALUE]) for c in choices)
        assert (*cudnn.attributes[engine][Attr.ENGINE_GLOBAL_INDEX], knobs) == name


@pytest.mark.parametrize("fields", [{}, {"bias": True}, {"layout": "first", "dtype": torch.float32}])
def test_a_new_size_builds_one_graph_and_one_plan_and_asks_no_heuristic(cudnn, fields):
    chosen = listed(layer(**fields), count=1)[0].id
    cudnn.finalized.clear()
    problem = layer(size=(57, 59), **fields)
    ALGORITHM.build(problem, ALGORITHM.candidate(problem, chosen))
    kinds = Kind.OPERATIONGRAPH, Kind.ENGINE, Kind.EXECUTION_PLAN, Kind.ENGINEHEUR
    assert [cudnn.finalized[kind] for kind in kinds] == [1, 1, 1, 0]


def test_old_plans_are_destroyed_unless_a_runner_holds_them(cudnn):
    candidate = listed(layer(), count=1)[0]
    runner = ALGORITHM.build(layer(), candidate)
    for size in range(60, 70 + plans.KEPT_PLANS):
        ALGORITHM.candidate(layer(size=(size, 56)), candidate.id)
    assert list(cudnn.kinds.values()).count(Kind.EXECUTION_PLAN) == plans.KEPT_PLANS + 1
    assert cudnn.kinds[runner.plan.descriptor.address] == Kind.EXECUTION_PLAN


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, Variant()),
        ({"bias": True}, Variant(fused=True)),
        ({"bias": True, "layout": "first"}, Variant(staged=True)),
        ({"bias": True, "layout": ("view", "first", "last")}, Variant(staged=True, fused=True)),
        ({"bias": True, "filters": 45}, Variant(padded=True)),
        ({"layout": "first", "dtype": torch.float32}, Variant()),
    ],
)
def test_the_first_candidate_is_the_best_guess(fields, expected):
    assert variant_of(listed(layer(**fields), count=1)[0]) == expected


def test_the_first_six_cover_a_second_variant():
    first_six = listed(layer(bias=True), count=6)
    assert {variant_of(candidate).fused for candidate in first_six} == {True, False}


def test_a_channels_first_matrix_product_starts_with_no_plan_that_transposes_inside_cudnn():
    problem = layer(kernel=1, layout="first")
    assert next(iter(variants(problem))) == Variant()
    for candidate in listed(problem, count=6):
        assert variant_of(candidate).staged or candidate.workspace < problem.x.nbytes


def test_notes_become_attributes():
    strict = listed(layer("wgrad", dtype=torch.float32, layout="first"))
    assert not any("tensor_core" in candidate.attributes for candidate in strict)
    assert {"deterministic" in candidate.attributes for candidate in strict} == {True, False}
    fast = listed(layer(dtype=torch.float32, tf32=True), count=1)[0]
    assert "tensor_core" in fast.attributes
    with pytest.raises(Unsupported, match="TF32"):
        ALGORITHM.candidate(layer(dtype=torch.float32), fast.id)


@pytest.mark.parametrize("keeps_nan", [True, False])
def test_a_fused_activation_is_listed_only_if_it_keeps_nan(keeps_nan, monkeypatch):
    monkeypatch.setattr(candidate_module, "keeps_nan", lambda p, _: keeps_nan or not p.epilogue.steps)
    first = listed(with_residual(layer()), count=1)[0]
    assert variant_of(first).fused == keeps_nan
    assert ("rounds_twice" in first.attributes) != keeps_nan


@pytest.mark.parametrize("attribute", [Attr.ENGINE_NUMERICAL_NOTE, Attr.ENGINE_BEHAVIOR_NOTE])
def test_notes_fail_closed(cudnn, attribute):
    candidate = listed(layer(), count=1)[0]
    assert "deterministic" in candidate.attributes
    forget()
    cudnn.extra_notes[attribute] = 40
    assert ALGORITHM.candidate(layer(), candidate.id).attributes == candidate.attributes - {"deterministic"}
    forget()
    cudnn.extra_notes[attribute] = None
    with pytest.raises(Unsupported, match="NOT_SUPPORTED"):
        ALGORITHM.candidate(layer(), candidate.id)
    with pytest.raises(Unsupported, match="NOT_SUPPORTED"):
        listed(layer())


@pytest.mark.parametrize(
    "note", [NumericalNote.DOWN_CONVERT_INPUTS, NumericalNote.REDUCED_PRECISION_REDUCTION]
)
def test_a_lossy_engine_is_refused_before_it_is_built(cudnn, note):
    cudnn.extra_notes[Attr.ENGINE_NUMERICAL_NOTE] = note
    with pytest.raises(Unsupported, match="lowers the precision"):
        listed(layer())
    assert not cudnn.finalized[Kind.EXECUTION_PLAN]


def test_a_plan_that_compiles_is_left_out_only_while_compiling_is_forbidden(cudnn):
    cudnn.extra_notes[Attr.ENGINE_BEHAVIOR_NOTE] = BehaviorNote.RUNTIME_COMPILATION
    name = next(iter(plans.suggested_plans(layer(), HeurMode.A)))

    def assert_left_out():
        may_compile.set(False)
        built = cudnn.finalized[Kind.EXECUTION_PLAN]
        with pytest.raises(Unsupported, match="no plan"):
            listed(layer())
        with pytest.raises(Unsupported, match="compiler"):
            ALGORITHM.candidate(layer(), f"cudnn:{name}")
        assert cudnn.finalized[Kind.EXECUTION_PLAN] == built

    contextvars.copy_context().run(assert_left_out)
    assert listed(layer(), count=1) == [ALGORITHM.candidate(layer(), f"cudnn:{name}")]
    contextvars.copy_context().run(assert_left_out)


def test_precompiled_plans_are_listed_while_compiling_is_forbidden():
    context = contextvars.copy_context()
    context.run(may_compile.set, False)
    assert context.run(listed, layer(), count=4) == listed(layer(), count=4)


def test_a_limit_of_zero_drops_the_bias_gradients_partial_sums():
    fitting = [c for c in listed(layer("wgrad", bias=True), limit=0) if c.workspace == 0]
    assert fitting and all(variant_of(candidate).lean for candidate in fitting)


@pytest.mark.parametrize(
    ("before", "after", "expected"), [(1, 1, 1), (0, 0, 0), (1, 0, 1), (2, 3, 3), (0, 1, 1)]
)
def test_padding_is_even_where_that_gives_the_same_size(before, after, expected):
    assert padding_after(layer(size=(16,), stride=2, padding=before, padding_after=after)) == (expected,)


@pytest.mark.parametrize(
    ("problem", "reason"),
    [
        (make_problem("forward", (8,), 3, device="cpu"), "needs a GPU"),
        (layer(padding=-1), "cropping"),
        (layer(batch=8192), "2 GiB"),
        (layer(dtype=torch.uint8), "int8"),
        (layer(dtype=torch.int8, out_dtype=torch.int32), "no int32"),
        (layer(dtype=torch.float64), "float64"),
        (layer("wgrad", padding=0, padding_after=1), "uneven padding"),
        (layer(dtype=torch.int8, epilogue=Epilogue(input_zero_point=True)), "zero point"),
    ],
)
def test_a_refusal_says_why(problem, reason):
    with pytest.raises(Unsupported, match=reason):
        listed(problem)


@pytest.mark.parametrize("details", ["", "eng", "fast+eng0", "eng9999", "eng0_k3.77", "eng0_k2"])
def test_a_bad_id_is_refused(details):
    with pytest.raises(Unsupported):
        ALGORITHM.candidate(layer(), f"cudnn:{details}")
