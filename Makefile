# Every target installs what it needs into its own virtual environment.
#
#   make demo        train a small language model; TEXT=file names the text to train on
#   make sparse      train a small model, make its attention sparse, and decode from it
#   make test        run a covering set of the tests, and all those for the GPU where there is one
#   make benchmark   time jax_sdpa beside each installed peer
#   make wheel       build a manylinux wheel in dist/, which installs with no compiler
#   make lint        check style, types and the layers of imports
#
# ARGS passes options on, as in: make test ARGS="-k dropout"

PYTHON ?= python3
VENV ?= .venv
DIST ?= dist

# The driver's CUDA version decides the extra. With no GPU there is none.
CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA.* Version: *\([0-9]*\).*/\1/p' | head -n 1)
EXTRA ?= $(if $(CUDA),$(if $(filter 11 12,$(CUDA)),cuda12,cuda13))

BIN := $(VENV)/bin
# Few of the installed modules are ever imported, so each is compiled at its first use.
INSTALL := $(BIN)/python -m pip install --quiet --no-compile
export PYTHONPYCACHEPREFIX ?= $(abspath $(VENV))/pycache
unexport PYTHONDONTWRITEBYTECODE
# An editable install remembers where each module was, so it goes stale when one moves.
PACKAGE := $(VENV)/.package-$(EXTRA)$(firstword $(shell find jax_sdpa -name '*.py' | sort | cksum))
CPP_FILES = $(shell find csrc tests -name '*.cc' -o -name '*.cu' -o -name '*.h')

.PHONY: demo sparse test benchmark wheel lint install install-test

demo: $(PACKAGE)
	$(BIN)/python -m examples.train $(if $(TEXT),--text "$(TEXT)") $(ARGS)

sparse: $(PACKAGE)
	$(BIN)/python -m examples.sparse $(if $(TEXT),--text "$(TEXT)") $(ARGS)

test: install-test
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal \
	  -m "not install and not gate and not slow" $(ARGS)

benchmark: $(PACKAGE)
	$(BIN)/python -m benchmarks.run $(ARGS)

# From the sdist, so that no stale build output gets in. auditwheel runs patchelf from the PATH, and
# refuses the pure wheel that a failed compilation leaves.
wheel: $(VENV)/.wheel
	rm -rf $(VENV)/unrepaired
	$(BIN)/pyproject-build --outdir $(VENV)/unrepaired
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/auditwheel repair --wheel-dir "$(DIST)" $(VENV)/unrepaired/*.whl

lint: $(PACKAGE) $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo --no-cache
	@echo clang-format && $(BIN)/clang-format --dry-run --Werror $(CPP_FILES)

install: $(PACKAGE)

install-test: $(VENV)/.test

$(VENV)/.created:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
	  { echo "jax_sdpa needs Python 3.11 or later. Name one, as in: make PYTHON=python3.12"; exit 1; }
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) "pip>=25.1"
	@touch $@

$(PACKAGE): $(VENV)/.created pyproject.toml build/CMakeLists.txt $(wildcard csrc/ffi/*) csrc/kernels/common/tensor.h
	@echo "Installing JAX and jax_sdpa. The first time, this takes a minute or more."
	$(INSTALL) --editable ".$(if $(EXTRA),[$(EXTRA)])" $(NEEDS)
	@rm -f $(VENV)/.package-*
	@touch $@

# These may hold JAX back, so a first install of the package takes them along, and JAX's CUDA plugin
# follows a change of version.
$(VENV)/.test: NEEDS = --group test --group integrations $(if $(EXTRA),"jax[$(EXTRA)]",--group nvrtc)
$(VENV)/.test: $(PACKAGE)
	$(INSTALL) $(NEEDS)
	@touch $@

$(VENV)/.lint $(VENV)/.wheel: $(VENV)/.%: $(VENV)/.created pyproject.toml
	$(INSTALL) --group $*
	@touch $@
