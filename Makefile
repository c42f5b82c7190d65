# Every target sets up what it needs from python3 and pip alone.
UV := .tools/bin/uv
BIN := .venv/bin
# uv cannot see pyenv's interpreters unless they are active. The newest Python gets the newest JAX.
PYENV := $(shell pyenv versions --bare 2>/dev/null | sort -rV | paste -sd: -)
PYTHON ?= $(shell PYENV_VERSION=$(PYENV) $(UV) python find --system 3.13 2>/dev/null || command -v python3)

.PHONY: setup demo test test-slow test-hardware gpu-work lint

setup: .venv/.ready

demo: setup
	$(BIN)/python train.py

test: setup
	$(BIN)/pytest -n 2 -q

test-slow: setup
	$(BIN)/pytest -m slow

# After `.tools/bin/uv pip install "jax[cuda13]"`, or "jax[tpu]" with PLATFORM=tpu.
PLATFORM ?= cuda
test-hardware: setup
	JAX_PLATFORMS=$(PLATFORM),cpu $(BIN)/pytest -m "" tests/kernels --ignore tests/kernels/test_loss.py \
		--ignore tests/kernels/test_tuning.py \
		tests/training/test_step.py::test_a_whole_step_through_a_kernel_gives_the_xla_loss_and_gradients

# All the checks and benchmarks that need a GPU; docs/kernels.md lists the parts. It sets nothing up, so that it also
# works in a machine's own environment.
GPU_PYTHON ?= $(firstword $(wildcard $(BIN)/python) python3)
gpu-work:
	$(GPU_PYTHON) benchmarks/gpu_work.py $(PARTS) $(if $(OUT),--out "$(OUT)") \
		$(if $(MULTI30K),--multi30k "$(MULTI30K)") $(if $(FLAX),--flax "$(FLAX)")

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

$(UV):
	python3 -m venv .tools
	.tools/bin/pip install --quiet uv

# --inexact keeps a jax[cuda13] or jax[tpu] that was installed beside the project.
.venv/.ready: pyproject.toml uv.lock | $(UV)
	PYENV_VERSION=$(PYENV) $(UV) sync --locked --inexact --compile-bytecode --python $(PYTHON)
	touch $@
