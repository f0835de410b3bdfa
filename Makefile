PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The release of PyTorch that the published results were measured with.
TORCH ?= torch==2.13.0

.PHONY: demo test test-fast lint scoreboard

demo: $(VENV)/installed-plot
	$(BIN)/python examples/demo.py

test: $(VENV)/installed-dev
	$(BIN)/python -m pytest -n 2

test-fast: $(VENV)/installed-dev
	$(BIN)/python -m pytest -n 2 -m "not slow"

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# For example: make scoreboard ARGS='HEAD~1 HEAD --tier full'
scoreboard: $(VENV)/installed-scoreboard
	$(BIN)/python benchmarks/scoreboard.py $(ARGS)

# Installs the package with the extra that the file is named after.
$(VENV)/installed-%: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet $(TORCH) --editable '.[$*]'
	touch $@
