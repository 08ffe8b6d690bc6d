PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: bench check test test-oldest test-newest lint docs figures tables

bench: $(VENV)/.installed
	$(BIN)/flatout bench $(ARGS)

check: lint
	$(BIN)/pytest -n 2 --dist loadfile -m quick $(ARGS)

test: $(VENV)/.installed-dev
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

# The two ends of what is supported, each in an environment of its own, with kernels compiled for
# every card. Triton 3.6's interpreter needs an older NumPy.
test-oldest: VERSIONS = "torch==2.11.*" "numpy<2.4"
test-newest: VERSIONS = --upgrade torch numpy
test-oldest test-newest: test-%:
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/pip install -q $(VERSIONS) -e ".[dev]"
	.venv-$*/bin/pytest -n 2 --dist loadfile --cards all $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.installed-dev
	$(BIN)/mkdocs build

# On a GPU: the tests, then every published figure. To resume a stopped run: make figures TESTS=
FIGURES ?= ../figures
TESTS ?= --tests
figures: $(VENV)/.installed-dev
	PYTEST_ADDOPTS="-n 2 --dist loadfile" $(BIN)/python benchmarks/measure.py $(FIGURES) $(TESTS)
	cp $(FIGURES)/*.json benchmarks/results

# The tables of docs/performance.md and the README's, and its chart, from benchmarks/results.
tables: $(VENV)/.installed-dev
	$(BIN)/python benchmarks/generate.py

# With no GPU, take the tested torch. A CPU build brings no Triton, so take the tested one of that
# too, with the NumPy that its interpreter needs.
$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	command -v nvidia-smi >/dev/null || { \
	  $(BIN)/pip install -q torch==2.13.0 && { $(BIN)/pip show -q triton 2>/dev/null || \
	  $(BIN)/pip install -q "triton==3.6.0; sys_platform == 'linux'" "numpy<2.4"; }; }
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/pip install -q -e ".[dev]"
	touch $@
