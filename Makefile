PYTHON ?= python3
WORKLOAD ?= resnet50
BIN := .venv/bin

.PHONY: bench test lint

bench: .venv/.installed
	$(BIN)/faltung bench $(WORKLOAD)

test: .venv/.installed
	$(BIN)/pytest -q -m large
	$(BIN)/pytest -q -n auto -m "not large"

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e ".[dev]"
	touch $@
