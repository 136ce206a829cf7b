PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install -qq --no-compile --constraint constraints.txt
# JAX's CUDA plugin is added where there is an NVIDIA driver. See docs/install.md for ROCm and for a site's own builds.
EXTRAS ?= dev$(if $(shell command -v nvidia-smi),$(shell echo ,)jax-cuda)

.PHONY: setup demo test test-quick lint gpu-check docs

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Twinring needs Python 3.11 or later: make PYTHON=python3.11 ...")'
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(INSTALL) pip
	$(INSTALL) --editable '.[$(EXTRAS)]'
	@# pip would do this on one core, and for much that is never imported. Some files are not meant to compile.
	@$(BIN)/python -m compileall -qq -j 0 -x '/(tests?|testing|transformers/models|pip|mypy|fontTools)/' $(VENV)/lib || true
	touch $@

demo: setup
	$(BIN)/python -m experiments.demo

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --num-workers 2
	$(BIN)/lint-imports

test: lint
	$(BIN)/python -m pytest --numprocesses 2 --dist loadgroup

test-quick: setup
	$(BIN)/python -m pytest --numprocesses 2 -m 'not slow'

# `make gpu-check PY=python` uses an environment that is already there, and installs nothing.
gpu-check: $(if $(PY),,setup)
	$(or $(PY),$(BIN)/python) -m experiments.gpu_check $(ARGS)

docs: setup
	$(BIN)/python -m common.config.reference > docs/config.md
