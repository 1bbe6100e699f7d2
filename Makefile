# Each target but benchmark-gpu makes its own virtual environment, with uv if that is installed and pip if not.

PYTHON ?= python3
TORCH ?= torch==2.13.0
# JAX's CUDA 13 build needs driver 580 and compute capability 7.5, on every GPU.
JAX ?= $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null \
	| awk -F, '/^[0-9]/ {n++; old += $$1 + 0 < 580 || $$2 + 0 < 7.5} \
		END {print !n ? "jax" : old ? "jax[cuda12]" : "jax[cuda13]"}')
ARGS ?=
# Where Debian's dataset-fashion-mnist puts it.
FASHION_MNIST ?= /usr/share/datasets/fashion-mnist

uv := $(shell command -v uv)
venv = $(if $(uv),uv venv -q --seed --allow-existing -p "$$(command -v $(PYTHON))",$(PYTHON) -m venv)
install = $(if $(uv),uv pip install -p $(1)/bin/python,$(1)/bin/pip install) -q

.PHONY: example test test-quick test-integration lint docs benchmark benchmark-gpu soak
.PRECIOUS: .venv-%/ready

# A batch of either set of images is over 1 MiB, so it is staged.
images = $(if $(wildcard $(FASHION_MNIST)),--data_dir="$(FASHION_MNIST)",--digit_size=24)
example: .venv-examples/ready
	.venv-examples/bin/python examples/train_classifier.py $(images) --batch_size=2048 --steps=600 $(ARGS)

test: .venv-test/ready
	.venv-test/bin/python -m pytest -q -n 2 $(ARGS)

test-quick: .venv-test/ready
	.venv-test/bin/python -m pytest -q -n 2 -m "not subprocess" $(ARGS)

# Needs Fashion-MNIST: Debian's dataset-fashion-mnist, or its directory in FASHION_MNIST.
test-integration: .venv-integration/ready
	.venv-integration/bin/python -m pytest -q -n 2 tests/integration $(ARGS)

lint: .venv-dev/ready
	.venv-dev/bin/ruff check .
	.venv-dev/bin/ruff format --check .
	.venv-dev/bin/mypy
	.venv-dev/bin/lint-imports

docs: .venv-dev/ready
	.venv-dev/bin/mkdocs build --strict

benchmark: .venv-benchmark/ready
	.venv-benchmark/bin/python -m benchmarks $(ARGS)

# In the environment that is active, which needs a GPU build of jax, flax and optax.
benchmark-gpu:
	$(PYTHON) -m benchmarks --gpu $(ARGS)

# With an arena for each thread, glibc keeps freed memory, which would pass for a leak.
soak: .venv-benchmark/ready
	MALLOC_ARENA_MAX=1 .venv-benchmark/bin/python -m benchmarks.soak $(ARGS)

# torch goes first and through pip, so that a CPU build in pip's own settings is found.
.venv-%/ready: pyproject.toml
	$(venv) .venv-$*
	$(if $(filter $*,integration benchmark),.venv-$*/bin/pip install -q --no-compile "$(TORCH)")
	$(call install,.venv-$*) -e ".[$*]" $(if $(filter $*,examples benchmark test),"$(JAX)")
	touch $@
