PYTHON ?= python3
# The version for development. Set TORCH=torch==2.11.0, say, to try another in a fresh .venv.
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: demo test test-integrations lint bench

demo: .venv/demo-ready
	$(BIN)/streamckpt demo $(URL)

test: .venv/dev-ready
	$(BIN)/pytest -n 3 -q $(ARGS)

test-integrations: .venv/integrations-ready
	$(BIN)/pytest -n 2 -q tests/integrations $(ARGS)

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

# DeepSpeed's build must see the torch that is there. Megatron's own requirements would bring CUDA packages.
.venv/integrations-ready: .venv/dev-ready
	$(BIN)/pip install -q wheel ninja setuptools
	PATH="$(CURDIR)/$(BIN):$$PATH" DS_ACCELERATOR=cpu DS_BUILD_OPS=0 $(BIN)/pip install -q --no-build-isolation deepspeed==0.20.3
	$(BIN)/pip install -q --no-deps megatron-core==0.16.1
	touch $@
