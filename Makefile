PYTHON ?= python3
VENV ?= .venv

.PHONY: demo test lint benchmark

demo: $(VENV)/ready
	$(VENV)/bin/python workflows/demo.py

test: $(VENV)/ready
	PATH="$(abspath $(VENV))/bin:$$PATH" $(VENV)/bin/python -m pytest $(ARGS)

lint: $(VENV)/ready
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

benchmark: $(VENV)/ready
	$(VENV)/bin/python benchmarks/run.py $(or $(ARGS),pca)

$(VENV)/ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet -e ".[dev]" $(PINS)
	touch $@
