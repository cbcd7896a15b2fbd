PYTHON ?= python3
# The version for development. Set TORCH=torch==2.11.0, say, to try another in a fresh .venv.
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: demo test lint bench

demo: .venv/demo-ready
	$(BIN)/streamckpt demo $(URL)

test: .venv/dev-ready
	$(BIN)/pytest -n 3 -q $(ARGS)

lint: .venv/dev-ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: .venv/dev-ready
	$(BIN)/python bench/first_targets.py
	$(BIN)/python bench/merge_memory.py
	$(BIN)/python -m bench.incremental
	$(BIN)/python -m bench.sidecar
	$(BIN)/python -m bench.soak

.venv/torch-ready:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q $(TORCH)
	touch $@

.venv/demo-ready: .venv/torch-ready pyproject.toml
	$(BIN)/pip install -q -e ".[s3]"
	touch $@

.venv/dev-ready: .venv/torch-ready pyproject.toml
	$(BIN)/pip install -q -e ".[dev]"
	touch $@
