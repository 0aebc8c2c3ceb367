# Every target sets up what it needs, in a virtual environment inside this folder.

# The interpreter that creates the environments.
PYTHON ?= python3
# The CUDA major version for test-gpu and gpu-report: 12 or 13.
CUDA ?= 12
# Extra arguments for the example, the benchmark or pytest.
ARGS ?=

BIN := .venv/bin
# These two would hold NumPy's BLAS to another processor's code.
TIMED := env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python
BUILD_FILES := pyproject.toml setup.py bundled-chainer.txt
# Enough to compile CUDA code on a machine with no driver.
NVRTC := cupy-cuda13x==14.2.0 'nvidia-cuda-nvrtc==13.0.*' 'nvidia-cuda-runtime==13.0.*'

.PHONY: help demo test test-all lint docs benchmark test-gpu gpu-report test-cuda test-stacks
# Two pips must not write to one environment at once.
.NOTPARALLEL:

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "make %-12s %s\n", $$1, $$2}' Makefile

demo: .venv/.has-examples ## Train a VAE on handwritten digits
	$(BIN)/python examples/vae.py $(ARGS)

test: .venv/.has-test ## Run the quick tests, which reach every family and layer
	$(BIN)/python -m pytest -n auto -m 'not exhaustive' $(ARGS)

test-all: .venv/.has-test ## Run the quick tests and the exhaustive grid
	$(BIN)/python -m pytest -n auto $(ARGS)

lint: .venv/.has-lint ## Check style, types and import layers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.has-docs ## Build the manual in docs/_build/html and run its examples
	$(BIN)/sphinx-build -q -W --keep-going -b html docs docs/_build/html
	$(BIN)/sphinx-build -W --keep-going -b doctest docs docs/_build/doctest

benchmark: .venv/.has-benchmarks ## Time chainprob beside Chainer, PyTorch and NumPyro
	$(TIMED) benchmarks/run.py $(ARGS)
ifeq ($(ARGS),)
	$(TIMED) benchmarks/sweep.py
	$(TIMED) benchmarks/training.py
	$(TIMED) benchmarks/posteriors.py
	$(TIMED) benchmarks/series.py
	$(TIMED) benchmarks/startup.py
endif

# The tests skip where there is no GPU, so first make sure that there is one.
test-gpu: .venv/.has-test .venv/.has-cuda$(CUDA) ## Run the GPU tests (CUDA=12 or CUDA=13)
	$(BIN)/python -c 'import chainer; chainer.get_device("@cupy:0").xp.zeros(1)'
	$(BIN)/python -m pytest -m gpu $(ARGS)

gpu-report: .venv/.has-test .venv/.has-benchmarks .venv/.has-cuda$(CUDA) ## Test and time a GPU in 9 minutes
	$(BIN)/python tools/gpu_report.py $(ARGS)

test-cuda: .venv-cuda/.ready ## Compile the CUDA kernels with NVRTC (needs no GPU)
	CHAINPROB_REQUIRE_NVRTC=1 .venv-cuda/bin/python -m pytest -m nvrtc tests/kernels $(ARGS)

test-stacks: ## Run the core tests on the oldest and newest Python and NumPy
	$(PYTHON) tools/run_on_stacks.py $(ARGS)

.venv/bin/pip .venv-cuda/bin/pip:
	$(PYTHON) -m venv $(@:/bin/pip=)

.venv/.has-%: $(BUILD_FILES) | .venv/bin/pip
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	@touch $@

# Apart from .venv, because a CuPy with no driver breaks chainer.testing.fix_random.
.venv-cuda/.ready: $(BUILD_FILES) Makefile | .venv-cuda/bin/pip
	.venv-cuda/bin/python -m pip install --quiet --editable '.[test]' $(NVRTC)
	@touch $@
