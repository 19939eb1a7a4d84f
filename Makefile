PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-slow check

install: .venv/installed

.venv/installed: requirements.txt requirements-dev.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --compile -r requirements.txt -r requirements-dev.txt
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --editable .
	$(BIN)/python -m compileall -q plugins include/workloads
	touch $@

demo: install
	$(BIN)/benchfleet run demo

test: install
	$(BIN)/pytest

test-slow: install
	$(BIN)/pytest -m slow

check: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
