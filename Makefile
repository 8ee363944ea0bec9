PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-long test-gpu lint headers benchmark

demo: $(VENV)/.installed
	$(BIN)/onward train cnn digits

test: lint
	$(BIN)/pytest -n 2 --dist loadgroup

test-long: $(VENV)/.installed-dev
	$(BIN)/pip install --quiet --editable '.[examples]'
	$(BIN)/pip install --quiet --no-deps onnxruntime-genai
	$(BIN)/pytest -m long

test-gpu: $(VENV)/.installed-dev
	$(BIN)/pip install --quiet --editable '.[cuda]'
	$(BIN)/python -m benchmarks.gpu --check

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The real headers of CUDA, cuDNN and ONNX Runtime, from conda-forge. The tests that read them skip without.
headers: build/headers/.fetched

build/headers/.fetched:
	micromamba create --quiet --yes --no-deps --channel conda-forge --prefix $(CURDIR)/$(@D) \
		'onnxruntime-cpp=*=*cpu' libcudnn-dev=9 cuda-cudart-dev_linux-64=13 cuda-crt-dev_linux-64=13
	touch $@

benchmark: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[native]'
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ $(VENV)/.installed
