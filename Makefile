PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# What pip installs beside tkernels, such as "torch==2.11.0 triton==3.6.0".
STACK ?=
INSTALL ?= $(BIN)/python -m pip install --quiet
# Not read from the environment, where a job runner may set an OUT that it empties between commands.
OUT = out/gpu
MINUTES ?= 8
# For `make wheels`: the GPU machine's Python and processor, and the large packages that it has already.
# They are not read from the environment, where Python's Docker images set a PYTHON_VERSION of their own.
WHEELS = .wheels
PYTHON_VERSION = 3.12
MACHINE = x86_64
HAVE = scipy numba

.PHONY: run test test-ecosystem test-newest-triton lint docs wheels gpu ship

run: $(VENV)/.core
	$(BIN)/tkernels demo $(ARGS)

test: $(VENV)/.test
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal $(ARGS)

# Also needs Chromium and PostgreSQL.
test-ecosystem: $(VENV)/.libraries
	$(BIN)/pytest -q -n 2 --dist worksteal -m ecosystem $(ARGS)

# Torch pins its Triton, so the newest goes beside the environment. The tests are those of the private APIs, the
# simulator, the autotuner's hook and the interpreter, and one that compiles, executes and replays every kernel.
NEWEST_TRITON = $(abspath $(VENV))/newest-triton
TRITON_TESTS = tests/core/private/test_triton_internals.py tests/testing/simulator/test_simulator.py tests/triton/test_serving.py \
	tests/project/test_package.py::test_every_kernel_runs_in_the_stock_interpreter tests/perf/collect/test_kernel_checks.py
test-newest-triton: $(VENV)/.test
	VIRTUAL_ENV=$(VENV) $(INSTALL) --upgrade --no-deps --target "$(NEWEST_TRITON)" triton
	PYTHONPATH="$(NEWEST_TRITON)" $(BIN)/pytest -q -n 2 -m "" $(TRITON_TESTS) $(ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Builds docs/reference/api.md from the docstrings. A test fails while it is out of date.
docs: $(VENV)/.ecosystem
	$(BIN)/python docs/build_api.py

# Fetches what `make gpu` needs on a machine that has no network.
wheels:
	$(PYTHON) perf/collect/wheels.py fetch "$(WHEELS)" --python-version $(PYTHON_VERSION) --machine $(MACHINE) --have $(HAVE)

# Runs from the checkout with the machine's own Python, and leaves that as it is: wheels go to a temporary folder.
gpu:
	site=$$(mktemp -d) && trap 'rm -rf "$$site"' EXIT && \
	$(PYTHON) perf/collect/wheels.py unpack "$(WHEELS)" "$$site" && \
	PYTHONPATH="$$site$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) -m tkernels.perf.collect --out "$(OUT)" --minutes $(MINUTES) $(ARGS)

# Takes what `make gpu` measured into the repository.
ship:
	$(PYTHON) -m tkernels.perf.collect.ship "$(OUT)"

EXTRAS.core =
EXTRAS.test = [test]
EXTRAS.ecosystem = [test,ecosystem]
EXTRAS.lint = [test,lint]

# tests/ecosystem runs these. Each gets a folder of its own, since one comes in two versions and torchao's wheel has a
# top-level package called `test`. Of FlagGems' releases, only 4.2.0 has tests of its ops, and it has no persistent matmul.
SUITES = flag-gems==4.2.0 flag-gems==5.0.2 torchao==0.18.0

# Without their requirements, which could replace torch or Triton.
$(VENV)/.libraries: $(VENV)/.ecosystem Makefile
	VIRTUAL_ENV=$(VENV) $(INSTALL) --no-deps liger-kernel==0.8.7 fla-core==0.6.2
	rm -rf "$(VENV)/libraries"
	for pin in $(SUITES); do \
		VIRTUAL_ENV=$(VENV) $(INSTALL) --no-deps --target "$(VENV)/libraries/$$pin" $$pin || exit; \
	done
	touch $@

# Torch's GPU builds bring a Triton, ROCm's under another name. Only a torch that brought none gets the extra.
$(VENV)/.%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	VIRTUAL_ENV=$(VENV) $(INSTALL) --editable ".$(EXTRAS.$*)" $(STACK)
	$(BIN)/python -c "import triton" 2>/dev/null || VIRTUAL_ENV=$(VENV) $(INSTALL) --editable ".[triton]" $(STACK)
	touch $@
