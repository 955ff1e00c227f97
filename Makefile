PYTHON ?= python3
# Runs a module with an extra's dependencies, in .venv if this Python lacks them.
WITH = $(PYTHON) -m samegraph.bootstrap

.PHONY: test test-scaling test-versions test-all test-gpu lint format

test:
	$(WITH) test pytest -n 2 --dist loadfile -m "not scaling and not versions"

test-scaling:
	$(WITH) test,cluster pytest -n 2 --dist loadfile -m scaling

test-versions:
	$(WITH) test pytest -n 2 --dist loadfile -m versions

# Hours. A run that is cut short carries on where it was, for as long as the code is the same.
test-all:
	$(WITH) test benchmarks.matrix $(ARGS)

test-gpu:
	$(WITH) test pytest -m gpu

# `make measure-parity` runs benchmarks/parity.py.
measure-%:
	$(WITH) test benchmarks.$* $(ARGS)

lint:
	$(WITH) lint ruff check .
	$(WITH) lint ruff format --check .
	$(WITH) lint mypy

format:
	$(WITH) lint ruff format .
	$(WITH) lint ruff check --fix .
