# Every target installs what it needs: a venv here, and programs through scripts/need.
PYTHON ?= python3
VENV ?= .venv
export PYTHON
export PATH := $(abspath $(VENV))/bin:$(PATH)
PY := $(VENV)/bin/python

.PHONY: demo test test-slow lint spec prove test-long test-matrix night test-agents soak chaos chaos-quick mutate bench compiled

demo: compiled
	@scripts/need tmux git
	@$(PY) examples/demo.py

test: $(VENV)/.dev compiled
	@scripts/need tmux postgres dot git ps
	@# Collecting once caches the tests' bytecode, which each worker would otherwise compile.
	@PYTHONDONTWRITEBYTECODE= $(PY) -m pytest -q --collect-only >/dev/null || true
	$(PY) -m pytest -q -n 6 --dist worksteal

test-slow: $(VENV)/.dev compiled
	@scripts/need tmux postgres dot git ps
	$(PY) -m pytest -q -n 4 --dist worksteal -m "slow and not long and not prove"

lint: $(VENV)/.dev
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy
	$(VENV)/bin/lint-imports --no-cache

spec: $(VENV)/.installed
	$(PY) scripts/write_spec.py

prove: $(VENV)/.dev
	@scripts/need spin gcc
	$(PY) -m pytest -q -n 2 -m prove

test-long: $(VENV)/.dev compiled
	@scripts/need tmux postgres git ps
	$(PY) -m pytest -q -n 2 -m long

test-matrix: $(VENV)/.dev compiled
	@scripts/need tmux postgres dot git ps pgbouncer
	$(PY) -m tests.matrix $(ARGS)

night: $(VENV)/.dev
	@scripts/need npm ip git
	tests/lab/run -m tests.lab.night $(ARGS)

test-agents: $(VENV)/.dev
	@scripts/need tmux npm ip git
	$(PY) -m pip install -q claude-agent-sdk
	tests/lab/run -m pytest -q -n 5 --dist worksteal -m agents tests/lab

soak: $(VENV)/.dev
	@scripts/need tmux npm ip git
	tests/lab/run -m tests.lab.soak $(ARGS)

chaos: $(VENV)/.dev
	@scripts/need tmux postgres ip nft bindfs ps
	$(PY) -m tests.chaos $(ARGS)

chaos-quick: $(VENV)/.dev compiled
	@scripts/need tmux postgres ip nft bindfs ps
	$(PY) -m tests.chaos --quick $(ARGS)

mutate: $(VENV)/.dev
	$(PY) -m tests.mutation $(ARGS)

bench: $(VENV)/.dev
	@scripts/need postgres git
	$(PY) -m benchmarks $(ARGS)

# These start many processes, and each would compile the package where Python may not cache it.
compiled: $(VENV)/.installed
	@$(PY) -m compileall -q mam_fsm

$(VENV)/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11+ is needed: make PYTHON=python3.11")'
	@scripts/need venv
	$(PYTHON) -m venv $(VENV)
	$(PY) -m pip install -q -e .
	@touch $@

$(VENV)/.dev: $(VENV)/.installed
	$(PY) -m pip install -q -e '.[dev]'
	@touch $@
