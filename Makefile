# Any Python from 3.11 on that can make a virtual environment.
PYTHON ?= $(shell for python in /usr/bin/python3 python3 python3.13 python3.12 python3.11; do \
	$$python -c 'import sys, ensurepip; sys.exit(sys.version_info < (3, 11))' 2>/dev/null \
	&& echo $$python && break; done)
BIN := .venv/bin

.PHONY: run test check docs

# For example: make run ARGS="--port 8080 --site site.toml"
run: .venv/has-requirements
	@exec $(BIN)/fairway up $(ARGS)

# For example: make test ARGS="-k p10"
test: .venv/has-requirements-dev
	@tests/install-system-packages
	@# It compiles against those packages. Without it, pytest leaves its tests out and says so.
	-@$(BIN)/pip install --quiet --disable-pip-version-check -r requirements-ldap.txt
	@# The tests start Fairway hundreds of times, and Python may have been told to cache nothing.
	@$(BIN)/python -m compileall -q portal scheduling nodes
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses=3 --dist=worksteal $(ARGS)

check: .venv/has-requirements-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/has-requirements-dev
	$(BIN)/python -m tests.support.reference

$(BIN)/pip:
	@test -n "$(PYTHON)" || { \
		echo "Fairway needs Python 3.11 or later with venv (on Debian: python3-venv)" >&2; exit 1; }
	$(PYTHON) -m venv .venv

.venv/has-requirements: requirements.txt pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check -r requirements.txt --editable .
	@touch $@

.venv/has-requirements-dev: requirements-dev.txt .venv/has-requirements
	$(BIN)/pip install --quiet --disable-pip-version-check --no-compile -r requirements-dev.txt
	@touch $@
