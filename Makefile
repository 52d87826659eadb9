# Any Python from 3.11 on that can make a virtual environment. The system's comes first, since
# every user can run it.
PYTHONS := /usr/bin/python3 python3 python3.14 python3.13 python3.12 python3.11 python
SUITS := -c 'import sys, ensurepip; sys.exit(sys.version_info < (3, 11))'
# For example: make test PYTHON=python3.14 VENV=.venv-3.14
VENV ?= .venv
BIN := $(VENV)/bin

# An environment is made anew if its Python has gone, or if PYTHON names another.
IDENTITY := -c 'import os, sys; print(os.path.realpath(sys.base_prefix), sys.version_info[:2])'
HAS := $(shell $(BIN)/python $(IDENTITY) 2>/dev/null)
WANTS := $(if $(PYTHON),$(shell $(PYTHON) $(IDENTITY) 2>/dev/null),$(HAS))
ifneq ($(or $(HAS),none),$(WANTS))
.PHONY: $(BIN)/pip
endif

.PHONY: run test test-fast test-postgresql check docs

# For example: make run ARGS="--port 8080 --site site.toml"
run: $(VENV)/has-requirements
	@exec $(BIN)/fairway up $(ARGS)

# For example: make test ARGS="-k array"
test: $(VENV)/has-requirements-dev
	@tests/install-system-packages
	@# It compiles against those packages. Without it, pytest leaves its tests out and says so.
	-@$(BIN)/pip install --quiet --disable-pip-version-check -r requirements-ldap.txt
	@# The tests start Fairway hundreds of times, and Python may have been told to cache nothing.
	@$(BIN)/python -m compileall -q portal scheduling nodes
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses=3 --dist=worksteal $(ARGS)
ifeq ($(filter-out --leave-nothing-out --both-setups,$(ARGS)),)  # Unless ARGS chooses tests.
	@$(MAKE) --no-print-directory test-postgresql ARGS=
endif

# The tests that run in one process. They need no root, no system package and no live site.
test-fast: $(VENV)/has-requirements-dev
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -m "not live and not slow" --numprocesses=2 --dist=worksteal $(ARGS)

# The scheduler reads and writes with different code on each database.
test-postgresql: $(VENV)/has-requirements-dev
	$(BIN)/python -m tests.support.with_postgresql $(BIN)/pytest -m "not live and not slow" \
		--numprocesses=2 --dist=worksteal tests/loop tests/compat tests/commands tests/simulation $(ARGS)

check: $(VENV)/has-requirements-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/has-requirements-dev
	$(BIN)/python -m tests.support.reference

$(BIN)/pip:
	@test -e $(VENV)/pyvenv.cfg || test -z "$$(ls -A $(VENV) 2>/dev/null)" || { \
		echo "$(VENV) is not a virtual environment: remove it, or choose another VENV" >&2; exit 1; }
	@for python in $(or $(PYTHON),$(PYTHONS)); do \
		if $$python $(SUITS) 2>/dev/null; then exec $$python -m venv --clear $(VENV); fi; done; \
	echo "Fairway needs Python 3.11 or later with venv (on Debian: python3-venv)," \
		"and tried $(or $(PYTHON),$(PYTHONS))" >&2; exit 1

$(VENV)/has-requirements: requirements.txt pyproject.toml $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check -r requirements.txt --editable .
	@touch $@

$(VENV)/has-requirements-dev: requirements-dev.txt $(VENV)/has-requirements
	$(BIN)/pip install --quiet --disable-pip-version-check --no-compile -r requirements-dev.txt
	@touch $@
