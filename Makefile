PYTHON ?= python3
BIN := .venv/bin
PYTHON_GPU ?= $(if $(wildcard .venv/installed),$(BIN)/python,$(PYTHON))
# pip would compile on one core, and the libraries' own tests too. A few of their files aren't Python 3.
COMPILE := $(BIN)/python -m compileall -qq -j 0 -x /tests/ .venv/lib plugins include/workloads || true

.PHONY: install demo manual test test-fast test-slow test-gpu test-oldest check

install: .venv/installed

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv

.venv/installed: requirements.txt requirements-dev.txt pyproject.toml | .venv/pyvenv.cfg
	$(BIN)/pip install --quiet --no-compile -r requirements.txt -r requirements-dev.txt
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --editable .
	$(COMPILE)
	touch $@

# benchfleet alone, with no framework and no test tool.
$(BIN)/benchfleet: | .venv/pyvenv.cfg
	$(BIN)/pip install --quiet --no-compile --constraint requirements.txt --editable .
	$(COMPILE)

demo: $(BIN)/benchfleet
	$(BIN)/benchfleet run demo

manual: install
	$(BIN)/mkdocs build --strict

# More processes than a small machine has cores, since the tests with servers mostly wait.
test: install
	$(BIN)/pytest --numprocesses 4 --dist loadgroup --no-loadscope-reorder $(if $(CI),--durations 20)

test-fast: install
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m "not heavy and not slow and not gpu"

test-slow: install
	$(BIN)/pytest -m "slow and not gpu"

# A GPU machine has its own PyTorch, and may have no network. So this installs nothing, and leaves out
# tests/conftest.py, whose fixtures import Airflow.
test-gpu:
	PYTHONPATH=$(CURDIR)/plugins$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON_GPU) -m pytest tests/gpu -m gpu --confcutdir=tests/gpu --numprocesses 4 --dist loadfile $(ARGS)

test-oldest: | .venv/pyvenv.cfg
	$(BIN)/python -m venv .venv-oldest
	.venv-oldest/bin/pip install --quiet --no-compile --editable . -r tests/requirements-oldest.txt
	.venv-oldest/bin/pytest tests/dag_factory tests/scheduler/test_campaigns.py

check: install manual
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
