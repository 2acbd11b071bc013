PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
NEWEST := $(VENV)/newest-torch
OLDEST := $(VENV)/oldest-transformers
VLLM ?= 0.24.0 0.35.0 0.36.0
# Plugins are named, because the pinned huggingface_hub has one that the older release lacks.
PYTEST = OMP_NUM_THREADS=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(BIN)/python -m pytest -q -p xdist.plugin \
	-n logical --maxprocesses 8 --dist worksteal

# The environments are installed without bytecode, and keep that of the modules which they import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-oldest test-newest test-install test-vllm lint

demo: $(READY)
	$(BIN)/latentc demo

test: $(READY)
	$(PYTEST) -m "not slow"

test-all: $(OLDEST)/.ready
	$(PYTEST)
	PYTHONPATH=$(abspath $(OLDEST)) $(PYTEST) -m models

# The model tests once more, with the oldest supported transformers laid over the pinned one.
test-oldest: $(OLDEST)/.ready
	PYTHONPATH=$(abspath $(OLDEST)) $(PYTEST) -m "models and not slow and not once"

# A few tests in what a plain `pip install` brings today.
test-newest: BIN := $(NEWEST)/bin
test-newest: $(NEWEST)/.ready
	$(PYTEST) -m smoke $(shell grep -rl --include '*.py' mark.smoke tests)

test-install: $(READY)
	tests/install.sh $(abspath $(BIN))/python

# vLLM's own engine, on the CPU. Each release is laid over the pinned torch, without the packages that only a GPU needs.
test-vllm: $(VLLM:%=$(VENV)/vllm-%/.ready)
	set -e; for release in $(VLLM); do PYTHONPATH=$(abspath $(VENV))/vllm-$$release $(PYTEST) tests/vllm_plugin; done

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(READY): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile -r requirements-dev.txt -e .
	touch $@

$(OLDEST)/.ready: $(READY)
	$(BIN)/pip install --quiet --no-compile --upgrade --target $(OLDEST) transformers==5.17.0
	touch $@

$(VENV)/vllm-%/.ready: $(READY) requirements-vllm.txt
	$(BIN)/pip install --quiet --no-compile --upgrade --target $(@D) -r requirements-vllm.txt
	$(BIN)/pip install --quiet --no-compile --upgrade --target $(@D) --no-deps vllm==$* xgrammar==0.2.9
	touch $@

$(NEWEST)/.ready: pyproject.toml requirements-newest.txt
	$(PYTHON) -m venv $(NEWEST)
	$(NEWEST)/bin/pip install --quiet --no-compile --upgrade -r requirements-newest.txt -e .
	touch $@
