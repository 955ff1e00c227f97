PYTHON ?= python3
# Runs a module with an extra's dependencies, in .venv if this Python lacks them.
WITH = $(PYTHON) -m samegraph.bootstrap

.PHONY: test test-scaling test-versions test-all test-cuda-builds test-gpu test-gpu-all lint format

test:
	$(WITH) test pytest -n 2 --dist loadfile -m "not scaling and not versions and not cuda_builds"

test-scaling:
	$(WITH) test,cluster pytest -n 2 --dist loadfile -m scaling

test-versions:
	$(WITH) test pytest -n 2 --dist loadfile -m versions

# Hours. A run that is cut short carries on where it was, for as long as the code is the same.
test-all:
	$(WITH) test benchmarks.verdicts.matrix $(ARGS)

# Without a GPU. It installs about 35 GB.
test-cuda-builds:
	$(WITH) test pytest -m cuda_builds

# Offline, in under 8 minutes, with the frameworks that are there. It writes gpu-report.json.
test-gpu:
	$(WITH) "" benchmarks.platforms.gpu_report $(ARGS)

test-gpu-all:
	$(WITH) test pytest -m gpu

# `make measure-parity` runs benchmarks/verdicts/parity.py.
measure-%:
	$(WITH) test $(subst /,.,$(basename $(wildcard benchmarks/*/$*.py))) $(ARGS)

lint:
	$(WITH) lint ruff check .
	$(WITH) lint ruff format --check .
	$(WITH) lint mypy

format:
	$(WITH) lint ruff format .
	$(WITH) lint ruff check --fix .
