PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
OLDEST := $(VENV)/oldest-transformers

.PHONY: demo test test-oldest lint

demo: $(READY)
	$(BIN)/python -m latentc.demo

test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n logical --maxprocesses 8 --dist worksteal

# The model tests once more, with the oldest supported transformers laid over the pinned one.
test-oldest: $(OLDEST)/.ready
	OMP_NUM_THREADS=1 PYTHONPATH=$(abspath $(OLDEST)) $(BIN)/python -m pytest -q -n logical --maxprocesses 8 --dist worksteal -m models

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(READY): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -r requirements-dev.txt -e .
	touch $@

$(OLDEST)/.ready: $(READY)
	$(BIN)/pip install --quiet --upgrade --target $(OLDEST) transformers==5.17.0
	touch $@
