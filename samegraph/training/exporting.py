"""Puts a checkpoint's weights, and what they expect of their data, into an ONNX file."""

import json
from collections import Counter
from dataclasses import asdict
from pathlib import Path

import onnx
from onnx import numpy_helper

from samegraph.errors import UsageError
from samegraph.files.decoding import decode
from samegraph.graph.model import Array, Graph
from samegraph.onnx_io.file import OnnxFile, all_graphs, open_onnx
from samegraph.training.checkpoints import Checkpoint, hashes_as_metadata, hashes_in_metadata
from samegraph.training.classifier import Classifier

# Metadata keys that a checkpoint may not supply. A file's earlier values for them are dropped.
_OPTIONAL = "class_names", "crop"


def with_weights(file: OnnxFile, graph: Graph, saved: Checkpoint, path: Path) -> OnnxFile:
    """Save a copy of an ONNX file at `path`, with the checkpoint's weights.

    `graph` is the file's. The checkpoint's preprocessing and class names go into the metadata.
    """
    if graph.unsupported_reason or graph.stored_dtypes:
        cause = graph.unsupported_reason or "the file is quantised or in half precision"
        raise UsageError(f"--checkpoint: the model's weights cannot be identified: {cause}")
    model = onnx.load(file.path, format="protobuf")
    stored = _stored_tensors(model.graph)
    for name, array in saved.weights(graph).items():
        if name not in stored or tuple(stored[name].dims) != array.shape:
            raise UsageError(f"--checkpoint: the ONNX file does not store {name} as it is used")
        dtype = onnx.helper.tensor_dtype_to_np_dtype(stored[name].data_type)
        stored[name].CopyFrom(numpy_helper.from_array(array.astype(dtype), name))
    if metadata := saved.metadata:
        added = {"pixel_mean": json.dumps(metadata.mean)}
        added["pixel_deviation"] = json.dumps(metadata.deviation)
        # A checkpoint without `layers` is an early one, which records no class names.
        if metadata.layers is not None:
            added["class_names"] = json.dumps(metadata.class_names)
        if metadata.crop:
            added["crop"] = json.dumps(asdict(metadata.crop))
        if trained_on := metadata.settings.get("data"):
            added["trained_on"] = str(trained_on)
        added |= hashes_as_metadata(saved.trained_samples)
        known = {x.key: x.value for x in model.metadata_props if x.key not in _OPTIONAL}
        onnx.helper.set_model_props(model, known | added)
    path.parent.mkdir()
    apart = {"save_as_external_data": bool(file.external_files), "location": f"{path.name}.data"}
    onnx.save(model, path, format="protobuf", **apart)
    return open_onnx(path)


def _stored_tensors(main: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    """The tensors of initializers and Constant nodes, in subgraphs too, with unique names."""
    pairs = []
    for graph in all_graphs(main):
        pairs += [(tensor.name, tensor) for tensor in graph.initializer]
        constants = (node for node in graph.node if node.op_type == "Constant")
        pairs += [(node.output[0], node.attribute[0].t) for node in constants]
    counts = Counter(name for name, _ in pairs)
    return {name: tensor for name, tensor in pairs if counts[name] == 1}


class ExportedMetadata:
    """Reads back what `with_weights` has recorded in an ONNX file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._entries = {entry.key: entry.value for entry in open_onnx(path).model.metadata_props}

    def classifier(self) -> Classifier:
        """The class names and preprocessing. They are empty if the file records none."""
        entries = self._entries
        if "pixel_mean" not in entries or "pixel_deviation" not in entries:
            return Classifier()
        try:
            plain = {key: json.loads(entries[key]) for key in _OPTIONAL if key in entries}
            plain["mean"] = json.loads(entries["pixel_mean"])
            plain["deviation"] = json.loads(entries["pixel_deviation"])
            found = decode(Classifier, plain)
            is_valid = len(found.mean) == len(found.deviation) and min(found.deviation) > 0
        except ValueError:
            is_valid = False
        if not is_valid or (found.crop and not found.crop.is_valid):
            keys = "pixel_mean, pixel_deviation, crop or class_names"
            raise UsageError(f"{self._path}: its {keys} are not valid")
        found.trained_on = entries.get("trained_on")
        found.sorts_numbers_as_text = "class_names" not in entries
        return found

    def trained_samples(self) -> Array:
        """The hashes of the samples that the weights were trained on, if they are recorded."""
        try:
            return hashes_in_metadata(self._entries)
        except ValueError as error:
            raise UsageError(f"{self._path}: its hashes of training samples are damaged") from error
