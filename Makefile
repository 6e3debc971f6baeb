PYTHON ?= python3
WORKLOAD ?= resnet50
BIN := .venv/bin

OLDEST := .venv-oldest
# What touches PyTorch's private names, its dispatcher or its compiler.
INTERNALS := tests/test_compat.py tests/test_launch.py tests/api/test_enable.py tests/api/test_operators.py \
	tests/api/test_modes.py tests/api/test_inductor.py tests/api/test_switches.py tests/api/test_overflow.py \
	tests/fusion tests/norms/test_norm_channels_last.py tests/scatters/test_scatter_overrides.py

.PHONY: bench test test-oldest lint sanitize other-gpus

bench: .venv/.installed
	$(BIN)/faltung bench $(WORKLOAD)

test: .venv/.installed
	$(BIN)/pytest -q -m large
	$(BIN)/pytest -q -n auto -m "not large and not slow"

test-oldest: $(OLDEST)/.installed
	$(OLDEST)/bin/pytest -q -n auto $(INTERNALS)

sanitize: .venv/.installed
	$(BIN)/python benchmarks/sanitize.py

other-gpus: .venv/.installed
	$(BIN)/python benchmarks/other_gpus.py

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e ".[dev]"
	touch $@

$(OLDEST)/.installed: pyproject.toml
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/pip install -q -e . "torch==2.11.*" "numpy<2.4" hypothesis pytest pytest-xdist
	touch $@
