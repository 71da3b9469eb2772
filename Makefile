PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[train,tensorrt-rtx,chem,dev]'
	touch $@

demo: install
	$(BIN)/graphkiln demo

test: install
	$(BIN)/pytest

# mypy and import-linter cannot see through the editable install, so they read a tree of links.
lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build/typecheck/graphkiln
	for package in runtime train export tools; do ln -sfn ../../../$$package build/typecheck/graphkiln/$$package; done
	$(BIN)/mypy
	PYTHONPATH=build/typecheck $(BIN)/lint-imports --no-cache
