PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install quickstart test test-servers lint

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

test: $(INSTALLED)
	$(BIN)/pytest

test-servers: $(INSTALLED)
	$(BIN)/pytest -m servers

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
