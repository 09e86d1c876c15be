PYTHON ?= python3
BIN := .venv/bin
# uv installs several times as fast as pip, but does not read pip's settings. Behind a mirror that only pip knows:
# make test INSTALL='.venv/bin/pip install -q'
INSTALL ?= $(BIN)/uv pip install -q --python $(BIN)/python
# Nothing is byte-compiled at install, so Python must be able to keep what it compiles at the first import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: quickstart test test-long pytest lint bench bench-gpu peers

quickstart: .venv/.speech
	$(BIN)/jaxprefix train quickstart

test: lint pytest

FOR_TESTS := .venv/.test $(if $(filter Linux,$(shell uname)),.venv/.compiler)

pytest: $(FOR_TESTS)
	$(BIN)/pytest -q -n 2 --dist worksteal -m 'not long'

test-long: $(FOR_TESTS)
	$(BIN)/pytest -q -n 2 --dist worksteal -m long

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# An environment that exists is measured as it is, with no network.
bench: $(if $(wildcard $(BIN)/jaxprefix),,.venv/.speech)
	$(BIN)/python scripts/benchmarks/run.py

bench-gpu: $(if $(wildcard $(BIN)/jaxprefix),,.venv/.cuda)
	$(BIN)/python scripts/benchmarks/gpu.py

# The tools that the comparisons and benchmarks run beside. Tests that need one skip without it.
peers: .venv/.peers

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q uv

.venv/.speech .venv/.test .venv/.cuda: .venv/.%: pyproject.toml | $(BIN)/uv
	$(INSTALL) -e '.[$*]'
	touch $@

# XLA's compiler for GPUs, without CUDA's libraries. It is kept aside, or JAX would look for a GPU at every start.
.venv/.compiler: .venv/.test
	version=$$($(BIN)/python -c 'import jaxlib; print(jaxlib.__version__)') && \
	$(INSTALL) --no-deps --upgrade --target .venv/compiler jax-cuda12-plugin==$$version jax-cuda12-pjrt==$$version
	touch $@

# pip installs torch, so that its settings choose the build, such as one for CPUs. uv then keeps that build.
.venv/.peers: pyproject.toml .venv/.test
	$(BIN)/pip install -q --no-compile --no-deps $$(grep -o 'torch==[0-9.]*' pyproject.toml)
	$(INSTALL) -e '.[peers]'
	touch $@
