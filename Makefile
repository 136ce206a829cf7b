PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CONSTRAINTS ?= constraints.txt
INSTALL := $(BIN)/python -m pip install -qq --no-compile --constraint $(CONSTRAINTS)
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist loadgroup
APART := thorough or gpu_compiler or mock_cuda or peers or rehearsal or cluster or fresh_install or oldest_install
# The tests with a marker. Only the files that name it are collected, since the others' imports are slow.
marked = -m $(1) $(sort $(shell grep -rlE --include='test_*.py' 'mark\.$(1)' tests))
MYPY_WORKERS := --num-workers 2
PEERS := .venv-peers
# JAX's CUDA plugin is added where there is an NVIDIA driver. See docs/install.md for ROCm and for a site's own builds.
EXTRAS ?= dev$(if $(shell command -v nvidia-smi),$(shell echo ,)jax-cuda)

.PHONY: setup demo lint test gpu-compiler peers gpu-check docs
.PHONY: test-usual test-quick test-thorough test-gpu-compiler test-mock-cuda test-peers test-rehearsals test-cluster
.PHONY: test-fresh-install test-oldest test-other-versions test-frameworks

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml $(CONSTRAINTS)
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
	$(NICE) $(BIN)/mypy $(MYPY_WORKERS)
	$(BIN)/lint-imports
	$(BIN)/vulture

# mypy takes the time in which the tests wait.
test: setup
	$(MAKE) --no-print-directory --jobs=2 NICE=nice MYPY_WORKERS= lint test-usual

test-usual: setup
	$(PYTEST) -m 'not ($(APART))'

test-quick: setup
	$(PYTEST) -m 'not (slow or $(APART))' $(ARGS)

test-thorough: setup
	$(PYTEST) -m thorough

test-gpu-compiler: gpu-compiler
	$(PYTEST) $(call marked,gpu_compiler)

# The first use installs PyTorch's CUDA build under ~/.cache/twinring: 4.5 GB.
test-mock-cuda: setup
	$(PYTEST) $(call marked,mock_cuda)

# A borrowed library may name a plugin that its older release lacks.
test-peers: peers
	$(PEERS)/bin/python -m pytest --disable-plugin-autoload -p xdist --numprocesses 2 tests/experiments/test_peers.py

test-rehearsals: setup
	$(PYTEST) $(call marked,rehearsal)

# One at a time: the jobs' timeouts assume that they have first call on the machine.
test-cluster: setup
	$(BIN)/python -m pytest $(call marked,cluster)

# The wheel in new environments, one for each backend, with whatever pip resolves today.
test-fresh-install: setup
	$(PYTEST) $(call marked,fresh_install)

# The oldest versions that pyproject.toml allows together, in an environment of their own: several GB with torch's CUDA
# build. Libraries hold each other back there, so the wheel is then installed with each backend's oldest alone.
OLDEST := .venv-oldest
test-oldest: setup
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(OLDEST)
	$(BIN)/uv pip install --quiet --python $(OLDEST) --resolution lowest-direct --editable '.[dev]'
	$(MAKE) VENV=$(OLDEST) --assume-old=setup test-quick
	$(PYTEST) $(call marked,oldest_install)

# torch 2.11 and jax 0.11, in an environment of their own. That needs Python 3.12, and several GB for torch's CUDA build.
PYTHON_3_12 ?= python3.12
test-other-versions:
	mkdir -p build
	sed 's/^torch==.*/torch==2.11.0/' constraints.txt > build/constraints.new
	cmp -s build/constraints.new build/constraints.txt || mv build/constraints.new build/constraints.txt
	$(MAKE) PYTHON=$(PYTHON_3_12) VENV=.venv-other CONSTRAINTS=build/constraints.txt $(or $(TESTS),test-quick test-frameworks)

# The slow tests that lean the most on either framework's version.
test-frameworks: setup
	$(PYTEST) -m slow tests/backends tests/jax_impl tests/torch_impl

# XLA's GPU compiler without CUDA's libraries: 0.7 GB. It stays off the path, where only experiments.counting finds it.
gpu-compiler: $(VENV)/gpu-compiler/.installed

$(VENV)/gpu-compiler/.installed: $(VENV)/.installed
	rm -rf $(@D)
	version=$$($(BIN)/python -c 'from importlib.metadata import version; print(version("jaxlib"))') && \
	$(INSTALL) --no-deps --target $(@D) jax-cuda13-pjrt==$$version jax-cuda13-plugin==$$version nvidia-cuda-nvcc nvidia-nvvm
	$(INSTALL) --no-deps --only-binary :all: --target $(@D) flash-attn3-jax || echo 'flash-attn3-jax has no wheel for this machine'
	touch $@

# The benchmark's peers need older releases of some libraries. Their environment holds those, and borrows the rest.
peers: $(PEERS)/.installed

$(PEERS)/.installed: $(VENV)/.installed
	$(BIN)/python -m venv --clear --without-pip $(PEERS)
	echo $(abspath $(VENV))/lib/*/site-packages > $$(echo $(PEERS)/lib/*/site-packages)/borrowed.pth
	grep -E '^(torch|jax|trl|torchtitan|ai2-olmo-core)==' $(CONSTRAINTS) > $(PEERS)/constraints.txt
	$(PEERS)/bin/python -m pip install -qq --no-compile --no-warn-conflicts --constraint $(PEERS)/constraints.txt \
		--editable '.[peers]' $(if $(shell command -v nvidia-smi),'trl[liger]')
	touch $@

# `make gpu-check PY=python` uses an environment that is already there, and installs nothing. After `make peers` it uses theirs.
WITH_PEERS := $(wildcard $(PEERS)/.installed)
gpu-check: $(if $(PY),,setup $(WITH_PEERS))
	$(or $(PY),$(if $(WITH_PEERS),$(PEERS)/bin,$(BIN))/python) -m experiments.gpu_check $(ARGS)

docs: setup
	$(BIN)/python -m common.config.reference > docs/config.md
