"""The ready-made importer onnx2torch, given the graph as ONNX in the last opset that it follows.

A user's own file is not passed on, since the importer refuses what exporters write today. It has
no losses, so those are added to its module, as its users add theirs.
"""

from collections import Counter
from dataclasses import replace

import numpy as np
import onnx
import onnx2torch
import torch
from torch import fx, nn

from samegraph.backends.contracts import Program, Source
from samegraph.config.precisions import HALF_TYPES
from samegraph.config.settings import Target
from samegraph.errors import Unsupported, summary
from samegraph.graph.loss import loss_nodes
from samegraph.graph.model import Graph, Node
from samegraph.graph.passes.layout import Layout
from samegraph.graph.passes.modes import pruned

from .onnxruntime.old_opsets import table_for
from .onnxruntime.table import Call, settled
from .onnxruntime.writer import element_type, serialised
from .pytorch.generated import generated_program
from .pytorch.placement import data_formats as data_formats
from .pytorch.placement import place, store_in_half
from .pytorch.table import OPERATORS
from .pytorch.trials import run_once

_OPSET = 17
_WRITTEN = table_for("onnx2torch", _OPSET)
_WRITTEN.register("Dropout")(lambda x, ratio: Call("Dropout", (x, np.array(ratio, np.float32))))
# Unless told otherwise, the importer sums backwards. It also widens integers.
_WRITTEN.register("SettledCumSum")(
    lambda x, axis: Call("CumSum", (x, np.array(axis)), {"reverse": 0})
)
_WRITTEN.rewrite("CumSum", when=lambda x, axis: x.dtype == "int32")(
    lambda x, axis: x.cast("int64").apply("CumSum", axis=axis).cast("int32")
)
_WRITTEN.rewrite("CumSum")(lambda x, axis: settled(x.apply("CumSum", axis=axis)))

_LAYERS = ("BatchNormalization", "Conv", "ConvTranspose", "Gemm", "LayerNormalization")
_ROLES = ("weight", "bias", "running_mean", "running_var")


def convert(graph: Graph, target: Target, source: Source | None) -> Program:
    model, losses = _parted(graph)
    model = _WRITTEN.lower(model)
    _check_filters(model, graph.training)
    layers = _layers(model) if graph.training else []
    held = {name for node in layers for name in node.inputs[1:]}
    # Any other weight would become a buffer, with a copy for each consumer, and never train.
    passed = tuple(name for name in model.state if graph.training and name not in held)
    imported = _imported(replace(model, inputs=model.inputs + passed)).requires_grad_(False)
    loose = [nn.Parameter(torch.tensor(model.weights[name])) for name in passed]
    tail = generated_program(OPERATORS.lower(losses), OPERATORS, target)
    module = _Network(imported, loose, tail.native).train(graph.training)
    place(module, target)
    handles = tail.handles | dict(zip(passed, module.loose, strict=True)) | _held(imported, layers)
    for name, tensor in handles.items():
        tensor.requires_grad_(graph.training and name in graph.parameters)
    if not graph.training:
        products = (
            x for x in imported.modules() if isinstance(x, nn.Linear | nn.modules.conv._ConvNd)
        )
        store_in_half((weight for layer in products for weight in layer.parameters()), target)
    turned = [x.inputs[1] for x in layers if x.op == "Gemm" and not x.attributes["transpose_b"]]
    layout = Layout(dict.fromkeys(turned, (1, 0)))
    return _tried(Program(graph, module, handles, layout, target.data_format), target)


def _parted(graph: Graph) -> tuple[Graph, Graph]:
    """Split the graph into the model and its losses, which read its inputs and then its outputs."""
    if graph.unsupported_reason:
        raise Unsupported(
            f"only engines that read ONNX can run this file: {graph.unsupported_reason}"
        )
    added = {node.output for node in loss_nodes(graph) + graph.nodes_of("SoftmaxCrossEntropyLoss")}
    after = tuple(node for node in graph.nodes if node.output in added)
    made = tuple(name for name in graph.outputs if name not in added)
    return (
        pruned(replace(graph, outputs=made, loss=None)),
        pruned(replace(graph, nodes=after, inputs=graph.inputs + made)),
    )


def _check_filters(model: Graph, training: bool) -> None:
    own = _own_weights(model) if training else model.weights.keys()
    for node in model.nodes_of("Conv") + model.nodes_of("ConvTranspose"):
        if not own >= set(node.inputs[1:]):
            kind = "stored and, to train, not shared" if training else "stored"
            raise Unsupported(f"onnx2torch needs the weights of {node.name} to be {kind}")


def _own_weights(model: Graph) -> set[str]:
    """Find the weights that a layer can own.

    The importer copies a weight for each consumer, so one that trains may have only one.
    """
    consumers = Counter(name for node in model.nodes for name in node.inputs)
    return model.weights.keys() - {name for name in model.state if consumers[name] > 1}


def _layers(model: Graph) -> list[Node]:
    """The nodes that become layers of `torch.nn`, which hold their weights."""
    own = _own_weights(model)
    return [
        node
        for node in model.nodes
        if node.op in _LAYERS
        and own.issuperset(node.inputs[1:])
        and all(len(model.types[name].shape) == 1 for name in node.inputs[2:])
    ]


def _imported(model: Graph) -> fx.GraphModule:
    """Import the model, and label each call with the tensor that it produces."""
    names = {name: f"t{index}" for index, name in enumerate(model.types)}
    written = onnx.load_from_string(serialised(model, _WRITTEN, _OPSET, names))
    declared = {*model.inputs, *model.outputs}
    written.graph.value_info.extend(
        onnx.helper.make_tensor_value_info(names[name], element_type(kind.dtype), kind.shape)
        for name, kind in model.types.items()
        if name not in declared
    )
    for index, node in enumerate(written.graph.node):
        node.name = f"node{index}"  # it makes attributes of them
    try:
        imported = onnx2torch.convert(written)
    except MemoryError:
        raise
    except Exception as error:  # it refuses with errors of every type
        raise Unsupported(f"onnx2torch cannot import it ({summary(error)})") from error
    made = {f"node{index}": node.output for index, node in enumerate(model.nodes)}
    for call in imported.graph.find_nodes(op="call_module"):
        call.meta["makes"] = made[call.target]
    return imported


def _held(imported: fx.GraphModule, layers: list[Node]) -> dict[str, torch.Tensor]:
    paths = {call.meta.get("makes"): call.target for call in imported.graph.nodes}
    held: dict[str, torch.Tensor] = {}
    for node in layers:
        *_, layer = imported.get_submodule(paths[node.output]).modules()  # padding may come first
        held |= {x: getattr(layer, role) for x, role in zip(node.inputs[1:], _ROLES, strict=False)}
    return held


def _tried(program: Program, target: Target) -> Program:
    """Run the program once, since some of the importer's modules refuse only when called."""
    try:
        run_once(program, target, target.precision in HALF_TYPES)
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if "ZeroDivisionError" not in str(error):  # the trial's integers are all zero
            raise Unsupported(f"onnx2torch's module does not run ({summary(error)})") from error
    return program


class _Network(nn.Module):
    def __init__(self, imported: nn.Module, loose: list[nn.Parameter], losses: nn.Module) -> None:
        super().__init__()
        self.imported = imported
        self.loose = nn.ParameterList(loose)
        self.losses = losses

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        made = self.imported(*inputs, *self.loose)
        return tuple(self.losses(*inputs, *([made] if torch.is_tensor(made) else made)))
