"""The worker of a backend for an engine that reads ONNX, written with the public API alone."""

import onnx
from onnx.reference import ReferenceEvaluator

from samegraph.extending import Program, Runner, to_onnx


def configure(target):
    return {"version": onnx.__version__}


def convert(graph, target, source):
    model = onnx.load_from_string(to_onnx(graph))
    onnx.checker.check_model(model, full_check=True)
    return Program(graph, ReferenceEvaluator(model), {})


class EvaluatorRunner(Runner):
    def feed(self, inputs):
        self.inputs = inputs

    def inference(self):
        self.results = self.program.native.run(list(self.graph.outputs), self.inputs)

    def synchronize(self):
        pass

    def outputs(self):
        return dict(zip(self.graph.outputs, self.results, strict=True))


create = EvaluatorRunner
