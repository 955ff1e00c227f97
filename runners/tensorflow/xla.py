"""TensorFlow's runner with each phase compiled whole by XLA. Its profiler would see one kernel."""

from typing import Any

from samegraph.backends.contracts import Program, Runner
from samegraph.config.settings import Target

from . import runner


def configure(target: Target) -> dict[str, Any]:
    return runner.configure(target) | {"blas": "XLA"}


def create(program: Program, target: Target) -> Runner:
    return _XlaRunner(program, target)


class _XlaRunner(runner.TensorFlowRunner):
    compiles = True


RUNNER = _XlaRunner
