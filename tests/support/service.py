"""A backend's worker that can be set up more than once, and lets tests look inside."""

import os
import sys
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np

from samegraph.config.model_spec import ModelSpec
from samegraph.errors import Unsupported, summary
from samegraph.graph.passes.modes import without_dropout
from samegraph.parity.observation import GRADIENT, OUTPUT, observe
from samegraph.parity.reference_data import ReferenceData
from samegraph.plugins import load_plugin
from samegraph.reference_worker import service
from samegraph.worker import backend_service
from samegraph.worker.timing.profiling import take_profile


class Service(backend_service.Service, service.Service):
    def start(self, variables, **arguments):
        os.environ.update(variables)
        self._timed = None
        return super().start(**arguments)

    def imported(self):
        return sorted(sys.modules)

    def conform(self, folder):
        """Run one case, and compare entry by entry as ONNX's own runner does."""
        case = ReferenceData(Path(folder)).program()
        try:
            observed = observe(self._builder.build(case.graph), case.inputs)
        except Unsupported as error:
            return f"refused: {error}"
        except Exception as error:
            return f"crashed: {summary(error)}"
        for kind, group in case.expected.items():
            for name, expected in group.items():
                actual = observed[kind][name]
                if actual.shape != expected.shape or (
                    kind == OUTPUT and actual.dtype != expected.dtype
                ):
                    return f"wrong: {name} is {actual.dtype} {actual.shape}"
                if not np.allclose(actual, expected, rtol=1e-3, atol=1e-5, equal_nan=True):
                    return f"wrong: {name} is {actual.ravel()[:6]}, not {expected.ravel()[:6]}"
        return "pass"

    def converted_operators(self, folder):
        graph = ReferenceData(Path(folder)).program().graph
        program = self._builder.convert(graph)
        if hasattr(program.native, "code"):  # PyTorch's program keeps the graph as it came
            return [
                getattr(node.target, "__name__", "").title() for node in program.native.graph.nodes
            ]
        return [node.op for node in program.graph.nodes]

    def optimise(self, original, result):
        import onnxruntime as ort

        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = result
        ort.InferenceSession(original, options, ["CPUExecutionProvider"])

    def operator_times(self):
        batch = self._ref.batch(self._graph, 0)
        return take_profile(self._builder, self._graph, self._source, batch)

    def last_outputs(self):
        return {name: x.tolist() for name, x in self._executable.outputs().items()}

    def interpreter(self):
        return sys.executable

    def zoo_network(self, model, **changes):
        """How many parameters it trains, and the shape of its first output."""
        import torch

        modules, spec = load_plugin("zoo.modules"), ModelSpec("zoo", model, model, **changes)
        with torch.device("meta"):
            network = modules.build(spec).eval()
            made = network(*modules.examples(spec).values()) if changes else None
        count = sum(x.numel() for x in network.parameters() if x.requires_grad)
        first = made[0] if isinstance(made, tuple) else made
        return count, first is not None and list(first.shape)

    def losses_at_rates(self, rates, stop):
        """Of a run, and of what follows if a new program takes its state after `stop` steps."""
        graph = without_dropout(self._graph)

        def run(executable, numbers):
            for number in numbers:
                executable.runner.set_learning_rate(rates[number])
                executable.feed(load_plugin("data.synthetic").batch(graph, number % 2))
                executable.runner.iteration()
                yield executable.outputs()[graph.loss].item()

        first, second = self._builder.build(graph), self._builder.build(graph)
        first.restart()
        losses = list(run(first, range(stop)))
        second.restart(first.state())
        if moments := first.moments():
            second.set_moments(moments, stop)
        rest = range(stop, len(rates))
        return losses + list(run(first, rest)), list(run(second, rest))

    def write_shard(self, path, images, labels):
        """With TensorFlow's own writer."""
        import tensorflow as tf

        with tf.io.TFRecordWriter(path) as writer:
            for image, label in zip(images, labels, strict=True):
                example = tf.train.Example()
                example.features.feature["image/encoded"].bytes_list.value.append(
                    bytes.fromhex(image)
                )
                example.features.feature["image/class/label"].int64_list.value.append(label)
                example.features.feature["image/object/bbox/xmin"].float_list.value.append(0.5)
                writer.write(example.SerializeToString())

    def outputs_for(self, batches):
        """Each batch runs twice, and no output is looked at until all have run."""
        executable, results = self._builder.build(self._graph, self._source), []
        for batch in batches:
            kinds = self._graph.types
            executable.feed({name: np.array(x, kinds[name].dtype) for name, x in batch.items()})
            executable.runner.inference()
            executable.runner.inference()
            results.append(executable.outputs())
        return [{name: [x.dtype.name, x.tolist()] for name, x in each.items()} for each in results]

    def load_without_probe(self, **arguments):
        with mock.patch.object(backend_service, "check_arithmetic"):
            return self.load(**arguments)

    def steps_around_an_overflow(self, rate):
        """The largest change to a weight by a step that overflows, and the next step's error."""
        executable, weights = self._builder.build(self._graph), self._graph.weights
        batch = self._ref.batch(self._graph, 0)
        gradients = observe(executable, batch)[GRADIENT]
        executable.restart(learning_rate=rate)
        distances = []
        for inputs, taken in [({"input": np.full_like(batch["input"], np.inf)}, 0), ({}, rate)]:
            executable.feed(batch | inputs)
            executable.runner.iteration()
            state = executable.state()
            errors = [state[name] - weights[name] + taken * x for name, x in gradients.items()]
            distances.append(float(np.max([np.abs(error).max() for error in errors])))
        return distances

    def openvino_settings(self, names, overrides):
        """What the compiled model says of itself, had the runner asked for `overrides` too."""
        runner = self._builder.runner
        settings = runner.settings_for(self._builder.target) | overrides
        with mock.patch.object(runner, "settings_for", return_value=settings):
            compiled = self._builder.build(self._graph, self._source).runner.compiled
        is_static = all(port.partial_shape.is_static for port in compiled.inputs)
        return {name: str(compiled.get_property(name)) for name in names} | {"static": is_static}

    def openvino_requests(self):
        """The hint and streams of the compiled model, and each request's first output."""
        self.build()
        runner = self._timed.runner
        hint, streams = map(runner.compiled.get_property, ("PERFORMANCE_HINT", "NUM_STREAMS"))
        outputs = [request.output_tensors[0].data.tolist() for request in runner._requests]
        return str(hint), int(streams), runner.batches_per_call, outputs

    def onnxruntime_session(self):
        """The optimisation level, the spinning and the providers that the timed session reports."""
        self.build()
        session = self._timed.runner._session
        options = session.get_session_options()
        spinning = options.get_session_config_entry("session.intra_op.allow_spinning")
        return options.graph_optimization_level.name, spinning, session.get_providers()

    def build_with_provider(self, name):
        """Build as if the `provider` option stood for this one."""
        sessions = load_plugin("runners.onnxruntime.sessions")
        placement = load_plugin("runners.onnxruntime.placement")
        target = replace(self._asked.target, engine_options={"provider": "dnnl"})
        self._asked = replace(self._asked, target=target)
        with (
            mock.patch.object(sessions, "provider_for", return_value=(name, {})),
            mock.patch.object(placement, "provider_for", return_value=(name, {})),
        ):
            return self.build()

    def inductor_settings(self, names):
        """Inductor's settings when it starts to lower the model. Nothing is compiled."""
        from torch._inductor import config, graph

        seen = {}

        def stop(*_):
            seen.update({name: getattr(config, name) for name in names})
            raise RuntimeError("stopped before the C++ compiler")

        with (
            config.patch(force_disable_caches=True),
            mock.patch.object(graph.GraphLowering, "run", stop),
            suppress(RuntimeError),
        ):
            self.build()
        return seen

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

    def tensorflow_pads(self):
        """The explicit pads of the operators that take some, and any operator that only pads."""
        import tensorflow as tf

        program = self._builder.convert(self._graph)
        kinds = [program.graph.types[name] for name in program.graph.inputs]
        traced = tf.function(program.native, autograph=False).get_concrete_function(
            *(tf.TensorSpec(kind.shape, kind.dtype) for kind in kinds)
        )
        return {
            node.op: list(node.attr["explicit_paddings"].list.i)
            for node in traced.graph.as_graph_def().node
            if "explicit_paddings" in node.attr or node.op.startswith("Pad")
        }

    def onnxruntime_operators(self):
        """Those of the training model, with its gradients."""
        import onnx

        runners = load_plugin("runners.onnxruntime.training")
        opener = mock.Mock(wraps=runners.open_session)
        runners.TrainingRunner(self._builder.convert(self._graph), self._builder.target, opener)
        model = onnx.load_from_string(opener.call_args_list[0].args[0])
        return [node.op_type for node in model.graph.node]

    def check_grouped(self, reference_data):
        """The verdict with MXNet's updates as on a GPU, and how often those were chosen."""
        updates = load_plugin("runners.mxnet.optimizers")
        with mock.patch.object(updates, "suits_multi_tensor_kernels", return_value=True) as choice:
            return self.check(reference_data), choice.call_count
