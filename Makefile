# Every target sets up .venv first, with the tested versions.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-all test-cuda test-windows quick lint format

install: .venv/installed

.venv/installed: pyproject.toml setup.py ci/constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --constraint ci/constraints.txt --editable '.[dev,prepare]'
	@# pip would compile on one core. A few packages ship files that do not compile.
	@$(BIN)/python -m compileall -qq -j 0 .venv/lib 2>/dev/null || true
	touch $@

# The newest torch's CUDA build. Every other package comes from .venv, through a .pth file.
PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
.venv-cuda/installed: ci/constraints-cuda.txt | .venv/installed
	$(BIN)/python -m venv --clear .venv-cuda
	.venv-cuda/bin/pip install --quiet --no-compile --constraint ci/constraints-cuda.txt torch
	@.venv-cuda/bin/python -m compileall -qq -j 0 .venv-cuda/lib 2>/dev/null || true
	echo "import site; site.addsitedir('$$($(BIN)/python $(PACKAGES))')" > "$$(.venv-cuda/bin/python $(PACKAGES))/others.pth"
	touch $@

demo: install
	$(BIN)/mm demo --output runs/demo

test: install
	ci/test.sh -m 'not exhaustive'

test-all: install
	ci/test.sh

test-cuda: install
	ci/cuda.sh $(ARGS)

test-windows: install
	ci/windows.sh $(ARGS)

quick: install
	ci/test.sh -m 'not slow and not exhaustive'

lint: install
	ci/lint.sh

# Formats also when findings remain that ruff cannot fix; `make lint` reports those.
format: install
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
