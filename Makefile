PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
FUZZ_SECONDS ?= 600
PYTEST_ARGS ?= --numprocesses 3 --dist loadfile
SLOW_ARGS ?= --numprocesses 2 --dist loadfile

.PHONY: demo test test-slow lint fuzz clean

demo: $(VENV)/.base
	@$(BIN)/warp demo

# Tests start many processes, and each would compile the source where bytecode is not written.
test: $(VENV)/.dev
	$(BIN)/python -m compileall -q warp instant_connect interop
	$(BIN)/pytest -m 'not slow' $(PYTEST_ARGS)

test-slow: $(VENV)/.dev
	$(BIN)/pytest -m slow $(SLOW_ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

fuzz: $(VENV)/.fuzz
	$(BIN)/python -m fuzz --seconds $(FUZZ_SECONDS) $(FUZZ_TARGETS)

clean:
	rm -rf $(VENV) build dist

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable .
	@touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[dev]'
	@touch $@

$(VENV)/.fuzz: $(VENV)/.dev
	$(BIN)/python -m pip install --quiet --disable-pip-version-check atheris
	@touch $@
