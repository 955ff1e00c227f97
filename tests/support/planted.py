"""Real backends with one fault planted in each.

In a worker this file is both the converter and the runner, and wraps the real ones. As a script it
is the command line, where `onnxruntime+segfault` then names a backend.
"""

import os
import signal
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from samegraph.backends.catalogue import ALL, BACKENDS
from samegraph.backends.definition import Backend, RunnerSpec
from samegraph.graph.model import Node, TensorType
from samegraph.graph.operators import with_nodes_replaced
from samegraph.plugins import load_plugin

_PHASES = ("inference", "forward", "backward", "iteration")
_CALLS_BEFORE_A_FAULT = 3  # past the first call, so that the fault comes once all looks well


def second_conv(graph):
    return graph.nodes_of("Conv")[1]


def _with_scaled_operand(graph, node, position, keep_value, excess=0.001):
    """If `keep_value`, a constant is taken off again, so that only its gradient changes."""
    name = node.inputs[position]
    value, kind = graph.weights[name], graph.types[name]
    offset = -excess * value if keep_value else np.zeros_like(value)
    constants = {"factor": np.full_like(value, 1 + excess), "offset": offset}
    inputs = (*node.inputs[:position], "planted", *node.inputs[position + 1 :])
    changed = [
        Node(node.name, "Mul", (name, "factor"), "scaled"),
        Node(node.name, "Add", ("scaled", "offset"), "planted"),
        replace(node, inputs=inputs),
    ]
    return replace(
        graph,
        nodes=tuple(new for old in graph.nodes for new in (changed if old is node else [old])),
        types=graph.types | dict.fromkeys([*constants, "scaled", "planted"], kind),
        weights=graph.weights | constants,
    )


def _weight_gradient(graph):
    if len(graph.nodes_of("Conv")) < 2:
        return graph
    return _with_scaled_operand(graph, second_conv(graph), 1, keep_value=True)


def _weight_value(graph, excess=0.001):
    if len(graph.nodes_of("Conv")) < 2:
        return graph
    return _with_scaled_operand(graph, second_conv(graph), 1, keep_value=False, excess=excess)


def _changing(op, change):
    return lambda graph: replace(
        graph, nodes=tuple(change(node) if node.op == op else node for node in graph.nodes)
    )


def _setting(op, **attributes):
    return _changing(op, lambda node: replace(node, attributes=node.attributes | attributes))


def _skipped_relu(graph):
    """Each node is right, but dense layers that read a ReLU are wired to its input."""
    before = {node.output: node.inputs[0] for node in graph.nodes_of("Relu")}

    def rewire(node):
        return replace(node, inputs=tuple(before.get(name, name) for name in node.inputs))

    return _changing("Gemm", rewire)(graph)


def _late_relu(graph, by):
    """As by the rounding of the nodes before it, so not where it is checked alone."""
    for node in (x for x in graph.nodes_of("Relu") if x.inputs[0] not in graph.weights):
        kind, early = graph.types[node.output], f"before {node.output}"
        steps = [
            Node(node.name, "Sub", (*node.inputs, "by"), early),
            replace(node, inputs=(early,)),
        ]
        graph = replace(
            graph,
            nodes=tuple(new for old in graph.nodes for new in (steps if old is node else [old])),
            types=graph.types | {early: kind, "by": TensorType(())},
            weights=graph.weights | {"by": np.array(by, np.float32)},
        )
    return graph


def _last_filter(graph):
    if len(graph.nodes_of("Conv")) < 2:
        return graph
    filters = graph.weights[name := second_conv(graph).inputs[1]].copy()
    filters[-1] *= 1.01
    return replace(graph, weights=graph.weights | {name: filters})


def _steep_edge(graph):
    """The gradient that a convolution passes to a ReLU is 2% too large, at the first such pair."""
    relus = {node.output for node in graph.nodes_of("Relu")}
    node = next((x for x in graph.nodes_of("Conv") if x.inputs[0] in relus), None)

    def rule(x, *rest, **attributes):
        detached = (x * 2.0**30).apply("Floor") * 2.0**-30
        return (x + (x - detached) * 0.02).apply("Conv", *rest, **attributes)

    return with_nodes_replaced(graph, lambda each: rule if each is node else None)


_GRAPH_FAULTS = {
    "late-relu": partial(_late_relu, by=2.0**-18),
    "last-filter": _last_filter,
    "steep-edge": _steep_edge,
    "weight-gradient": _weight_gradient,
    "float32-gradient": _weight_gradient,
    "weight-value": _weight_value,
    "one-rounding": partial(_weight_value, excess=2.0**-24),
    "wiring": _skipped_relu,
    "norm-epsilon": _setting("BatchNormalization", epsilon=1e-3),
    "norm-momentum": _setting("BatchNormalization", momentum=0.99),
    "dropout-ratio": _setting("Dropout", ratio=0.27),
}


def _wrap(runner, phases, wrapper):
    for phase in phases:
        setattr(runner, phase, wrapper(getattr(runner, phase)))


def _slow(factor, runner):
    def slowed(call):
        def phase():
            start = time.perf_counter()
            call()
            runner.synchronize()
            end = start + factor * (time.perf_counter() - start)
            while time.perf_counter() < end:
                pass

        return phase

    _wrap(runner, ["inference"], slowed)


