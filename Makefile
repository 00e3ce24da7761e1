# make study    run the study; pass options with ARGS="--preset full --out runs/full"
# make lab      open the notebooks in JupyterLab
# make notebooks  renew the outputs stored in the notebooks, from the recorded runs
# make quick    run the tests that take about two minutes together; ARGS goes to pytest
# make test     run all the tests
# make lint     check style, formatting, types, imports and C warnings
# make bench    time the plugin's look-up
#
# Each target first creates and fills the virtual environment if it has to. PYTHON chooses the
# interpreter that creates it, so give a second one its own: PYTHON=python3.12 VENV=/tmp/py312

PYTHON ?= python3
VENV ?= .venv
ARGS ?=

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
PYTEST := $(BIN)/python -m pytest --numprocesses=2 --dist=loadfile --no-loadscope-reorder
# The tests start hundreds of Pythons, and each would compile overlapse again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: study lab notebooks quick test lint bench

study: $(VENV)/.installed
	$(BIN)/overlapse run $(or $(ARGS),--preset quick)

lab: $(VENV)/.installed-lab
	$(BIN)/jupyter lab $(ARGS)

notebooks: $(VENV)/.installed
	$(BIN)/python tools/parameter_cells.py
	$(BIN)/python tools/render_notebooks.py $(ARGS)

quick: $(VENV)/.installed-dev
	$(PYTEST) -m "not slow and not gpu" $(ARGS)

test: $(VENV)/.installed-dev
	$(PYTEST) $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo
	$(CC) -std=c11 -Wall -Wextra -Werror -fsyntax-only lib/overlapse/plugin/csrc/*.c

bench: $(VENV)/.installed
	$(BIN)/python benchmarks/plugin_cost.py $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "overlapse needs Python 3.11 or later. Name one: make PYTHON=python3.12" >&2; exit 2; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing into $(VENV). The first time takes a few minutes."
	$(INSTALL) .
	@touch $@

$(VENV)/.installed-lab: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing into $(VENV). The first time takes a few minutes."
	$(INSTALL) '.[lab,modal]'
	@touch $@ $(VENV)/.installed

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing into $(VENV). The first time takes a few minutes."
	$(INSTALL) '.[dev]'
	@touch $@ $(VENV)/.installed $(VENV)/.installed-lab
