# `make demo` and `make test` set up .venv first. Give PYTHON=... to use an environment of your own instead.
PYTHON ?= .venv/bin/python
NEEDS = $(if $(filter .venv/bin/python,$(PYTHON)),.venv/bin/pip)
TORCH ?= torch
# A machine with a GPU gets NVIDIA's compiler from PyPI, in case it has no toolkit of torch's CUDA version.
CUDA = $(shell command -v nvidia-smi >/dev/null && echo ,cuda)

.PHONY: demo test lint install

demo: install
	$(PYTHON) -m nerv_torch demo

test: install
	$(PYTHON) -m nerv_torch.extension --build
	$(PYTHON) -m pytest $(TESTS)

lint: EXTRAS = ,lint
lint: install
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(SCRIPTS)/lint-imports
	$(SCRIPTS)/clang-format --dry-run --Werror nerv_torch/csrc/*/*

SCRIPTS = $(shell $(PYTHON) -c 'import sysconfig; print(sysconfig.get_path("scripts"))')

install: $(NEEDS)
	$(PYTHON) -m pip install --quiet --disable-pip-version-check '$(TORCH)' --editable '.[test$(CUDA)$(EXTRAS)]'

.venv/bin/pip:
	python3 -m venv .venv
