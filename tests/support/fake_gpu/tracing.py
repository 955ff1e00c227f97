"""A worker that traces a framework's CUDA program on the CPU, and runs none of it."""

import re
from collections import Counter
from dataclasses import replace
from unittest import mock

from samegraph.plugins import load_plugin
from samegraph.worker import backend_service

_GPU = "/job:localhost/replica:0/task:0/device:GPU:0"


class Service(backend_service.Service):
    def _program(self, **changes):
        target = replace(self._builder.target, **changes)
        return replace(self._builder, target=target).convert(self._graph, self._source)

    def tensorflow_function(self, data_format):
        """The training step's two passes, in the kernels that a GPU gets."""
        import tensorflow as tf

        converter = load_plugin("converters.tensorflow")
        target = replace(self._builder.target, data_format=data_format)
        program = converter.program_of(converter.OPERATORS.lower(self._graph), target, "GPU")
        graph = program.graph

        def passes(*inputs):
            with tf.GradientTape() as tape:
                outputs = program.native(*inputs)
            weights = [program.handles[name] for name in graph.parameters]
            return tape.gradient(outputs[graph.outputs.index(graph.loss)], weights)

        specs = [tf.TensorSpec(graph.types[x].shape, graph.types[x].dtype) for x in graph.inputs]
        return tf.function(passes, autograph=False).get_concrete_function(*specs)

    def tensorflow_without_gpu_kernel(self):
        """It takes TensorFlow's CUDA build to know."""
        operations = self.tensorflow_function("nchw").graph.get_operations()
        return load_plugin("runners.tensorflow.kernels").without_kernel(operations, "GPU")

    def grappler_on_a_gpu(self, data_format, as_configured):
        """The convolutions' layouts and the transposes, after Grappler on a made-up GPU."""
        import tensorflow as tf
        from tensorflow.core.protobuf import device_properties_pb2
        from tensorflow.python.eager import context
        from tensorflow.python.grappler import cluster, tf_optimizer

        function = self.tensorflow_function(data_format)
        graph = function.graph
        model = tf.compat.v1.train.export_meta_graph(graph_def=graph.as_graph_def(), graph=graph)
        for node in model.graph_def.node:
            node.device = _GPU
        model.collection_def["train_op"].node_list.value.extend(x.name for x in function.outputs)
        gpu = device_properties_pb2.NamedDevice(name=_GPU)
        gpu.properties.type, gpu.properties.environment["architecture"] = "GPU", "8.6"
        gpu.properties.num_cores, gpu.properties.frequency = 80, 1500
        if as_configured:
            load_plugin("runners.tensorflow.runner").set_graph_optimizers("cuda")
        config = context.context().config
        load_plugin("runners.tensorflow.runner").set_graph_optimizers("cpu")
        config.graph_options.rewrite_options.min_graph_nodes = -1
        nodes = tf_optimizer.OptimizeGraph(
            config, model, cluster=cluster.Cluster(devices=[gpu])
        ).node
        layouts = {x.attr["data_format"].s.decode() for x in nodes if "Conv2D" in x.op}
        return sorted(layouts), Counter(node.op for node in nodes)["Transpose"]

    def jax_types_for_cuda(self):
        """The element types in the step, as it is lowered for CUDA."""
        import jax

        runner = load_plugin("runners.jax.runner").JaxTrainer(
            self._program(device="cuda"), self._builder.target
        )
        runner.restart({x: runner.graph.weights[x] for x in runner.graph.state}, 0.1)
        runner.feed(runner.program.layout.store(self._ref.batch(self._graph, 0)))
        operands = runner._learnt, runner._running, runner._inputs, runner._rate
        lowered = jax.jit(runner._step).trace(*operands).lower(lowering_platforms=("cuda",))
        return sorted(set(re.findall(r"x(b?f\d+)>", lowered.as_text())))

    def pytorch_training_bytes(self):
        """Weights, gradients and saved activations, on a device where a CPU tensor is an error."""
        import torch

        placing = load_plugin("converters.pytorch.placement")
        with mock.patch.object(placing, "set_format"):
            program = self._program(device="meta")
        graph, storages = program.graph, {}

        def note(tensor):
            storage = tensor.untyped_storage()
            storages[storage._cdata] = storage
            return tensor

        inputs = [
            torch.empty(kind.shape, dtype=getattr(torch, kind.dtype), device="meta")
            for kind in map(graph.types.get, graph.inputs)
        ]
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            outputs = program.native(*inputs)
        outputs[graph.outputs.index(graph.loss)].backward()
        for parameter in program.native.parameters():
            note(parameter)
            note(parameter if parameter.grad is None else parameter.grad)
        return sum(storage.nbytes() for storage in storages.values())
