# Each target but test-gpu first sets up what it needs in .venv. ARGS goes to pytest or to the script:
#   make test ARGS="-k native"        make demo ARGS="--model openai-community/gpt2 --text book.txt"
PYTHON ?= python3
BIN := .venv/bin
# Tests and tools run programs from the environment by name.
export PATH := $(CURDIR)/$(BIN):$(PATH)
# The tests start over a hundred processes, and each would compile the package anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test test-gpu test-versions test-installs bench soak demo lint format dev-environment

test: dev-environment
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal $(ARGS)

test-gpu:
	@$(PYTHON) scripts/test_gpu.py $(ARGS)

bench:
	@$(PYTHON) scripts/set_up_venv.py bench
	@$(BIN)/python -m benchmarks.bench $(ARGS)

test-versions: dev-environment
	$(BIN)/nox $(ARGS)

test-installs: dev-environment
	$(BIN)/python scripts/test_installs.py $(ARGS)

soak: dev-environment
	$(BIN)/python -m benchmarks.soak $(ARGS)

demo:
	@$(PYTHON) scripts/set_up_venv.py transformers
	@$(BIN)/python examples/demo.py $(ARGS)

lint: dev-environment
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CPP_FILES)

format: dev-environment
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CPP_FILES)

dev-environment:
	@$(PYTHON) scripts/set_up_venv.py dev

CPP_FILES = $(shell find csrc tests benchmarks -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
