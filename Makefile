PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: demo test lint pytest docs benchmark

demo: .venv/installed
	$(BIN)/python -m cgan_jax.main --config=configs/all_regions.py:demo

test: .venv/installed
	$(MAKE) --jobs=2 docs pytest

pytest: lint
	$(BIN)/python -m pytest --numprocesses=2 --dist=loadfile --no-loadscope-reorder

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# The notebooks' networks are tiny, so optimising their compiled code would take longer than it saves.
docs: .venv/installed
	XLA_FLAGS=--xla_backend_optimization_level=0 $(BIN)/sphinx-build --quiet --fail-on-warning --conf-dir docs . build/site
	cp build/site/README.html build/site/index.html

benchmark: .venv/installed
	$(BIN)/python -m pip install --quiet --editable ".[peers]"
	$(BIN)/python -m benchmarks

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[dev]"
	touch $@
