PYTHON ?= python3
# Runs Python with an extra's dependencies, in .venv if this Python lacks them.
WITH = $(PYTHON) -m samegraph.bootstrap

.PHONY: test test-quick test-scaling test-versions test-engines test-all test-cuda-builds test-gpu test-gpu-all lint format

test:
	$(WITH) test -m pytest -n 2 --dist loadfile -m "not scaling and not versions and not engines and not cuda_builds"

# The unit tests, which need no framework.
test-quick:
	$(WITH) test -m pytest tests/unit

test-scaling:
	$(WITH) test,cluster -m pytest -n 2 --dist loadfile -m scaling

test-versions:
	$(WITH) test -m pytest -n 2 --dist loadfile -m versions

# OpenCV, LiteRT, ExecuTorch and IREE. It installs about 11 GB.
test-engines:
	$(WITH) test -m pytest -n 2 --dist loadgroup -m engines

# Hours. A run that is cut short carries on where it was, for as long as the code is the same.
test-all:
	$(WITH) test -m benchmarks.verdicts.matrix $(ARGS)

# Without a GPU. It installs about 35 GB.
test-cuda-builds:
	$(WITH) test -m pytest -m cuda_builds

# Offline, in under 8 minutes, with the frameworks that are there. It writes gpu-report.json.
test-gpu:
	$(WITH) "" -m benchmarks.platforms.gpu_report $(ARGS)

test-gpu-all:
	$(WITH) test -m pytest -m gpu

# `make measure-parity` runs benchmarks/verdicts/parity.py.
measure-%:
	$(WITH) test -m $(subst /,.,$(basename $(wildcard benchmarks/*/$*.py))) $(ARGS)

lint:
	$(WITH) lint -m ruff check .
	$(WITH) lint -m ruff format --check .
	$(WITH) lint -m mypy
	$(WITH) lint -c "from importlinter.cli import lint_imports_command as main; main()" --no-cache

format:
	$(WITH) lint -m ruff format .
	$(WITH) lint -m ruff check --fix .
