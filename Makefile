PYTHON ?= python3
DATA ?= ../shared/data
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

NIIVUE_VERSION := 0.69.0
NIIVUE_SHA256 := 47b896b77ec4a5be3ef1949c33ad393b6f45629921f326c279000bcf51bdb4af

.PHONY: demo test lint proto niivue accuracy ablations paper bench gpu wheelhouse check-python

demo: .venv/.product
	$(BIN)/segbridge demo

test: .venv/.development
	$(BIN)/pytest

lint: .venv/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# DATA is the directory of the datasets listed in docs/accuracy.md. OPTIONS is passed to the benchmark.
accuracy: .venv/.product
	$(BIN)/python -m benchmarks.accuracy $(DATA) $(OPTIONS)

ablations: .venv/.product
	$(BIN)/python -m benchmarks.ablations $(DATA) $(OPTIONS)

# For example: make paper TABLE=sfuda-cardiac, with DATA=DIRECTORY or OPTIONS="--mmwhs DIRECTORY"
paper: .venv/.product
	$(BIN)/python -m benchmarks.papers $(TABLE) --data $(DATA) $(OPTIONS)

bench: .venv/.development build/nnunet/.ready
	$(BIN)/python -m benchmarks.speed $(DATA) --nnunet build/nnunet/bin $(if $(JSON),--json $(JSON)) $(OPTIONS)

# The CUDA tests and benchmark need only torch, NumPy, SciPy, safetensors and pytest. The pipeline needs segbridge's
# other dependencies too.
gpu:
	$(PYTHON) -m pytest --noconftest -o addopts= tests/shared/test_devices.py
	$(PYTHON) -m benchmarks.gpu $(OPTIONS)
	$(PYTHON) -m benchmarks.pipeline

# nnU-Net's requirements conflict with segbridge's, so it has a separate virtual environment.
build/nnunet/.ready: | check-python
	$(PYTHON) -m venv build/nnunet
	build/nnunet/bin/pip install --quiet $(shell grep '^torch==' constraints.txt) nnunetv2==2.6.0
	touch $@

# Wheels for `pip install --no-index --find-links dist/wheelhouse segbridge` on the same platform and Python version.
wheelhouse: .venv/.product
	$(BIN)/python -m pip wheel --quiet --constraint constraints.txt --wheel-dir dist/wheelhouse .

proto: .venv/.development
	$(BIN)/python -m grpc_tools.protoc -I. --python_out=. --pyi_out=. --grpc_python_out=. protocol/wire/*.proto

# Reproduces the viewer's copy of NiiVue from its published package. It needs npm, which users do not.
niivue:
	mkdir -p build/niivue
	cd build/niivue && tar -xzf $$(npm pack --silent @niivue/niivue@$(NIIVUE_VERSION)) package/dist/niivue.umd.js
	echo "$(NIIVUE_SHA256)  build/niivue/package/dist/niivue.umd.js" | sha256sum --check
	cp build/niivue/package/dist/niivue.umd.js target_site/review/static/vendor/

# The range is pyproject.toml's requires-python: the versions for which constraints.txt has wheels.
check-python:
	@$(PYTHON) -c 'import sys; (3, 11) <= sys.version_info[:2] < (3, 14) or sys.exit("$(PYTHON) is Python %d.%d, but segbridge needs 3.11 to 3.13. Run: make PYTHON=python3.11" % sys.version_info[:2])'

.venv/.product: pyproject.toml constraints.txt
	@$(MAKE) --no-print-directory check-python
	$(PYTHON) -m venv .venv
	$(PIP) --editable .
	touch $@

.venv/.development: .venv/.product
	$(PIP) --editable '.[dev]'
	touch $@
