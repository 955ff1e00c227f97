"""Exports a module as a standard ONNX file that keeps what training needs."""

from contextlib import nullcontext
from pathlib import Path

import onnx_ir as ir
import torch
from onnx_ir.passes import common

from samegraph.config.model_spec import ModelSpec
from samegraph.errors import BadModel, summary
from samegraph.graph.model import TensorType
from samegraph.graph.shapes import format_shape

from .binding import Loaded
from .exporters import Exporter, name_after_modules
from .folding import fold
from .train_mode import ForExport, exportable_in_training, trained_names

_LARGEST_SINGLE_FILE = 1_500_000_000


def export_network(loaded: Loaded, spec: ModelSpec, path: Path) -> None:
    """Export one of the zoo's networks, with a free batch dimension."""
    inputs, outputs = loaded.examples(), list(spec.network.outputs)
    loaded.network.eval()
    free_batch = (({0: "batch"},) * len(inputs),)
    model = Exporter(loaded, inputs, outputs).by_torch_export(dynamic_shapes=free_batch)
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
    names = _output_names(outputs, inputs)
    del outputs
    model = Exporter(loaded, inputs, names, training).with_fallbacks()
    _save(model, type(loaded.network).__name__, path)
    return trained


def output_names(loaded: Loaded, types: dict[str, TensorType]) -> list[str]:
    """The names that an export would give the module's outputs in `eval()`."""
    inputs = example_inputs(loaded, types)
    loaded.network.eval()
    with torch.no_grad():
        return _output_names(loaded.outputs(list(inputs), list(inputs.values())), inputs)


def _output_names(outputs: dict[str, torch.Tensor], inputs: dict[str, torch.Tensor]) -> list[str]:
    return [f"{name}_out" if name in inputs else name for name in outputs]


def _save(model: ir.Model, name: str, path: Path) -> None:
    fold(model)
    name_after_modules(model)
    # The exporter's annotations hold stack traces, with the paths of this machine.
    common.ClearMetadataAndDocStringPass()(model)
    model.graph.name = name
    size = sum(value.const_value.nbytes for value in model.graph.initializers.values())
    beside = f"{path.name}.data" if size > _LARGEST_SINGLE_FILE else None
    ir.save(model, path, format="protobuf", external_data=beside)
