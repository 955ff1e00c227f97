"""Runs an ONNX model with graph optimisations off, to tell their faults from a kernel's."""

from samegraph.backends.contracts import Program, Runner
from samegraph.config.settings import Target

from .runner import InferenceRunner
from .sessions import open_unoptimized


def create(program: Program, target: Target) -> Runner:
    return InferenceRunner(program, target, open_unoptimized)
