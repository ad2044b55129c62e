# Every target sets up what it needs. Python 3.11 or later and Git are enough; bench needs npm, test-real gh too.

PYTHON ?= $(shell for name in python3 python3.14 python3.13 python3.12 python3.11; do \
	$$name -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$name && break; done)
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint requirements.lock

.PHONY: test test-slow test-real test-lowest lint demo bench lock

# One worker more than there are cores, since the tests also wait.
PARALLEL := -n $$(($$(getconf _NPROCESSORS_ONLN) + 1))

test: .venv/.dev
	$(BIN)/pytest $(PARALLEL)

test-slow: .venv/.dev
	$(BIN)/pytest $(PARALLEL) -m slow

test-real: .venv/.dev .tools/.installed .tools/uv/bin/uv .tools/poetry/bin/poetry
	$(BIN)/pytest -m real

# The oldest release of each direct dependency that pyproject.toml allows and that has a wheel for this Python.
LOWEST := .tools/lowest
LOWEST_TESTS := tests/config tests/kernel/test_criteria.py tests/kernel/test_scope.py tests/notify \
	tests/observe/test_schedule.py tests/execution/local/test_process.py tests/execution/local/test_stall.py \
	tests/cli/test_usage.py tests/reporting/test_report.py
test-lowest: .tools/uv/bin/uv
	$< venv --quiet --clear --python $(PYTHON) $(LOWEST)
	$< pip install --quiet --python $(LOWEST) --only-binary :all: --resolution lowest-direct \
		--requirements pyproject.toml --extra notify
	$< pip install --quiet --python $(LOWEST) $$(grep -oE '^(hypothesis|jsonschema|pytest|trio)==[^ ]+' requirements.lock)
	$< pip install --quiet --python $(LOWEST) --no-deps --editable .
	$(LOWEST)/bin/buildbeat demo
	$(LOWEST)/bin/pytest -q -m 'not real' $(LOWEST_TESTS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: .venv/.installed
	$(BIN)/buildbeat demo

# `make bench BENCH="peer scale"` runs only those.
bench: .venv/.dev .tools/.installed
	@$(BIN)/python -m bench $(BENCH)

# One lock for every platform and Python version. Pins are kept; `make lock LOCK=--upgrade` moves them.
lock: .tools/uv/bin/uv
	$< pip compile pyproject.toml --quiet --all-extras --universal --python-version 3.11 \
		--no-annotate --custom-compile-command 'make lock' --output-file requirements.lock $(LOCK)

$(BIN)/pip:
	$(or $(PYTHON),$(error Python 3.11 or later was not found; name it with PYTHON=)) -m venv .venv

.venv/.installed: pyproject.toml requirements.lock | $(BIN)/pip
	$(INSTALL) hatchling editables
	$(INSTALL) --no-build-isolation --editable .
	touch $@

.venv/.dev: .venv/.installed
	$(INSTALL) --no-build-isolation --editable '.[all,dev]'
	touch $@

.tools/.installed: tests/real/package.json
	mkdir -p .tools
	cp $< .tools/package.json
	cd .tools && npm install --no-audit --no-fund --no-package-lock
	touch $@

.tools/uv/bin/uv:
	$(PYTHON) -m venv .tools/uv
	.tools/uv/bin/python -m pip install --quiet --disable-pip-version-check uv

.tools/poetry/bin/poetry:
	$(PYTHON) -m venv .tools/poetry
	.tools/poetry/bin/python -m pip install --quiet --disable-pip-version-check poetry
