# `make demo` and `make test` do all of their own set-up. They need a C compiler and Python 3.10 or later.
#   make test PYTHON=python3.12 VENV=/tmp/other TESTS="tests/_core -x"

VENV ?= .venv
BIN := $(VENV)/bin
RUNNABLE := $(VENV)/.runnable
INSTALLED := $(VENV)/.installed

# Python edits take effect at once, except helper.py, which is compiled into the shim.
BUILD_INPUTS := pyproject.toml requirements.lock CMakeLists.txt src/elbowroom/_injected/helper.py $(shell find native)

# A real GPU is used by one test at a time.
PARALLEL ?= $(if $(wildcard /dev/nvidiactl /dev/dxg),,--numprocesses auto --maxprocesses 4 --dist loadfile)

PYTHONS := $(or $(PYTHON),python3 python3.14 python3.13 python3.12 python3.11 python3.10 python)
NEW_ENOUGH := import sys; sys.exit(sys.version_info < (3, 10))

.PHONY: demo test test-fast gpu-check simulate crashes lint lock install wheel install-check
.NOTPARALLEL:

install: $(INSTALLED)

demo: $(RUNNABLE)
	$(BIN)/elbowroom demo

test: $(INSTALLED)
	$(BIN)/python -m pytest $(PARALLEL) $(TESTS)

test-fast: $(INSTALLED)
	$(BIN)/python -m pytest $(PARALLEL) -m "not slow and not gpu" $(TESTS)

# It uses the Python that has your GPU frameworks, in which Elbowroom must be installed: pip install '.[test]'
# The tests that can share the GPU run side by side, and then the others in turn. TESTS may leave either set empty,
# for which pytest exits with 5.
GPU_TESTS := $(or $(PYTHON),python3) -m pytest --require-gpu -p no:benchmark --durations 15 \
  $(or $(TESTS),tests/gpu tests/contract tests/_ray/test_real_gpu.py)
gpu-check: export PYTHONPYCACHEPREFIX ?= $(CURDIR)/build/bytecode
gpu-check: export PYTHONDONTWRITEBYTECODE :=
gpu-check:
	@began=$$(date +%s); \
	$(GPU_TESTS) -m "gpu and xdist_group" --numprocesses 5 --dist loadgroup; shared=$$?; \
	$(GPU_TESTS) -m "gpu and not xdist_group"; alone=$$?; \
	echo "gpu-check took $$(($$(date +%s) - began)) s"; \
	case $$shared$$alone in 00 | 05 | 50) ;; *) exit 1 ;; esac

simulate: $(INSTALLED)
	cd tests && $(abspath $(BIN))/python -m _core.simulation $(SEEDS)

crashes: $(INSTALLED)
	cd tests && $(abspath $(BIN))/python -m _governor.crashes $(or $(ROUNDS),1000)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	git ls-files '*.c' '*.h' '*.cu' | xargs $(BIN)/clang-format --dry-run --Werror

# The wheel and the source archive, in dist/. auditwheel fails unless the wheel suits MANYLINUX.
MANYLINUX ?= auto
PACKAGING := build/packaging
wheel: $(PACKAGING)/.tools
	rm -rf dist $(PACKAGING)/built
	$(PACKAGING)/bin/python -m build --outdir $(PACKAGING)/built
	PATH="$(abspath $(PACKAGING))/bin:$$PATH" auditwheel repair --plat $(MANYLINUX) --wheel-dir dist $(PACKAGING)/built/*.whl
	mv $(PACKAGING)/built/*.tar.gz dist

install-check: wheel
	PATH="$(abspath $(PACKAGING))/bin:$$PATH" .ci/install-check dist/*.whl

$(PACKAGING)/.tools:
	$(MAKE) VENV=$(PACKAGING) $(PACKAGING)/bin/pip
	$(PACKAGING)/bin/python -m pip install --quiet 'auditwheel>=6.3' build patchelf pipx uv
	@touch $@

lock:
	uv pip compile pyproject.toml --extra dev --universal --python-version 3.10 --no-header --no-annotate \
	  --quiet --output-file requirements.lock

# The demo does without the tests' packages, which take a gigabyte.
$(INSTALLED): EXTRAS ?= [dev]
$(RUNNABLE): EXTRAS :=
$(RUNNABLE) $(INSTALLED): $(BUILD_INPUTS) | $(BIN)/pip
	@printf '#include <stdio.h>\nint main(void) { return 0; }\n' | $(CC) -xc - -o $(VENV)/.probe || { \
	  echo "Elbowroom needs a working C compiler, and '$(CC)' is not one." \
	    "Install one (on Debian or Ubuntu: apt install gcc libc6-dev), or set CC." >&2; exit 1; }
	@rm -f $(VENV)/.probe
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint requirements.lock --editable '.$(EXTRAS)'
	@touch $(RUNNABLE) $@

# Debian's Python comes without ensurepip. There, any pip on the machine can put one into the environment.
$(BIN)/pip:
	@for python in $(PYTHONS) ""; do "$$python" -c '$(NEW_ENOUGH)' 2>/dev/null && break; done; \
	if [ -z "$$python" ]; then \
	  echo "Elbowroom needs Python 3.10 or later, and found none among: $(PYTHONS)." \
	    "Install one, or name it with PYTHON=/path/to/python." >&2; exit 1; \
	fi; \
	echo "Creating $(VENV) with $$python"; \
	[ -x $(BIN)/python ] || "$$python" -m venv --without-pip $(VENV) || exit 1; \
	if $(BIN)/python -c 'import ensurepip' 2>/dev/null; then \
	  $(BIN)/python -m ensurepip --default-pip >/dev/null && exit; \
	fi; \
	for pip in "$$python -m pip" pip3 "uv pip"; do \
	  $$pip install --quiet --target $(VENV)/.seed pip 2>/dev/null || continue; \
	  PYTHONPATH=$(VENV)/.seed $(BIN)/python -m pip install --quiet --ignore-installed pip && break; \
	done; \
	rm -rf $(VENV)/.seed; \
	[ -x $@ ] || { echo "$$python has no ensurepip, and no other pip could stand in for it." \
	  "Install it (on Debian or Ubuntu: apt install python3-venv)." >&2; exit 1; }
