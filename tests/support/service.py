"""A backend's worker that can be set up more than once, and lets tests look inside."""

import os
import sys
from collections import Counter

from samegraph.plugins import load_plugin
from samegraph.workers import backend_service, reference_service


class Service(backend_service.Service, reference_service.Service):
    def start(self, variables, **arguments):
        os.environ.update(variables)
        self._timed = None
        return super().start(**arguments)

    def imported(self):
        return sorted(sys.modules)

    def zoo_parameters(self, model):
        import torch

        with torch.device("meta"):
            network = load_plugin("zoo.modules").build(model)
        return sum(parameter.numel() for parameter in network.parameters())

    def tensorflow_operators(self, phase):
        """The operators that a phase runs, after Grappler and oneDNN have had their way."""
        from tensorflow.python.eager import context

        executable = self._builder.build(self._graph)
        executable.restart()
        executable.feed(load_plugin("data.synthetic").batch(self._graph, 0))
        if phase == "backward":
            executable.runner.forward()
        context.enable_run_metadata()
        getattr(executable.runner, phase)()
        functions = context.export_run_metadata().function_graphs
        context.disable_run_metadata()
        return Counter(node.op for graph in functions[-1].partition_graphs for node in graph.node)
