PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint bench bindings links gpu-check

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt setup.py $(wildcard runtime/native/kernels/*)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[train,tensorrt-rtx,chem,dev]'
	touch $@

demo: install
	$(BIN)/graphkiln demo

test: install
	$(BIN)/pytest

bench: install
	$(BIN)/python -m graphkiln.tools.bench.suite $(ARGS)

lint: install links
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=build/typecheck $(BIN)/lint-imports --no-cache

# The packages under their import names, for whatever cannot use the editable install.
links:
	mkdir -p build/typecheck/graphkiln
	for package in runtime train export tools; do ln -sfn ../../../$$package build/typecheck/graphkiln/$$package; done

# TensorRT's Python bindings without its libraries, against which a test checks every name that we call.
bindings: build/bindings/10.16 build/bindings/11

build/bindings/%: | install
	$(BIN)/python -m pip install --quiet --no-deps --target $@ 'tensorrt-cu13-bindings==$*.*'

# Installs nothing. It uses .venv if there is one, and otherwise the Python that it finds.
GPU_PYTHON ?= $(if $(wildcard .venv/installed),$(BIN)/python,$(PYTHON))
gpu-check: links
	PYTHONPATH=build/typecheck $(GPU_PYTHON) -m graphkiln.tools.gpu_check $(ARGS)
