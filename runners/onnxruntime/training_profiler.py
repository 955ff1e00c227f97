"""ONNX Runtime's profiler, on the sessions of the training release."""

from samegraph.backends.contracts import Profiler, Program
from samegraph.config.settings import Target
from samegraph.graph.model import Graph

from .profiler import SessionProfiler
from .runner import InferenceRunner
from .training import TrainingRunner


def create(graph: Graph, program: Program, target: Target) -> Profiler:
    runner = TrainingRunner if graph.training else InferenceRunner
    return SessionProfiler(graph, program, target, runner)
