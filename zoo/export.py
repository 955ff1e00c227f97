"""Exports a module as a standard ONNX file that keeps what training needs."""

import ast
from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes import common
from torch import nn
from torch.overrides import TorchFunctionMode

from samegraph.backends.contracts import BoundModule
from samegraph.config.model_spec import ModelSpec
from samegraph.errors import BadModel, Failure, summary
from samegraph.graph.model import TensorType
from samegraph.graph.shapes import format_shape

from .binding import Loaded
from .folding import fold
from .train_mode import ForExport, exportable_in_training, trained_names

_OPSET = 20
_PREFIX = "network."
_LARGEST_SINGLE_FILE = 1_500_000_000


class _Flat(nn.Module):
    def __init__(self, bound: BoundModule) -> None:
        super().__init__()
        self.network, self._call = bound.network, bound.call

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self._call(*inputs))


class _ContiguousAttention(TorchFunctionMode):
    """Copies attention's result, so that its strides do not depend on the kernel."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is nn.functional.scaled_dot_product_attention:
            return result.clone(memory_format=torch.contiguous_format)
        return result


def export_network(loaded: Loaded, spec: ModelSpec, path: Path) -> None:
    """Export one of the zoo's networks, with a free batch dimension."""
    inputs, outputs = loaded.examples(), list(spec.network.outputs)
    loaded.network.eval()
    model = _exported(loaded, inputs, outputs, dynamic_shapes=(({0: "batch"},) * len(inputs),))
    _save(model, spec.name, path)


def example_inputs(loaded: Loaded, types: dict[str, TensorType]) -> dict[str, torch.Tensor]:
    """The module's own examples where they have these shapes, and else ones."""
    examples = loaded.examples()
    inputs = {
        name: examples[name]
        if name in examples and examples[name].shape == kind.shape and examples[name].any()
        else torch.ones(kind.shape, dtype=getattr(torch, kind.dtype))
        for name, kind in types.items()
    }
    return {
        name: x.detach().to(getattr(torch, types[name].dtype), copy=True)
        for name, x in inputs.items()
    }


def export_module(
    loaded: Loaded, types: dict[str, TensorType], path: Path, training: bool = False
) -> list[str]:
    """Export a user's module, and return the names of its trainable parameters.

    The shapes are fixed, since not every module can be traced with free ones.
    It is exported in `eval()`, or with `training` as its own `train()` defines it.
    """
    loaded.network.eval()
    with exportable_in_training(loaded.network) if training else nullcontext():
        return _export_as_it_is(loaded, types, path, training)


def _export_as_it_is(
    loaded: Loaded, types: dict[str, TensorType], path: Path, training: bool
) -> list[str]:
    inputs = example_inputs(loaded, types)
    try:
        with ForExport() if training else nullcontext():
            outputs = loaded.outputs(list(inputs), [x.clone() for x in inputs.values()])
    except Exception as error:
        shapes = ", ".join(f"{name}={format_shape(kind.shape)}" for name, kind in types.items())
        raise BadModel(f"it does not run on {shapes}: {summary(error)}") from error
    if not outputs:
        raise BadModel("it returns no tensors")
    trained = trained_names(loaded.network, outputs)
    names = [f"{x}_out" if x in inputs else x for x in outputs]
    del outputs
    try:
        model = _exported_with_any_attention(loaded, inputs, names, training)
    except torch.onnx.OnnxExporterError as error:  # its own text is only advice on reporting it
        raise Failure(f"PyTorch cannot export it: {summary(error.__cause__ or error)}") from error
    _save(model, type(loaded.network).__name__, path)
    return trained


def _exported_with_any_attention(
    loaded: Loaded, inputs: dict[str, torch.Tensor], outputs: list[str], training: bool
) -> ir.Model:
    """Export, and retry with contiguous attention outputs if a view fails.

    The exporter's passes can disagree on the strides of attention with a trained bias.
    """
    try:
        return _exported(loaded, inputs, outputs, training)
    except torch.onnx.OnnxExporterError as error:
        if "Cannot view a tensor" not in str(error.__cause__):
            raise
    with _ContiguousAttention():
        return _exported(loaded, inputs, outputs, training)


def _exported(
    loaded: Loaded,
    inputs: dict[str, torch.Tensor],
    outputs: list[str],
    training: bool = False,
    **settings: Any,
) -> ir.Model:
    flat = _Flat(loaded.bound(list(inputs), ForExport if training else None))
    flat.training = False  # or the exporter warns; the network keeps its mode
    # Dropout is exported only while it trains. The file has it switched off again.
    dropouts = [layer for layer in flat.modules() if isinstance(layer, nn.Dropout)]
    in_place = {} if training else {layer: layer.inplace for layer in dropouts}
    for layer in in_place:
        layer.train().inplace = False  # which would be exported as bare random numbers
    try:
        model = torch.onnx.export(
            flat,
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=outputs,
            opset_version=_OPSET,
            dynamo=True,
            optimize=False,  # it would fold batch norm into the convolutions
            verbose=False,
            **settings,
        ).model
    finally:
        for layer, was_in_place in in_place.items():
            layer.eval().inplace = was_in_place
    for value in list(model.graph.initializers.values()):
        value.name = value.name.removeprefix(_PREFIX)
    return model


def _save(model: ir.Model, name: str, path: Path) -> None:
    fold(model)
    _name_after_modules(model)
    # The exporter's annotations hold stack traces, with the paths of this machine.
    common.ClearMetadataAndDocStringPass()(model)
    model.graph.name = name
    size = sum(value.const_value.nbytes for value in model.graph.initializers.values())
    beside = f"{path.name}.data" if size > _LARGEST_SINGLE_FILE else None
    ir.save(model, path, format="protobuf", external_data=beside)


def _name_after_modules(model: ir.Model) -> None:
    """Name each node after its module: `layer1.0.conv2/Conv` instead of `node_conv2d_2`."""
    seen: Counter[str] = Counter()
    for node in model.graph:
        scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
        module = f"{scopes[-2]}.".removeprefix(_PREFIX).rstrip(".") if len(scopes) > 2 else ""
        name = f"{module}/{node.op_type}".lstrip("/")
        seen[name] += 1
        node.name = name if seen[name] == 1 else f"{name}_{seen[name]}"
        if not node.outputs[0].is_graph_output():
            node.outputs[0].name = f"{node.name}:0"
