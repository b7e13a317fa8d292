PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
INSTALL ?= $(BIN)/pip install --quiet

.PHONY: demo test lint gpu

demo: .venv/installed
	$(BIN)/sffda adapt --output demo-output --overwrite

test: .venv/installed
	$(BIN)/pytest

gpu: .venv/installed
	$(BIN)/python -c "import torch; torch.cuda.init()"
	SFFDA_TEST_GPU=1 $(BIN)/pytest --numprocesses 0 tests/test_static_step.py tests/test_loader.py
	$(BIN)/python benchmarks/speed.py train predict

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/installed: setup.cfg
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable ".[dev]"
	touch $@
