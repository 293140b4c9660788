PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
VENV ?= .venv
CUDA ?= cuda

.PHONY: run test test-slow test-kernel test-gpu bench lint docs

run: $(VENV)/has-test
	$(VENV)/bin/acjax sweep --plot sweep.png

test: $(VENV)/has-test
	$(VENV)/bin/python -m pytest -q -n 2 --dist loadfile -m "not slow and not emulated"

test-slow: $(VENV)/has-test
	$(VENV)/bin/python -m pytest -q -n 2 -m slow

test-kernel: $(VENV)/has-test $(VENV)/cuda-compiler/installed
	JAX_PLATFORMS=cpu PYTHONPATH=$(abspath $(VENV))/cuda-compiler $(VENV)/bin/python -m pytest -q -n 2 -m emulated

test-gpu: $(VENV)/has-test $(VENV)/has-$(CUDA)
	$(VENV)/bin/python -c "import acjax; acjax.sweep(acjax.forest(), n=10, engine='kernel')"
	$(VENV)/bin/python -m pytest -q -n 4 -m "not emulated" tests/test_kernel.py tests/test_engine.py

bench: $(VENV)/has-bench
	$(VENV)/bin/python -m benchmarks

lint: $(VENV)/has-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

docs: $(VENV)/has-dev
	$(VENV)/bin/python .ci/run_examples.py

# The marker names the version, so an environment made by another Python is rebuilt.
$(VENV)/python-$(PYTHON_VERSION):
	@$(PYTHON) -c "import sys; sys.exit('%d.%d' % sys.version_info[:2] != '$(PYTHON_VERSION)')" 2>/dev/null || { \
	    echo "acjax needs Python $(PYTHON_VERSION), and '$(PYTHON)' is missing or is another version."; \
	    echo "Install it with 'uv python install $(PYTHON_VERSION)', with 'pyenv install $(PYTHON_VERSION)' or from python.org."; \
	    echo "If it has another name, run: make PYTHON=/path/to/python"; exit 1; } >&2
	$(PYTHON) -m venv $(if $(wildcard $(VENV)/pyvenv.cfg),--clear) $(VENV)
	touch $@

# One marker for each extra of pyproject.toml that is installed.
$(VENV)/has-%: pyproject.toml $(VENV)/python-$(PYTHON_VERSION)
	$(VENV)/bin/python -m pip install --quiet --disable-pip-version-check --editable ".[$*]"
	touch $@

# About 700 MB, kept out of site-packages: there, JAX would look for a GPU at every start.
$(VENV)/cuda-compiler/installed: $(VENV)/has-test
	version=$$($(VENV)/bin/python -c "import jax; print(jax.__version__)") && \
	$(VENV)/bin/python -m pip install --quiet --disable-pip-version-check --no-deps --upgrade --target $(@D) \
	    jax-cuda13-plugin==$$version jax-cuda13-pjrt==$$version nvidia-cuda-nvcc nvidia-nvvm
	touch $@
