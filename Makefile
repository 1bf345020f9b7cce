PYTHON ?= python3
# cpu, cu126 or cu130. Left empty, it is chosen from the GPU and its driver.
TORCH_BUILD ?=
# More arguments for `make run` and `make bench`, such as ARGS="--port 8001".
ARGS ?=

BIN := .venv/bin
INSTALLED := .venv/installed
CONTROL_PLANE := .tools/bin/kube-apiserver

.PHONY: run install test quick lint bench crd

run: $(INSTALLED)
	$(BIN)/lorafleet up examples $(ARGS)

install: $(INSTALLED)

test: lint $(CONTROL_PLANE)
	$(BIN)/pytest

quick: $(INSTALLED)
	$(BIN)/pytest -q -m "not slow"

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(INSTALLED)
	$(BIN)/python benchmarks/throughput.py $(ARGS)

crd: $(INSTALLED)
	$(BIN)/python -m lorafleet_fleet.crd > crds/loraadapters.yaml

$(INSTALLED): pyproject.toml setup.py $(wildcard kernels/lorafleet_kernels/cpu/src/*)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python scripts/install_torch.py $(TORCH_BUILD)
	@echo "Installing lorafleet and compiling its kernels, which takes a few minutes"
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	@$(BIN)/python -c "import lorafleet_kernels.cpu._portable" 2>/dev/null \
		|| echo "WARNING: the native kernels were not built, so CPUs take the SLOW PATH." \
		"Install a C++17 compiler and Python's headers, remove $@, and run this again."
	touch $@

$(CONTROL_PLANE): | $(INSTALLED)
	$(BIN)/python scripts/fetch_control_plane.py .tools
