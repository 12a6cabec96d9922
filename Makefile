PYTHON ?= python3
BIN := .venv/bin

TORCH_ENDS ?= 2.11.0 2.16.0
CORE_TESTS := tests/engine tests/kernels tests/pretended tests/release tests/models/attention \
    tests/models/test_compiling.py

.PHONY: install quickstart quick test test-torch-ends lint gpu-check

install: .venv/installed

.venv/installed: setup.py constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

quickstart: install
	$(BIN)/dstrain train quickstart
	$(BIN)/dstrain generate runs/quickstart --show-steps --prompt 'Heute sucht die Lehrerin einen roten Hut.'

gpu-check: install
	$(BIN)/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available() and "PyTorch sees no GPU here.")'
	HF_HUB_OFFLINE=1 $(BIN)/pytest -m gpu
	$(BIN)/python benchmarks/kernel_speed.py
	HF_HUB_OFFLINE=1 $(BIN)/python benchmarks/xl_step.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

quick: lint
	$(BIN)/pytest --quick --numprocesses 2 --dist loadfile -rfE

test: lint
	$(BIN)/python -m compileall -q dstrain tests  # or each of the many ranks may compile them again
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# The oldest and the newest torch, each with its own Triton, in front of the other packages in .venv.
test-torch-ends: $(TORCH_ENDS:%=.venv/torch-%/torch)
	for version in $(TORCH_ENDS); do \
	    PYTHONPATH=$(CURDIR)/.venv/torch-$$version $(BIN)/python -c 'import torch; print(torch.__version__)' && \
	    PYTHONPATH=$(CURDIR)/.venv/torch-$$version $(BIN)/pytest --numprocesses 2 --dist loadfile $(CORE_TESTS) \
	    || exit; \
	done

.venv/torch-%/torch: | install
	$(BIN)/pip install --quiet --no-warn-conflicts --target $(@D) torch==$*
