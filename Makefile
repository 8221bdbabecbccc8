PYTHON ?= python3
BIN := .venv/bin
DATA ?= data
RESULTS ?= gpu-results.json
INSTALLED := .venv/.installed

.PHONY: install quickstart test test-slow bench gpu reference lint

install: $(INSTALLED)

$(INSTALLED): pyproject.toml infra/constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint infra/constraints.txt --editable '.[dev]'
	touch $@

quickstart: $(INSTALLED)
	@mkdir -p data
	$(BIN)/python jobs/python_help.py > data/python-help.txt
	$(BIN)/samestep run jobs/quickstart.yaml > /dev/null
	@$(BIN)/python jobs/fill_masks.py runs/quickstart
	@echo "The run is in runs/quickstart. To see it in MLflow: $(BIN)/samestep ui"

# Two files at a time, each on one thread.
test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

test-slow: $(INSTALLED)
	$(BIN)/pytest -m slow

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks.against_trainer $(DATA) $(CASES)

# This creates no .venv, since a GPU's machine often has a torch that suits it already.
gpu: PYTHON = $(or $(wildcard $(BIN)/python),python3)
gpu:
	$(PYTHON) -m tests.gpu --data $(DATA) --results $(RESULTS) $(CHECKS)

reference: $(INSTALLED)
	$(BIN)/python -m orchestrator.reference

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
