# Every target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test quick lint browser

demo: .venv/.runtime
	$(BIN)/python examples/demo.py $(if $(filter 0 no false,$(SERVE)),--no-serve)

test: lint browser
	$(BIN)/pytest

quick: .venv/.dev
	$(BIN)/pytest -q -m "not slow"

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
	$(BIN)/pip install -q torch==2.13.0
	$(BIN)/pip install -q -e .
	touch $@

.venv/.dev: .venv/.runtime
	$(BIN)/pip install -q -e ".[dev]"
	touch $@
