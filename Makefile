# Every target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
# MindSpore's tests show that it needs no torch, so it has an environment of its own.
MINDSPORE := .venv/mindspore
# Compiling every installed module would take longer than all the rest, so each is compiled at its first import.
INSTALL := install -q --no-compile
# Container images often set this, and then every process that a test starts compiles torch again.
unexport PYTHONDONTWRITEBYTECODE
# One thread each, or the workers' OpenMP teams spin against each other.
PYTEST := OMP_NUM_THREADS=1 PYTHONPATH=$(CURDIR)
WORKERS ?= 2

.PHONY: demo test test-pytorch test-mindspore quick lint browser

demo: .venv/.runtime
	$(BIN)/python examples/demo.py $(if $(filter 0 no false,$(SERVE)),--no-serve)

test:
	$(MAKE) -j3 lint browser $(MINDSPORE)/.ready
	$(MAKE) -j2 test-pytorch test-mindspore

test-pytorch: .venv/.dev
	$(PYTEST) $(BIN)/pytest -n $(WORKERS) --dist loadfile

test-mindspore: $(MINDSPORE)/.ready
	$(PYTEST) $(MINDSPORE)/bin/pytest -q tests/ms

quick: .venv/.dev
	$(PYTEST) $(BIN)/pytest -q -n $(WORKERS) --dist loadfile -m "not slow"

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

browser:
	@command -v chromium || command -v chromium-browser \
		|| { [ "$$(id -u)" = 0 ] && apt-get update -qq && apt-get install -y -qq chromium > /dev/null; } \
		|| echo "The browser tests need Chromium on PATH: sudo apt-get install chromium (or your system's package)."

# torch comes first and pinned, so that no other package chooses its build.
.venv/.runtime: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip $(INSTALL) torch==2.13.0
	$(BIN)/pip $(INSTALL) -e .
	touch $@

.venv/.dev: .venv/.runtime
	$(BIN)/pip $(INSTALL) -e ".[dev]"
	touch $@

$(MINDSPORE)/.ready: .venv/.runtime
	test -x $(MINDSPORE)/bin/pip || $(PYTHON) -m venv $(MINDSPORE)
	$(MINDSPORE)/bin/pip $(INSTALL) -e ".[mindspore,online]" mindspore==2.10.0 hypothesis pytest
	touch $@
