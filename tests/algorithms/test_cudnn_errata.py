"""Engines with known faults are neither listed nor built by id."""

import json
from dataclasses import replace

import pytest
import torch

from faltung.algorithms.base import Unsupported
from faltung.algorithms.cudnn import ALGORITHM, errata
from faltung.algorithms.cudnn.candidate import parse_id
from faltung.problem import ActivationStep, Epilogue, SumStep
from support.cudnn_model import layer, listed, modelled
from support.problems import GPUS

pytestmark = pytest.mark.host

SM_120 = {"device": replace(GPUS["sm_90"], capability=(12, 0))}
VOLUME = {"size": (8, 12, 12), "batch": 2, "channels": 32, "filters": 32}


@pytest.fixture(autouse=True)
def cudnn():
    with modelled() as model:
        yield model


@pytest.fixture
def errata_file(tmp_path, monkeypatch):
    def use(text):
        path = tmp_path / "errata.json"
        path.write_text(text if isinstance(text, str) else json.dumps({"version": 1, "rules": [text]}))
        monkeypatch.setenv(errata.VARIABLE, str(path))

    return use


def names(problem):
    return [parse_id(candidate.id)[1] for candidate in listed(problem)]


@pytest.mark.parametrize(
    ("kind", "fields", "engine", "version", "blocked"),
    [
        ("forward", SM_120, 58, 92300, True),
        ("forward", SM_120, 58, 92200, False),
        ("forward", {}, 58, 92400, False),
        ("forward", SM_120, 63, 92400, False),
        ("dgrad", SM_120, 63, 92400, True),
        ("wgrad", SM_120, 63, 92400, True),
        ("dgrad", VOLUME, 23, 92400, True),
        ("dgrad", {}, 23, 92400, False),
        ("forward", VOLUME, 23, 90800, True),
        ("forward", VOLUME, 23, 91400, True),
        ("forward", VOLUME, 23, 91500, False),
        ("forward", {}, 23, 91002, False),
        ("forward", {}, 5, 92300, False),
        ("forward", {}, 5, 92301, True),
        ("forward", {}, 5, 92400, False),
    ],
)
def test_pytorchs_errata_hold(cudnn, kind, fields, engine, version, blocked):
    cudnn.version = version
    problem = layer(kind, **fields)
    assert errata.is_blocked(problem, engine, ()) == blocked
    if blocked:
        assert engine not in [name.engine for name in names(problem)]
        with pytest.raises(Unsupported, match="known fault"):
            ALGORITHM.candidate(problem, f"cudnn:eng{engine}")


def test_the_file_blocks_an_engine_that_was_already_built(errata_file):
    before, first = names(layer()), listed(layer(), count=1)[0]
    errata_file({"rule_id": "any", "operation": "ConvFwd", "engine": before[0].engine})
    assert names(layer()) == [name for name in before if name.engine != before[0].engine]
    with pytest.raises(Unsupported, match="known fault"):
        ALGORITHM.candidate(layer(), first.id)


@pytest.mark.parametrize(
    ("fields", "blocked"),
    [
        ({}, True),
        ({"engine": 4}, False),
        ({"operation": "ConvBwdData"}, False),
        ({"cudnn_version_start": 91900, "cudnn_version_end": -1}, True),
        ({"cudnn_version_start": 91901}, False),
        ({"cudnn_version_end": 91900}, False),
        ({"knob": ["k2=4", "k13=0"]}, True),
        ({"knob": ["k2=4", "k13=1"]}, False),
        ({"knob": "k2=3"}, False),
        ({"input_shape": [1, 2, 3, 4], "shape_format": "NCHW"}, True),
    ],
)
def test_a_rule_matches_as_in_pytorch(cudnn, errata_file, fields, blocked):
    cudnn.version = 91900
    errata_file({"operation": "ConvFwd", "engine": 41} | fields)
    assert errata.is_blocked(layer(), 41, ((2, 4), (13, 0))) == blocked


def test_a_rule_names_a_fused_graph_by_all_its_nodes(errata_file):
    errata_file({"operation": "ConvFwd_MUL_ADD_ADD_RELU_FWD", "engine": 0})
    steps = (SumStep(layer().y, scaled=True), ActivationStep("relu"))
    assert errata.is_blocked(layer(epilogue=Epilogue(torch.bfloat16, steps=steps)), 0, ())
    assert not errata.is_blocked(layer(), 0, ())


def test_the_file_adds_to_pytorchs_errata(errata_file):
    errata_file({"operation": "ConvFwd", "engine": 0})
    assert errata.is_blocked(layer("dgrad", **VOLUME), 23, ())


@pytest.mark.parametrize("text", ["", "[]", '{"rules": [3]}', '{"rules": [{"engine": 1}]}'])
def test_a_malformed_file_rules_cudnn_out(errata_file, text):
    errata_file(text)
    with pytest.raises(Unsupported, match="is no errata file"):
        listed(layer())


def test_a_missing_file_is_reported(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv(errata.VARIABLE, str(tmp_path / "missing.json"))
    assert listed(layer(), count=1)
    assert "missing.json" in caplog.text
