PYTHON ?= python3
BIN := .venv/bin
BENCH ?= --write

.PHONY: install demo test lint bench accuracy robustness volumes measuring audits formats gpu-check

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[test,lint]'
	touch $@

demo: install
	$(BIN)/synapse-detect demo

# Threads that spin while they wait would take the core of the other process.
test: install
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q --numprocesses 2 --dist worksteal

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: install
	$(BIN)/python -m benchmarks.speed $(BENCH)
	$(BIN)/python -m benchmarks.scale $(BENCH)
	$(BIN)/python -m benchmarks.launches $(BENCH)

accuracy: install
	$(BIN)/python -m benchmarks.accuracy $(BENCH)
	$(BIN)/python -m benchmarks.review $(BENCH)

robustness: install
	$(BIN)/python -m benchmarks.robustness $(BENCH)
	$(BIN)/python -m benchmarks.marked_area $(BENCH)

volumes: install
	$(BIN)/python -m benchmarks.volumes $(BENCH)
	$(BIN)/python -m benchmarks.many_marks $(BENCH)

measuring: install
	$(BIN)/python -m benchmarks.measuring $(BENCH)

audits: install
	$(BIN)/python -m benchmarks.audits $(BENCH)

formats: install
	$(BIN)/python -m benchmarks.formats $(BENCH)

# Uses the environment as it is, because GPU machines are often offline.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu_check --overwrite
