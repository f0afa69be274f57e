PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PACKAGES := core plugins/ddp plugins/fsdp1 plugins/fsdp2 plugins/zero
EDITABLE := $(addprefix -e ./,$(PACKAGES)) rich typer
PYTEST := -m pytest -n auto --maxprocesses 8 --dist worksteal
CONFORMANCE := anyshard.testing.conformance
SUITE := $(PYTEST) tests --pyargs $(CONFORMANCE)
# The oldest and the newest torch that the packages declare and that have been run.
TORCH_VERSIONS ?= 2.11.0 2.16.0
# Only its optimizers are used. The rest needs torchvision, so transformers must not find it.
TIMM := 'timm>=1.0.32,<1.1' --no-deps --upgrade --target
# Without cached bytecode, every rank of every test would compile the sources again.
unexport PYTHONDONTWRITEBYTECODE

SIMULATED := $(BIN)/python tools/simulated_gpu
GPU_SUITE := $(PYTEST) tests/test_gpu.py tests/test_races.py --pyargs $(CONFORMANCE)

.PHONY: demo demo-simulated-gpu test test-quick test-simulated-gpu test-simulated-gpu-slice
.PHONY: test-gpu gpu-wheels lint bench sweep test-torch-versions s3-server

demo: .venv/installed
	$(BIN)/python examples/demo.py $(if $(TEXT),--text '$(TEXT)')

test: .venv/installed-dev s3-server
	$(BIN)/python $(SUITE)

test-quick: .venv/installed-dev
	$(BIN)/python $(PYTEST) $(addprefix tests/test_,data.py format.py settings.py world.py) \
	  --pyargs $(addprefix $(CONFORMANCE).test_,step files whole_parameters)

sweep: .venv/installed-dev
	ANYSHARD_SWEEP=1 ANYSHARD_ORDERS=144 $(BIN)/python $(PYTEST) \
	  tests/test_call_orders.py tests/test_architectures.py tests/test_optimizer_sweep.py \
	  tests/test_export_architectures.py tests/test_diffusion_context.py

demo-simulated-gpu: .venv/installed
	$(SIMULATED) examples/demo.py --device cuda $(if $(TEXT),--text '$(TEXT)')

test-simulated-gpu: .venv/installed-dev
	$(SIMULATED) $(GPU_SUITE) tests/test_trainers_on_gpus.py tests/test_estimates_on_gpus.py \
	  tests/test_context_memory.py tests/test_device_memory.py \
	  tests/test_optimizer_classes.py::test_it_equals_one_process_on_every_engine_and_across_resumes

test-simulated-gpu-slice: .venv/installed-dev
	$(SIMULATED) $(GPU_SUITE).test_devices $(addprefix $(CONFORMANCE).test_,step step_on changing_runs background_saves) \
	  tests/test_estimates_on_gpus.py::test_one_case_of_each_engine tests/test_context_memory.py \
	  tests/test_device_memory.py $(CONFORMANCE).test_penalties::test_gradient_penalties_in_16_bits

# It installs nothing from an index, so it takes whichever Python has torch for the GPUs.
test-gpu:
	$(PYTHON) tools/real_gpu.py

# On a machine with a network: what a GPU machine without one may lack, for its GPU_PYTHON.
gpu-wheels: .venv/installed
	rm -f wheels/*.whl
	$(BIN)/python -m pip wheel --quiet --no-deps -c constraints.txt -w wheels deepspeed
	$(BIN)/python -m pip download --quiet -d wheels --only-binary :all: \
	  $(if $(GPU_PYTHON),--python-version $(GPU_PYTHON)) -r tools/gpu-requirements.txt

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed-dev s3-server
	$(BIN)/python benchmarks/run.py $(ONLY)

test-torch-versions: .venv/installed
	$(PIP) uv
	set -e; for version in $(TORCH_VERSIONS); do \
	  $(BIN)/uv venv --quiet --allow-existing --seed --python $(BIN)/python .venv-$$version; \
	  $(BIN)/uv pip install --quiet --compile-bytecode --python .venv-$$version torch==$$version $(EDITABLE) -r requirements-dev.txt; \
	  $(BIN)/uv pip install --quiet --python .venv-$$version $(TIMM) .venv-$$version/apart; \
	  .venv-$$version/bin/python $(SUITE); \
	done

# The tests of buckets start it. Without it they are skipped, or in CI fail.
s3-server: .venv/installed
	@if [ -x .venv/seaweedfs/bin/weed ]; then :; \
	elif command -v micromamba >/dev/null; then \
	  micromamba create --yes --quiet --prefix $(CURDIR)/.venv/seaweedfs --override-channels --channel conda-forge 'seaweedfs>=4.18'; \
	else echo 'No micromamba to install SeaweedFS with: what needs an S3 server will be skipped.'; fi

# torch goes first, so that nothing else picks a version for it.
.venv/installed: constraints.txt $(addsuffix /pyproject.toml,$(PACKAGES))
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) torch
	$(PIP) $(EDITABLE)
	touch $@

.venv/installed-dev: .venv/installed requirements-dev.txt
	$(PIP) -r requirements-dev.txt
	$(PIP) $(TIMM) .venv/apart
	touch $@
