# Each target sets up what it needs in .venv. It takes only Python 3.11 or newer, make and a C compiler.

PYTHON ?= $(firstword $(foreach name,python3 python3.13 python3.12 python3.11 python3.14 python,\
	$(shell $(name) -c 'import sys; print("$(name)" * (sys.version_info >= (3, 11)))' 2>/dev/null)))
VENV ?= .venv
BIN = $(VENV)/bin
PIP = $(BIN)/python -m pip --quiet --disable-pip-version-check
SOURCES = pyproject.toml setup.py $(shell find src/fleetfit -name __pycache__ -prune -o -print)

.PHONY: plan install browser test lint generated benchmark

plan: install
	@$(BIN)/fleetfit plan $(ARGS)

install: $(VENV)/installed

# The report's tests need Chromium. Without it they skip, or in CI fail.
browser:
	@.ci/install-chromium || echo "Chromium could not be installed." >&2

# A file stays on one worker, so that what its tests share is computed once.
test: install browser $(VENV)/tools
	PYTHONPATH=tests $(BIN)/python -m pytest -q -n auto --dist loadfile --no-loadscope-reorder -p slow_first $(ARGS)

lint: install $(VENV)/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Rewrites docs/settings.md, and records additions to the public interface. It refuses a removal or a change.
generated: install
	$(BIN)/python docs/write_settings.py
	$(BIN)/python tests/public_interface.py $(ARGS)

benchmark: install
	$(BIN)/python benchmarks/speed.py $(ARGS)

$(BIN)/python:
	@test -n "$(PYTHON)" || { echo "fleetfit needs Python 3.11 or newer on PATH." >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)

# Not editable: only an installed copy has the compiled engine. The wheel is kept for .ci/check-wheel.
$(VENV)/installed: $(SOURCES) | $(BIN)/python
	@echo "Compiling and installing fleetfit into $(VENV); this takes a few minutes." >&2
	@rm -rf $(VENV)/wheel
	@$(PIP) wheel --no-deps --wheel-dir $(VENV)/wheel .
	@$(PIP) uninstall --yes --quiet fleetfit
	@$(PIP) install $(VENV)/wheel/*.whl
	@touch $@

$(VENV)/tools: pyproject.toml | $(BIN)/python
	@$(BIN)/python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]["dev"], sep="\n")' > $@.txt
	@$(PIP) install -r $@.txt
	@touch $@