def _later(fault, phases=_PHASES):
    def plant(runner):
        calls = iter(range(_CALLS_BEFORE_A_FAULT))
        _wrap(runner, phases, lambda call: lambda: fault() if next(calls, None) is None else call())

    return plant


def _segfault():
    os.kill(os.getpid(), signal.SIGSEGV)


def _segfault_in_rounds(runner):
    """Each call wakes the worker: to name its libraries, to warm up, and then once per block."""
    wakings = iter(range(3))
    signal.signal(signal.SIGCONT, lambda *_: _segfault() if next(wakings, None) is None else None)


def _exception_in_loadgen(runner):
    inference = runner.inference
    runner.inference = lambda: {}["planted"] if "mlperf_loadgen" in sys.modules else inference()


def _hang():
    print("hanging", flush=True)
    time.sleep(3600)


def _no_update(runner):
    """Only in the network itself, so that the optimiser's own check passes."""
    if runner.graph.nodes_of("Gemm"):
        runner.iteration = lambda: (runner.forward(), runner.backward())


def _no_backward(runner):
    runner.iteration = runner.forward


def _first_samples_only(runner):
    feed = runner.feed
    runner.feed = lambda inputs: feed({k: v[np.arange(len(v)) % 2] for k, v in inputs.items()})


def _double_rate(runner):
    restart = runner.restart
    runner.restart = lambda weights, rate: restart(weights, 2 * rate)


def _other_variance(runner):
    runner.biased_running_variance = not runner.biased_running_variance


def _not_finite(runner):
    outputs = runner.outputs
    runner.outputs = lambda: {name: array * np.nan for name, array in outputs().items()}


def _allocate_too_much_once():
    marker = Path(os.environ["PLANTED_MARKER"])
    if not marker.exists():
        marker.touch()
        raise MemoryError("planted")


def _allocate_too_much_above_batch_2(runner):
    if runner.graph.types[runner.graph.inputs[0]].shape[0] > 2:
        raise MemoryError("planted")


_RUNNER_FAULTS = {
    "allocation-once": _later(_allocate_too_much_once),
    "allocation-above-batch-2": _allocate_too_much_above_batch_2,
    "slow": partial(_slow, 1.1),
    "slower": partial(_slow, 1.3),
    "segfault": _later(_segfault),
    "segfault-in-rounds": _segfault_in_rounds,
    "killed": _later(lambda: os.kill(os.getpid(), signal.SIGKILL)),
    "exit": _later(lambda: os._exit(3)),
    "allocation": _later(lambda: np.empty(2**60, np.uint8)),
    "exception": _later(lambda: {}["planted"]),
    "exception-in-loadgen": _exception_in_loadgen,
    "hang": _later(_hang),
    "hang-in-training": _later(_hang, ["iteration"]),
    "hang-in-the-gate": lambda runner: setattr(runner, "outputs", _hang),
    "no-update": _no_update,
    "no-backward": _no_backward,
    "first-samples-only": _first_samples_only,
    "double-rate": _double_rate,
    "other-variance": _other_variance,
    "not-finite": _not_finite,
    "not-finite-inference": lambda runner: runner.graph.training or _not_finite(runner),
}


def _as_obeyed(target):
    is_deaf = os.environ["PLANTED_FAULT"] == "always-fp32"
    return replace(target, precision="fp32") if is_deaf else target


def configure(target):
    return load_plugin(os.environ["PLANTED_RUNNER"]).configure(_as_obeyed(target))


def data_formats(graph, target):
    offer = getattr(load_plugin(os.environ["PLANTED_CONVERTER"]), "data_formats", None)
    return offer(graph, target)[:1] if offer else ("nchw",)


def convert(graph, target, source):
    name = os.environ["PLANTED_FAULT"]
    if name in _GRAPH_FAULTS and not (name.startswith("float32") and target.precision == "fp64"):
        graph, source = _GRAPH_FAULTS[name](graph), None
    return load_plugin(os.environ["PLANTED_CONVERTER"]).convert(graph, _as_obeyed(target), source)


def create(program, target):
    runner = load_plugin(os.environ["PLANTED_RUNNER"]).create(program, _as_obeyed(target))
    if fault := _RUNNER_FAULTS.get(os.environ["PLANTED_FAULT"]):
        fault(runner)
    return runner


def planted_in(backend, fault):
    runners = {}
    for mode, engine in backend.runners.items():
        variables = engine.framework.variables | {
            "PLANTED_FAULT": fault,
            "PLANTED_CONVERTER": backend.converter,
            "PLANTED_RUNNER": engine.plugin,
        }
        runners[mode] = RunnerSpec(replace(engine.framework, variables=variables), __file__)
    return Backend(__file__, runners)


def planted_backends():
    faults = [*_GRAPH_FAULTS, *_RUNNER_FAULTS, "always-fp32"]
    alone = {
        f"{name}+{fault}": planted_in(BACKENDS[name], fault) for name in ALL for fault in faults
    }
    return alone | load_plugin(str(Path(__file__).with_name("planted_replicas.py"))).backends()


if __name__ == "__main__":
    from samegraph.cli.main import main

    BACKENDS.update(planted_backends())
    sys.exit(main())
