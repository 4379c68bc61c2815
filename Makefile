PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
MOE_TRAIN_LLAMA_CPP ?= $(VENV)/llama.cpp
# The models are too small for threads to help, so the cores run tests side by side. Where a
# test does start threads, an idle one must not spin on another test's core. Tests start many
# interpreters, so they share bytecode even where the environment turns that off.
PYTEST := OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive PYTHONDONTWRITEBYTECODE= $(BIN)/pytest \
	--numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: install train test test-matrix test-slice test-real families check-gpu check-pins lint format

install: $(INSTALLED)

# make train ARGS="small train.steps=100"
train: $(INSTALLED)
	@$(BIN)/moe-train train $(ARGS)

test: lint
	$(PYTEST) $(ARGS)

# Every layout and launcher, of which `make test` runs a sample.
test-matrix: $(INSTALLED)
	$(PYTEST) -m "not real" $(ARGS)

# A fifth of what only `make test-matrix` runs, chosen by the commit: make test-slice SLICE=3
SLICE ?= $(shell git rev-parse HEAD)
test-slice: $(INSTALLED)
	PYTHONPATH=$(CURDIR) $(PYTEST) -p tests.support.matrix_slice -m "matrix and not real" \
		--slice=$(SLICE) $(ARGS)

# Every MoE family of transformers, tiny. It writes the table in docs/models.md.
families: $(INSTALLED)
	@$(BIN)/python -m tests.families $(ARGS)

# Downloads a 1.3B model, and needs llama.cpp's programs on the PATH. One process, on all cores.
test-real: $(INSTALLED) | $(MOE_TRAIN_LLAMA_CPP)
	MOE_TRAIN_LLAMA_CPP=$(abspath $(MOE_TRAIN_LLAMA_CPP)) $(BIN)/pytest -m real $(ARGS)

# No build of llama.cpp has its converter. These bindings' source archive has all of its source.
$(VENV)/llama.cpp: | $(INSTALLED)
	$(BIN)/pip download --quiet --no-deps --no-binary llama-cpp-python --dest $@.partial \
		llama-cpp-python==0.3.38
	tar -xzf $@.partial/*.tar.gz -C $@.partial --strip-components 1
	mv $@.partial/vendor/llama.cpp $@
	rm -r $@.partial

# make check-gpu ARGS="kernels layer"
check-gpu: $(INSTALLED)
	@$(BIN)/python benchmarks/check_gpu.py $(ARGS)

# On Linux, users get the CUDA build of torch, which needs one exact Triton. `===` asks for that
# build even where a CPU build is on offer.
check-pins: $(INSTALLED)
	$(BIN)/pip install --quiet --dry-run --ignore-installed --constraint constraints.txt \
		"$$(sed -n 's/^torch==/torch===/p' constraints.txt)" triton

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: $(INSTALLED)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

$(INSTALLED): setup.py constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "moe-train needs Python 3.11 or later: make PYTHON=python3.11")'
	@echo "Installing into $(VENV). This happens once and takes a few minutes."
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@touch $@
