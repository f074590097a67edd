PYTHON ?= python3
VENV ?= .venv

.PHONY: demo test lint docs benchmark

demo: $(VENV)/ready
	@$(VENV)/bin/python workflows/demo.py

test: $(VENV)/ready
	PATH="$(abspath $(VENV))/bin:$$PATH" $(VENV)/bin/python -m pytest $(ARGS)

lint: $(VENV)/ready
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

# From scratch, since Sphinx does not check the links of a page that has not changed.
docs: $(VENV)/ready
	rm -rf site docs/api/generated
	$(VENV)/bin/python -m sphinx --quiet --nitpicky --fail-on-warning docs site
	@echo "Open site/index.html"

benchmark: $(VENV)/ready
	$(VENV)/bin/python benchmarks/run.py $(or $(ARGS),pca)

$(VENV)/ready: pyproject.toml
	@echo "Installing into $(VENV), which takes a minute or two."
	@$(PYTHON) -m venv $(VENV)
	@$(VENV)/bin/python -m pip install -qq -e ".[dev]" $(PINS)
	@touch $@
