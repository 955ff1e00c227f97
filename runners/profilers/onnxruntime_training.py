"""The same profiler, on the sessions of the training release."""

from samegraph.contracts import Profiler, Program, Target
from samegraph.graph.model import Graph

from ..onnxruntime import InferenceRunner
from ..onnxruntime_training import TrainingRunner
from .onnxruntime import SessionProfiler


def create(graph: Graph, program: Program, target: Target) -> Profiler:
    runner = TrainingRunner if graph.training else InferenceRunner
    return SessionProfiler(graph, program, target, runner)
