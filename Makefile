# Each target installs what it needs into a virtual environment of its own.
PYTHON ?= python3
VENV ?= .venv
FRAMEWORKS ?= .venv-frameworks
MINDSPORE ?= .venv-mindspore
WITH_FRAMEWORKS = MINDSPORE_PYTHON=$(abspath $(MINDSPORE))/bin/python $(FRAMEWORKS)/bin/python

.PHONY: demo test lint test-frameworks test-predictions test-install benchmarks screenshots

demo: $(VENV)/base
	$(VENV)/bin/autoshard plan samples/llama3-8b.yaml --devices 8

test: $(VENV)/dev
	OMP_NUM_THREADS=1 $(VENV)/bin/python -m pytest -q -n auto --dist worksteal

lint: $(VENV)/dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy --strict
	$(VENV)/bin/lint-imports

test-frameworks: $(FRAMEWORKS)/ready $(MINDSPORE)/ready
	$(WITH_FRAMEWORKS) -m pytest -q tests/frameworks

test-predictions: $(VENV)/dev
	OMP_NUM_THREADS=1 $(VENV)/bin/python -m tests.benchmarks.left_out_errors
	OMP_NUM_THREADS=1 $(VENV)/bin/python -m tests.benchmarks.fit_serving

test-install: $(VENV)/dev
	$(VENV)/bin/python -m pytest -q tests/install

benchmarks: $(VENV)/dev $(FRAMEWORKS)/ready $(MINDSPORE)/ready
	set -e; for name in solver narrowing megatron_memory verify_time reading planning; do \
	  MINDSPORE_PYTHON=$(abspath $(MINDSPORE))/bin/python $(VENV)/bin/python -m tests.benchmarks.$$name; done
	$(FRAMEWORKS)/bin/python -m tests.benchmarks.transformers_coverage
	OMP_NUM_THREADS=1 $(VENV)/bin/python -m tests.benchmarks.calibration

screenshots: $(FRAMEWORKS)/ready
	$(FRAMEWORKS)/bin/python -m tests.frameworks.screenshots

$(VENV)/base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install -q -e .
	$(VENV)/bin/python -m compileall -q autoshard_cli
	touch $@

$(VENV)/dev: $(VENV)/base
	$(VENV)/bin/pip install -q -e '.[dev]'
	touch $@

$(FRAMEWORKS)/ready: pyproject.toml tests/frameworks/requirements.txt tests/frameworks/requirements-no-deps.txt
	$(PYTHON) -m venv $(FRAMEWORKS)
	$(FRAMEWORKS)/bin/pip install -q -e '.[dev]' -r tests/frameworks/requirements.txt
	$(FRAMEWORKS)/bin/pip install -q --no-deps --no-compile -r tests/frameworks/requirements-no-deps.txt
	touch $@

# MindSpore pins its dependencies too tightly to share an environment.
$(MINDSPORE)/ready:
	$(PYTHON) -m venv $(MINDSPORE)
	$(MINDSPORE)/bin/pip install -q mindspore==2.10.0 pyyaml
	touch $@
