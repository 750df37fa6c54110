# Every target sets up what it needs in .venv. All that a machine must have is make, and the Python in .python-version.
PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(VENV) --constraint constraints.txt --editable ".[all]" --group

.PHONY: demo test lint docs bench constraints
.PRECIOUS: $(VENV)/.%

demo: $(VENV)/.demo
	$(BIN)/python -m examples.ask_docs $(ARGS)

test: $(VENV)/.test
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.docs
	$(BIN)/mkdocs build --strict

bench: $(VENV)/.peers $(VENV)/.test
	$(BIN)/python -m bench $(ARGS)

constraints: $(BIN)/uv
	$(BIN)/uv pip compile --quiet --universal --upgrade --python-version 3.14 --no-header --no-annotate pyproject.toml --extra all \
		--group test --group lint --group docs --group peers --output-file constraints.txt

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt uv

$(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) $*
	@touch $@
