"""ONNX Runtime's inference as one CUDA graph, which the first call captures."""

import numpy as np
import onnxruntime as ort

from samegraph.backends.contracts import Program, Runner
from samegraph.config.settings import Target
from samegraph.errors import Unsupported
from samegraph.graph.model import Arrays

from . import runner as plain
from .sessions import Opener, open_session, provider_for

configure = plain.configure


def create(program: Program, target: Target) -> Runner:
    return ReplayingRunner(program, target, _open)


def _open(model: bytes | str, target: Target, options: ort.SessionOptions) -> ort.InferenceSession:
    name, settings = provider_for(target)
    return open_session(model, target, options, (name, settings | {"enable_cuda_graph": "1"}))


class ReplayingRunner(plain.InferenceRunner):
    """A replay uses the addresses of the capture, so inputs and outputs never move."""

    def __init__(self, program: Program, target: Target, opener: Opener) -> None:
        if program.graph.unsupported_reason:
            raise Unsupported(
                f"a CUDA graph needs fixed shapes: {program.graph.unsupported_reason}"
            )
        super().__init__(program, target, opener, is_all_on_gpu=True)
        super().feed(self._zeros(self.graph.inputs))

    def _zeros(self, names: tuple[str, ...]) -> Arrays:
        kinds = self.graph.types
        return {name: np.zeros(kinds[name].shape, kinds[name].dtype) for name in names}

    def _bind_outputs(self) -> None:
        zeros = self._zeros(self.graph.outputs)
        self._outputs = {name: plain.on_device(x, self._memory) for name, x in zeros.items()}
        for name, value in self._outputs.items():
            self._binding.bind_ortvalue_output(name, value)

    def feed(self, inputs: Arrays) -> None:
        for name, array in inputs.items():
            self._inputs[name].update_inplace(np.asarray(array, order="C"))
        self._binding.synchronize_inputs()
