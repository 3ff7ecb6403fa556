# Every target sets up .venv first, with the tested versions.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test quick lint format

install: .venv/installed

.venv/installed: pyproject.toml setup.py ci/constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --constraint ci/constraints.txt --editable '.[dev,prepare]'
	@# pip would compile on one core. A few packages ship files that do not compile.
	@$(BIN)/python -m compileall -qq -j 0 .venv/lib 2>/dev/null || true
	touch $@

demo: install
	$(BIN)/mm demo --output runs/demo

test: install
	ci/test.sh

quick: install
	ci/test.sh -m 'not slow'

lint: install
	ci/lint.sh

# Formats also when findings remain that ruff cannot fix; `make lint` reports those.
format: install
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
