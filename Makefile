PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
FUZZ_SECONDS ?= 600
PYTEST_ARGS ?= --numprocesses 3 --dist loadfile
SLOW_ARGS ?= --numprocesses 2 --dist loadfile

.PHONY: demo test test-slow test-frameworks lint fuzz draft clean

demo: $(VENV)/.base
	@$(BIN)/warp demo

# Tests start many processes, and each would compile the source where bytecode is not written.
test: $(VENV)/.dev
	$(BIN)/python -m compileall -q warp instant_connect interop
	$(BIN)/pytest -m 'not slow' $(PYTEST_ARGS)

test-slow: $(VENV)/.dev
	$(BIN)/pytest -m slow $(SLOW_ARGS)

# Pipecat and FastRTC are large and pin much, so each has a venv of its own.
test-frameworks: $(VENV)-pipecat/.ready $(VENV)-fastrtc/.ready
	$(VENV)-pipecat/bin/pytest tests/frameworks/test_pipecat.py
	$(VENV)-fastrtc/bin/pytest tests/frameworks/test_fastrtc.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 --package warp --cache-dir .mypy_cache/win32
	$(BIN)/lint-imports

fuzz: $(VENV)/.fuzz
	$(BIN)/python -m fuzz --seconds $(FUZZ_SECONDS) $(FUZZ_TARGETS)

# It needs Debian's ruby-kramdown-rfc2629, and no network once xml2rfc is installed.
draft: $(VENV)/.draft
	mkdir -p build
	KRAMDOWN_OFFLINE=1 kramdown-rfc drafts/draft-instant-connect.md >build/draft-instant-connect-00.xml
	$(BIN)/xml2rfc --no-network --strict --text --html build/draft-instant-connect-00.xml

clean:
	rm -rf $(VENV) $(VENV)-pipecat $(VENV)-fastrtc build dist

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable .
	@touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[dev]'
	@touch $@

$(VENV)-%/.ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --no-compile \
		--editable '.[$*,aiortc,audio]' fastapi hypothesis pytest pytest-asyncio pytest-timeout
	@touch $@

$(VENV)/.draft: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check xml2rfc
	@touch $@

$(VENV)/.fuzz: $(VENV)/.dev
	$(BIN)/python -m pip install --quiet --disable-pip-version-check atheris
	@touch $@
