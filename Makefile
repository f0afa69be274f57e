PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PACKAGES := core plugins/ddp plugins/fsdp1 plugins/fsdp2 plugins/zero
EDITABLE := $(addprefix -e ./,$(PACKAGES)) rich typer
SUITE := -m pytest -n auto --maxprocesses 8 --dist worksteal tests --pyargs anyshard.testing.conformance
# The oldest and the newest torch that the packages declare and that have been run.
TORCH_VERSIONS ?= 2.11.0 2.16.0
# Without cached bytecode, every rank of every test would compile the sources again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint bench test-torch-versions

demo: .venv/installed
	$(BIN)/python examples/demo.py $(if $(TEXT),--text '$(TEXT)')

test: .venv/installed-dev
	$(BIN)/python $(SUITE)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed-dev
	$(BIN)/python benchmarks/run.py $(ONLY)

test-torch-versions: .venv/installed
	$(PIP) uv
	set -e; for version in $(TORCH_VERSIONS); do \
	  $(BIN)/uv venv --quiet --allow-existing --seed --python $(BIN)/python .venv-$$version; \
	  $(BIN)/uv pip install --quiet --compile-bytecode --python .venv-$$version torch==$$version $(EDITABLE) -r requirements-dev.txt; \
	  .venv-$$version/bin/python $(SUITE); \
	done

# torch goes first, so that nothing else picks a version for it.
.venv/installed: constraints.txt $(addsuffix /pyproject.toml,$(PACKAGES))
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) torch
	$(PIP) $(EDITABLE)
	touch $@

.venv/installed-dev: .venv/installed requirements-dev.txt
	$(PIP) -r requirements-dev.txt
	touch $@
