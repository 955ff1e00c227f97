"""Converts a PyTorch module with litert-torch, and runs it in LiteRT's interpreter."""

from importlib import metadata
from typing import Any

import litert_torch
from ai_edge_litert.interpreter import Interpreter

from samegraph.backends.contracts import Program, Runner
from samegraph.config.settings import Target
from samegraph.graph.model import Arrays

from ..common.engines import Float32Engine


def configure(target: Target) -> dict[str, Any]:
    return {"version": metadata.version("ai-edge-litert"), "blas": "XNNPACK"}


def create(program: Program, target: Target) -> Runner:
    return InferenceRunner(program, target)


class InferenceRunner(Float32Engine):
    name = "LiteRT"
    errors = (Exception,)

    def __init__(self, program: Program, target: Target) -> None:
        super().__init__(program, target)
        with self.refusing("convert"):
            # By default it would compute int64 as int32.
            content = litert_torch.convert(*program.native, enable_x64=True).model_content()
        with self.refusing("load"):
            self._interpreter = Interpreter(
                model_content=content,
                num_threads=target.threads,
                experimental_default_delegate_latest_features=True,  # as litert-torch does
            )
            self._interpreter.allocate_tensors()
        signature = self._interpreter._get_full_signature_list()["serving_default"]
        inputs, outputs = enumerate(self.graph.inputs), enumerate(self.graph.outputs)
        self._inputs = {name: signature["inputs"][f"args_{index}"] for index, name in inputs}
        self._outputs = {name: signature["outputs"][f"output_{index}"] for index, name in outputs}
        self.warn_of_fallback(self._undelegated_operators())

    def _undelegated_operators(self) -> set[str]:
        """The names of the operators that were not delegated."""
        # The delegated operators are still listed. The nodes that replace them come later.
        listed = self._interpreter._get_ops_details()
        producers = {int(tensor): node for node in listed for tensor in node["outputs"]}
        names, waiting = set(), list(self._outputs.values())
        while waiting:
            if node := producers.pop(waiting.pop(), None):
                names.add(node["op_name"])
                waiting += map(int, node["inputs"])
        return names - {"DELEGATE"}

    def feed(self, inputs: Arrays) -> None:
        for name, index in self._inputs.items():
            self._interpreter.set_tensor(index, inputs[name])

    def run(self) -> None:
        self._interpreter.invoke()

    def outputs(self) -> Arrays:
        return {name: self._interpreter.get_tensor(x) for name, x in self._outputs.items()}
