import dataclasses
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from faltung import algorithms, policy
from faltung.policy import Policy, parse_bytes, policy_from_environment

pytestmark = pytest.mark.host


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        (0, 0),
        ("0", 0),
        ("64MiB", 2**26),
        (" 1.5 gib ", 3 * 2**29),
        ("2kB", 2000),
        ("8M", 2**23),
        (1e6, 10**6),
    ],
)
def test_sizes(size, expected):
    assert parse_bytes(size) == Policy(workspace_limit=size).workspace_limit == expected


@pytest.mark.parametrize(
    ("field", "value", "mention"),
    [
        *[
            ("workspace_limit", bad, repr(bad))
            for bad in (-1, "-1", "lots", "3 MiBs", 0.5, True, float("inf"))
        ],
        ("deterministic", "perhaps", "perhaps"),
        ("batch_invariant", None, "None"),
        ("search", "measured", "did you mean 'measure'"),
        ("tune_budget", -1, "-1"),
        ("tune_budget", float("nan"), "nan"),
        ("allow", [], "empty"),
        ("allow", [3], "3"),
        ("deny", ["cudn"], "did you mean 'cudnn'"),
        ("deny", ["magic:1"], "magic"),
        ("require", ["gemm"], "gemm"),
        ("force", "tensor_core", "tensor_core"),
        ("force", "gemm,fft", "gemm,fft"),
        ("force", ["gemm"], "gemm"),
        ("force", {"backward": "gemm"}, "backward"),
        ("force", "wgrad=gemm,wgrad=fft", "twice"),
        ("plans", "", "empty"),
        ("cache_dir", 7, "int"),
    ],
)
def test_a_bad_value_is_named_with_its_field(field, value, mention):
    with pytest.raises((TypeError, ValueError)) as caught:
        Policy(**{field: value})
    assert str(caught.value).startswith(f"{field}: ")
    assert mention in str(caught.value)


def test_equal_demands_make_equal_keys():
    typed = Policy(allow=["gemm", "fft"], force={"wgrad": "gemm", "forward": "fft"}, plans=Path("p.json"))
    text = Policy(allow="fft, gemm", force="forward=fft,wgrad=gemm", plans="./p.json")
    assert len({typed, text, dataclasses.replace(typed), pickle.loads(pickle.dumps(typed))}) == 1
    assert [typed.forced(name) for name in ("forward", "dgrad", "wgrad")] == ["fft", None, "gemm"]
    assert Policy(force="cudnn:engine=3").forced("dgrad") == "cudnn:engine=3"
    with pytest.raises(dataclasses.FrozenInstanceError):
        typed.search = "stored"


def test_batch_invariance_implies_determinism():
    assert Policy(batch_invariant=True).deterministic is True


def test_every_field_has_a_variable_and_keywords_win(monkeypatch, tmp_path):
    values = {
        "norms": ("0", False),
        "fuse": ("on", True),
        "channels_last": ("true", True),
        "workspace_limit": ("1KiB", 1024),
        "deterministic": ("yes", True),
        "batch_invariant": ("1", True),
        "search": ("stored", "stored"),
        "tune_budget": ("2.5", 2.5),
        "allow": ("gemm,direct", ("direct", "gemm")),
        "deny": ("spreads_nan", ("spreads_nan",)),
        "require": ("direct", ("direct",)),
        "force": ("wgrad=gemm", (("wgrad", "gemm"),)),
        "tf32": ("OFF", False),
        "plans": (str(tmp_path / "p"), str(tmp_path / "p")),
        "cache_dir": (str(tmp_path), str(tmp_path)),
    }
    for name, (text, _) in values.items():
        monkeypatch.setenv(f"FALTUNG_{name.upper()}", text)
    assert vars(policy_from_environment()) == {name: value for name, (_, value) in values.items()}
    assert policy_from_environment(workspace_limit=None).workspace_limit is None


def test_bad_variables_and_keywords_are_named(monkeypatch):
    monkeypatch.setenv("FALTUNG_TF32", "")
    assert policy_from_environment().tf32 is None
    with pytest.raises(TypeError, match="did you mean 'workspace_limit'"):
        policy_from_environment(workspace_limt=0)
    monkeypatch.setenv("FALTUNG_SEARCH", "quick")
    with pytest.raises(ValueError, match="FALTUNG_SEARCH: 'quick'"):
        policy_from_environment()


def test_a_misspelt_variable_gets_one_warning_with_the_likely_name(monkeypatch, caplog):
    monkeypatch.setattr(policy, "reported_variables", set())
    for name in ("DETERMINSTIC", "NOTEBOOK", "REPLAY", "ENABLE", "TF32"):
        monkeypatch.setenv(f"FALTUNG_{name}", "0")
    assert policy_from_environment() == policy_from_environment()
    misspelt, unknown = caplog.messages
    assert misspelt.endswith("'FALTUNG_DETERMINSTIC'; did you mean FALTUNG_DETERMINISTIC?")
    assert unknown.endswith("'FALTUNG_NOTEBOOK'")


def test_it_knows_every_algorithm_without_importing_torch():
    assert set(policy.ALGORITHMS) == set(algorithms.NAMES)
    code = "import sys, faltung.policy; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=Path(policy.__file__).parents[1]).returncode == 0
