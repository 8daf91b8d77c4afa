# Every target sets up what it needs: in .venv, or for test-lowest in a venv of its own.
PYTHON ?= $(firstword $(shell for p in python3 python3.12 python3.11; do \
	$$p -c 'import sys; sys.exit(sys.version_info[:2] not in [(3, 11), (3, 12)])' 2>/dev/null && echo $$p; done))
NEED_PYTHON = @test -n "$(PYTHON)" || { echo "Python 3.11 or 3.12 is needed: make PYTHON=/path/to/python"; exit 2; }
# With no GPU, TORCH_INDEX=https://download.pytorch.org/whl/cpu saves 3 GB of CUDA libraries.
TORCH_INDEX ?=
BIN := .venv/bin
LOWEST := .venv-lowest
PIP = $(BIN)/python -m pip install --quiet
# The tests start hundreds of processes, which should not each compile the sources.
PYTEST = OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses=2 --dist=loadfile

.PHONY: setup demo test test-quick test-lowest lint
setup: .venv/.installed

demo: setup
	$(BIN)/pretrain demo

test: setup .venv/transformers-4/.installed
	$(PYTEST)

test-quick: setup
	$(PYTEST) -m quick

# With every dependency at the lowest version that pyproject.toml allows.
test-lowest: BIN := $(LOWEST)/bin
test-lowest: $(LOWEST)/.installed
	rm -rf $(LOWEST)/demo
	$(BIN)/pretrain demo --out $(LOWEST)/demo
	$(PYTEST) -m quick

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# torch goes first and alone, so that nothing after it asks for another build.
.venv/.installed: pyproject.toml constraints.txt
	$(NEED_PYTHON)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) $(if $(TORCH_INDEX),--index-url $(TORCH_INDEX)) $(shell grep '^torch==' constraints.txt)
	$(PIP) --constraint constraints.txt --editable '.[dev]'
	touch $@

$(LOWEST)/.installed: BIN := $(LOWEST)/bin
$(LOWEST)/.installed: pyproject.toml
	$(NEED_PYTHON)
	$(PYTHON) -m venv --clear $(@D)
	$(BIN)/python tools/lowest_versions.py > $(@D)/constraints.txt
	$(PIP) $(if $(TORCH_INDEX),--index-url $(TORCH_INDEX)) --constraint $(@D)/constraints.txt torch
	$(PIP) --constraint $(@D)/constraints.txt --editable '.[dev]'
	touch $@

# Exports are tested under the older transformers too.
.venv/transformers-4/.installed: tests/transformers-4.txt | .venv/.installed
	rm -rf $(@D)
	$(PIP) --no-deps --target $(@D) --requirement $<
	touch $@
