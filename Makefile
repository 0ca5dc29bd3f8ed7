PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: demo test lint

demo: $(VENV)/.installed
	$(BIN)/shardmr demo

test: $(VENV)/.installed
	$(BIN)/pytest -q -n 2 --dist worksteal

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile -r requirements-dev.txt -e .
	$(BIN)/pip install --quiet --no-deps dask-kubernetes==2026.3.0  # for the operator's schemas alone
	$(BIN)/python -m compileall -qq -j 0 shardmr $(VENV)/lib || true  # on every core; some packages ship files for newer Pythons
	touch $@
