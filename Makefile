PYTHON ?= python3
VERSION := $(shell sed -n 's/^__version__ = "\(.*\)"/\1/p' worker/rankwise/__init__.py)

REGISTRY ?= localhost/rankwise
TAG ?= $(VERSION)
ENGINE ?= $(notdir $(firstword $(foreach name,docker podman buildah,$(shell command -v $(name)))))
# Empty means the default in the Containerfile.
OPERATOR_BASE ?=
WORKER_BASE ?=
IMAGES ?= operator worker example
BUILD_FLAGS ?=
PYTEST_FLAGS ?=
# How many tests run at once. Many spend half their time waiting, so this is more than the 2 cores.
WORKERS ?= 4
ROUNDS ?= 20
FAULTS ?= 100
# The PyTorch that runs on the GPU stand-in, and all those that test-versions tries.
TORCH ?= 2.14.1
TORCH_VERSIONS ?= 2.6.0 2.9.0 2.14.1

# Some machines set this. Each process of each test would then compile PyTorch's source again.
unexport PYTHONDONTWRITEBYTECODE

UNIT_TESTS := tests/worker tests/operator tests/cli tests/release tests/packaging/test_docs.py
IN_VENV := PATH="$(CURDIR)/.venv/bin:$(CURDIR)/.tools/bin:$$PATH"
TEST_BED := tests/cluster/cluster.sh
TORCH_VENV := .tools/torch-$(TORCH)
GPUSIM_SOURCES := tests/gpusim/build.sh $(shell find tests/gpusim/src -type f)
BUILD = $(or $(ENGINE),$(error install Docker, Podman or Buildah)) build $(BUILD_FLAGS)

.PHONY: help demo check unit-tests test test-nccl test-versions lint gpusim gpusim-if-possible bench pictures soak generate
.PHONY: images operator-image worker-image example-image push

help: ## List these targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 15

demo: .venv/.demo ## Run a job on this machine that crashes, and goes on from the same step
	$(IN_VENV) rankwise run --local -f examples/resuming/loop.yaml

check: ## Lint, and run the unit tests; under a minute
	$(MAKE) --no-print-directory -j 2 lint unit-tests

unit-tests: .venv/.test
	$(IN_VENV) pytest -q -n 3 --dist loadgroup $(UNIT_TESTS) $(PYTEST_FLAGS)

test: ## Lint and test; the NCCL and cluster tests run if this machine can
	$(MAKE) --no-print-directory -j 2 lint gpusim-if-possible
	$(IN_VENV) pytest -n $(WORKERS) --dist loadgroup --torch $(TORCH) $(PYTEST_FLAGS)

test-nccl: .venv/.test gpusim ## Run all NCCL tests on the GPU stand-in, with the PyTorch version TORCH
	$(IN_VENV) pytest -n 2 --dist loadgroup -m nccl --torch $(TORCH) --extended $(PYTEST_FLAGS)

test-versions: ## Run test-nccl for each of TORCH_VERSIONS
	@failed=; for version in $(TORCH_VERSIONS); do \
	  $(MAKE) --no-print-directory test-nccl TORCH=$$version || failed="$$failed $$version"; \
	done; [ -z "$$failed" ] || { echo "Failed with PyTorch$$failed" >&2; exit 1; }

gpusim: $(TORCH_VENV)/gpusim/libgpusim.so ## Install PyTorch's CUDA build TORCH, and build the GPU stand-in for it

gpusim-if-possible:
	@if tests/gpusim/check-machine.sh; then $(MAKE) --no-print-directory gpusim; \
	else echo "Going on without it; the NCCL tests will be skipped." >&2; fi

lint: .venv/.test ## Run ruff, mypy and import-linter
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports

bench: .venv/.bench gpusim ## Measure the figures in docs/performance.md; the last part needs the test bed
	$(IN_VENV) python benchmarks/preflight.py
	$(IN_VENV) python benchmarks/step_time.py
	$(IN_VENV) python benchmarks/barrier.py
	$(IN_VENV) python -m benchmarks.nccl_restart
	$(IN_VENV) python -m benchmarks.snapshots
	$(TEST_BED) up
	trap '$(TEST_BED) down' EXIT; tests/cluster/images.sh && \
	  $(TEST_BED) exec .venv/bin/python -m benchmarks.recovery && \
	  $(TEST_BED) exec .venv/bin/python -m benchmarks.recovery.resizing && \
	  $(TEST_BED) exec .venv/bin/python -m benchmarks.recovery.editing && \
	  $(TEST_BED) exec .venv/bin/python -m benchmarks.scale

pictures: .venv/.test ## Draw the README's pictures from a real run, on the test bed
	$(TEST_BED) up
	trap '$(TEST_BED) down' EXIT; tests/cluster/images.sh && \
	  $(IN_VENV) $(TEST_BED) exec python -m docs.pictures

soak: .venv/.test gpusim ## Run the extended tests and 10,000 simulated histories, throw FAULTS faults at one job and a quarter as many at one with a spare, and run each faulty or slow script ROUNDS times
	$(IN_VENV) pytest -n 2 -m extended --extended
	$(IN_VENV) pytest -q -n 2 tests/simulation --seeds 400
	$(IN_VENV) pytest tests/cluster/test_soak.py --faults $(FAULTS) -s
	$(IN_VENV) pytest tests/cluster/test_soak_resizing.py --extended --faults $$(($(FAULTS) / 4)) -s
	$(IN_VENV) pytest tests/faults/test_verdicts.py --rounds $(ROUNDS) -n $$(($$(getconf _NPROCESSORS_ONLN) + 1))
	$(IN_VENV) pytest tests/slow/test_alarms.py --extended --rounds $(ROUNDS) -n $$(($$(getconf _NPROCESSORS_ONLN) + 1))

generate: .venv/.test ## Write the CRD and the field reference from the model
	.venv/bin/python -m rankwise_operator.api.generate

images: operator-image example-image ## Build the operator, worker base and example images

operator-image:
	$(BUILD) $(OPERATOR_BASE:%=--build-arg BASE=%) -f images/operator.Containerfile -t $(REGISTRY)/operator:$(TAG) .

worker-image:
	$(BUILD) $(WORKER_BASE:%=--build-arg BASE=%) -f images/worker.Containerfile -t $(REGISTRY)/worker:$(TAG) .

example-image: worker-image
	$(BUILD) --build-arg BASE=$(REGISTRY)/worker:$(TAG) -f examples/image/Containerfile -t $(REGISTRY)/example:$(TAG) examples/image

push: ## Push IMAGES, by default all three, to REGISTRY
	for image in $(IMAGES); do $(ENGINE) push $(REGISTRY)/$$image:$(TAG) || exit; done

.venv/bin/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Rankwise needs Python 3.11 or newer; name one, as in: make demo PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/.demo .venv/.test .venv/.bench: .venv/.%: pyproject.toml constraints.txt | .venv/bin/pip
	.venv/bin/pip install --constraint constraints.txt --editable '.[$*]'
	touch $@

$(TORCH_VENV)/.installed: tests/gpusim/install.sh constraints.txt
	@tests/gpusim/check-machine.sh
	tests/gpusim/install.sh $(PYTHON) $(TORCH_VENV) $(TORCH)
	touch $@

$(TORCH_VENV)/gpusim/libgpusim.so: $(TORCH_VENV)/.installed $(GPUSIM_SOURCES)
	tests/gpusim/build.sh $(TORCH_VENV)
