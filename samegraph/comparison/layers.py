"""Finds the layers of a quantised or half-precision model that add the most error."""

import math
from contextlib import closing

from samegraph.comparison.inputs import paired_names
from samegraph.comparison.output_store import OutputStore
from samegraph.models.reference_client import ReferenceClient
from samegraph.onnx_io.file import PRECISION_ORDER
from samegraph.results.comparison import Comparison
from samegraph.workloads.cells.cell import PreparedRun

# The reference keeps every tensor of both models, and is slower than an engine.
_SAMPLES = 16
_UNRELATED = (
    "The layers are not compared: the models name their tensors differently. Give the float file"
    " that the new one was made from as OLD."
)


def compare_layers(
    old: PreparedRun, new: PreparedRun, store: OutputStore, side: str, comparison: Comparison
) -> None:
    """Fill in `worst_layers` if the new model has a lower precision, or say why it cannot be."""
    context, parent, copy = new.context, old.context.prepared, new.context.prepared
    own, theirs = (PRECISION_ORDER.index(x.stored_precision) for x in (copy, parent))
    if copy.stored_precision is None or own <= theirs:
        return
    if reason := parent.graph.unsupported_reason or copy.graph.unsupported_reason:
        comparison.notes.append(f"The layers are not compared: {reason}.")
        return
    names = paired_names(parent.graph.model_inputs, copy.graph.model_inputs)
    names |= paired_names(parent.graph.model_outputs, copy.graph.model_outputs)
    if not set(copy.graph.model_inputs) <= set(names.values()):
        comparison.notes.append(_UNRELATED)
        return
    batches = store.inputs["old"][: math.ceil(_SAMPLES / parent.batch_size)]
    target = context.config.target
    with closing(ReferenceClient(target, context.launcher, context.progress)) as reference:
        service = reference.rpc(f"Measuring each layer's error [{side}]")
        file, folder = str(copy.ref.file), str(store.folder)
        errors = service.layer_errors(str(parent.path), file, batches, folder, names)
    if errors is None:
        comparison.notes.append(_UNRELATED)
    comparison.worst_layers = errors or []
