"""A release of PyTorch or Triton that lacks one of the private names."""

import ast
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import faltung
from faltung import compat
from faltung.errors import NoCandidateError
from faltung.policy import Policy
from faltung.selection.choice import nothing_serves
from faltung.selection.listing import Listing
from faltung.selection.store.records import Record
from support.problems import GPUS, make_problem

pytestmark = pytest.mark.host

SOURCE = Path(faltung.__file__).parent


def test_the_installed_releases_have_every_name():
    tables = compat.PYTORCH | compat.TRITON | compat.OPTIONAL
    assert [name for name in tables if compat._find(name) is None] == []


def test_without_a_name_of_pytorchs_its_twin_serves_or_stock_does_with_one_warning():
    script, names = (
        Path(__file__).parent / "scripts/without_private_names.py",
        compat.PYTORCH | compat.OPTIONAL,
    )
    environment = os.environ | {"PYTHONPATH": str(SOURCE.parent), "CUDA_VISIBLE_DEVICES": ""}
    output = subprocess.check_output([sys.executable, script, *names], env=environment, text=True)
    for name, seen in json.loads(output).items():
        assert seen["right"], name
        if names[name].twin or name in compat.OPTIONAL:
            assert (seen["calls"], seen["warnings"], seen["errors"]) == (9, [], [None, None]), name
        else:
            path, (warning,) = names[name].path.replace(":", "."), seen["warnings"]
            assert seen["calls"] == 0 and path in warning, name
            assert all(path in error and "workspace_limit" in error for error in seen["errors"]), name


@pytest.mark.parametrize("name", compat.TRITON)
def test_without_a_name_of_tritons_own_kernels_are_left_out_with_one_warning(name, monkeypatch, caplog):
    path = f"{compat.TRITON[name].path}_gone"
    monkeypatch.setitem(compat._NAMES, name, compat.Private(path))
    problem = make_problem("forward", (8, 8), 3, device=GPUS["sm_90"])
    compat.lacking.cache_clear()
    try:
        free = Listing(problem, Policy(deny=["cudnn"]))
        assert next(free.eligible()).id == "torch"
        forced = Listing(problem, Policy(force="implicit_gemm"))
        assert list(forced.eligible()) == []
    finally:
        compat.lacking.cache_clear()
    with pytest.raises(NoCandidateError, match=path.replace(":", ".")):
        raise nothing_serves(forced, Record(problem, {}))
    assert [path.replace(":", ".") in record.message for record in caplog.records] == [True]


def private_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            paths = [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            paths = [alias.name for alias in node.names]
        else:
            paths = [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
        for package, *parts in (path.partition("(")[0].split(".") for path in paths):
            is_private = any(part.startswith("_") and not part.startswith("__") for part in parts)
            if is_private and package in ("torch", "triton", "tl", "gl", "gluon", "Tensor"):
                yield ".".join((package, *parts))


def test_no_other_file_has_a_private_name():
    assert list(private_names(ast.parse("import torch._C; torch.cuda._sleep(1)"))) == [
        "torch._C",
        "torch.cuda._sleep",
    ]
    files = set(SOURCE.rglob("*.py")) - {SOURCE / "compat.py"}
    assert [name for file in files for name in private_names(ast.parse(file.read_text("utf-8")))] == []
