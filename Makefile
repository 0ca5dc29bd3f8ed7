PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# uv installs several times as fast as pip, but does not look in the folders of wheels that pip is told of.
WHEELS = $(or $(PIP_FIND_LINKS),$(shell $(PYTHON) -m pip config get global.find-links 2>/dev/null))
INSTALL = $(BIN)/uv pip install --quiet --python $(VENV) $(addprefix --find-links ,$(WHEELS))

# The tests start hundreds of processes. Without bytecode, each would compile Dask and PyTorch again.
unexport PYTHONDONTWRITEBYTECODE

# One more than two cores need, since a test often waits for a process or a timeout.
JOBS ?= 3

.PHONY: demo test test-slow test-stores test-oldest test-recipes test-slurm test-ucx lint sanitize install

demo: install
	$(BIN)/shardmr demo

test: install
	$(BIN)/pytest -q -n $(JOBS) --dist worksteal

# Also the tests that take long, and more seeds of the random ones.
test-slow: install
	TESTS_SEEDS=120 $(BIN)/pytest -q -n $(JOBS) --dist worksteal -m ''

# Also runs the backends' tests on MinIO, Azurite and an emulator of GCS. Needs micromamba and npm.
test-stores: install
	.ci/test-stores

# The lowest declared versions, on Python 3.10. Set OLDEST_PYTHON if that is not on the PATH.
test-oldest: install
	.ci/test-oldest

# The recipes for open_clip, timm and JAX, which it installs.
test-recipes: install
	.ci/test-recipes

# The files in cluster/, on a real Slurm that it starts. Needs root.
test-slurm: install
	.ci/test-slurm

# Jobs, model stages and loaders over ucx://. It downloads 400 MB, and needs root.
test-ucx: install
	.ci/test-ucx

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	cppcheck --quiet --error-exitcode=1 --enable=warning,performance,portability --library=python,posix \
		-D__x86_64__ -DLIBJPEG_TURBO_VERSION_NUMBER=2001000 shardmr/native

sanitize: install
	.ci/sanitize

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml requirements-dev.txt setup.py $(wildcard shardmr/native/*.[ch])
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv==0.13.15
	$(INSTALL) -r requirements-dev.txt -e . --reinstall-package shardmr
	$(INSTALL) --no-deps dask-kubernetes==2026.3.0  # for the operator's schemas alone
	$(BIN)/python -c 'import distributed, torch'  # compiles them once, and not in each of pytest's workers
	touch $@
