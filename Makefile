PYTHON ?= python3
VENV ?= .venv
BENCH_VENV ?= .venv-bench
TVM_VENV ?= .venv-tvm
GPU_VENV ?= .venv-gpu
BIN := $(VENV)/bin

.PHONY: demo test test-gpu lint bench bench-operators bench-models bench-quantised bench-ranges bench-starting bench-serving bench-tvm bench-primitives sketches
.PHONY: bench-generation bench-torch bench-gpu bench-gpu-thin bench-gpu-attention bench-gpu-quantised bench-gpu-models gpu-list

demo: $(VENV)/.installed
	$(BIN)/python -m benchmarks.demo

test: $(VENV)/.installed
	$(BIN)/python -m pytest -q -n 2 --dist loadgroup $(ARGS)

test-gpu: $(VENV)/.installed-cuda
	$(BIN)/python -m pytest -q -rs -m gpu $(ARGS)

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

sketches: $(VENV)/.installed
	$(BIN)/python -m pytest -q tests/space/test_reference_sketches.py --regenerate

bench: $(BENCH_VENV)/.installed
	$(BENCH_VENV)/bin/python -m benchmarks.cpu $(ARGS)

bench-operators: $(BENCH_VENV)/.installed
	$(BENCH_VENV)/bin/python -m benchmarks.operators $(ARGS)

bench-quantised: $(BENCH_VENV)/.installed
	$(BENCH_VENV)/bin/python -m benchmarks.quantised $(ARGS)

bench-models: $(BENCH_VENV)/.installed
	$(BENCH_VENV)/bin/python -m benchmarks.models $(ARGS)

bench-ranges: $(BENCH_VENV)/.installed
	$(BENCH_VENV)/bin/python -m benchmarks.ranges
	$(BENCH_VENV)/bin/python -m benchmarks.ranged_models

bench-starting: $(BENCH_VENV)/.installed
	$(BENCH_VENV)/bin/python -m benchmarks.starting $(ARGS)

bench-serving: $(BENCH_VENV)/.installed
	$(BENCH_VENV)/bin/python -m benchmarks.serving $(ARGS)

bench-generation: $(BENCH_VENV)/.installed
	$(BENCH_VENV)/bin/python -m benchmarks.generation $(ARGS)

bench-torch: $(BENCH_VENV)/.installed
	$(BENCH_VENV)/bin/python -m benchmarks.torch_models $(ARGS)

bench-tvm: $(BENCH_VENV)/.installed $(TVM_VENV)/.installed
	$(BENCH_VENV)/bin/python -m benchmarks.against_tvm $(TVM_VENV)/bin/python $(TVM_VENV)/runs $(ARGS)

bench-primitives: $(BENCH_VENV)/.installed $(TVM_VENV)/.installed
	$(BENCH_VENV)/bin/python -m benchmarks.primitives $(TVM_VENV)/bin/python $(ARGS)

bench-gpu: $(GPU_VENV)/.installed
	$(GPU_VENV)/bin/python -m benchmarks.gpu $(ARGS)

bench-gpu-thin: $(GPU_VENV)/.installed
	$(GPU_VENV)/bin/python -m benchmarks.gpu --thin $(ARGS)

bench-gpu-attention bench-gpu-quantised: bench-gpu-%: $(GPU_VENV)/.installed
	$(GPU_VENV)/bin/python -m benchmarks.gpu_layers $* $(ARGS)

bench-gpu-models: $(GPU_VENV)/.installed
	$(GPU_VENV)/bin/python -m benchmarks.gpu_models $(ARGS)

# All that waits for a device, the most urgent first. It goes on after a failure, and gpu.db keeps every candidate.
gpu-list:
	-$(MAKE) test-gpu
	$(MAKE) -k -j1 bench-gpu bench-gpu-attention bench-gpu-thin bench-gpu-quantised bench-gpu-models ARGS="--db gpu.db"

$(VENV)/.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -e '.[dev]'
	touch $@

$(VENV)/.installed-cuda: $(VENV)/.installed
	$(BIN)/python -m pip install -q -e '.[cuda]'
	touch $@

# The peers are no dependency of the package or its tests, so they get an environment of their own.
$(BENCH_VENV)/.installed: pyproject.toml benchmarks/requirements.txt
	test -x $(BENCH_VENV)/bin/python || $(PYTHON) -m venv $(BENCH_VENV)
	$(BENCH_VENV)/bin/python -m pip install -q -e . -r benchmarks/requirements.txt
	touch $@

$(TVM_VENV)/.installed: benchmarks/tvm-requirements.txt
	test -x $(TVM_VENV)/bin/python || $(PYTHON) -m venv $(TVM_VENV)
	$(TVM_VENV)/bin/python -m pip install -q -r benchmarks/tvm-requirements.txt
	touch $@

$(GPU_VENV)/.installed: pyproject.toml benchmarks/gpu-requirements.txt
	test -x $(GPU_VENV)/bin/python || $(PYTHON) -m venv $(GPU_VENV)
	$(GPU_VENV)/bin/python -m pip install -q -e '.[cuda]' -r benchmarks/gpu-requirements.txt
	touch $@
