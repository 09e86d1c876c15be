PYTHON ?= python3
BIN := .venv/bin

.PHONY: quickstart test lint peers

quickstart: .venv/.base
	$(BIN)/jaxprefix train quickstart

test: lint
	$(BIN)/pytest -q -n 2

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The tools that the comparisons and benchmarks run beside. Tests that need one skip without it.
peers: .venv/.peers

.venv/.base: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e .
	touch $@

.venv/.test .venv/.peers: .venv/.%: .venv/.base
	$(BIN)/pip install -q -e '.[$*]'
	touch $@
