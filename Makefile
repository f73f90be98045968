PYTHON ?= python3.11
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: install demo test test-fast lint bench

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/vistaray demo

test: install
	$(BIN)/pytest

# What needs no Ray.
test-fast: install
	$(BIN)/pytest tests/models tests/pipelines -m 'not slow'

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p vistaray
	$(BIN)/lint-imports

# DATA is a folder of the real sets: see docs/performance.md.
DATA ?= ../shared/data
bench: install
	$(BIN)/python -m benchmarks --data $(DATA) $(ONLY)
