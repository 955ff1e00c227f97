"""Puts a checkpoint's weights, and what they expect of their data, into an ONNX file."""

import json
from dataclasses import asdict
from pathlib import Path

import onnx
from onnx import numpy_helper

from samegraph.errors import UsageError
from samegraph.files.decoding import decode
from samegraph.graph.model import Array, Graph
from samegraph.onnx_io.file import OnnxFile, open_onnx
from samegraph.training.checkpoints import Checkpoint, hashes_as_metadata, hashes_in_metadata
from samegraph.training.classifier import Classifier

_STATISTICS = "pixel_mean", "pixel_deviation"


def with_weights(file: OnnxFile, graph: Graph, saved: Checkpoint, path: Path) -> OnnxFile:
    """`graph` is the file's. Its preprocessing and class names go into the metadata."""
    if graph.unsupported_reason:
        raise UsageError(
            f"--checkpoint: the model's weights cannot be told: {graph.unsupported_reason}"
        )
    model = onnx.load(file.path, format="protobuf")
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    for name, array in saved.weights(graph).items():
        if name not in stored or tuple(stored[name].dims) != array.shape:
            raise UsageError(f"--checkpoint: the ONNX file does not store {name} as it is used")
        dtype = onnx.helper.tensor_dtype_to_np_dtype(stored[name].data_type)
        stored[name].CopyFrom(numpy_helper.from_array(array.astype(dtype), name))
    if notes := saved.notes:
        known = {entry.key: entry.value for entry in model.metadata_props}
        added = dict(zip(_STATISTICS, map(json.dumps, (notes.mean, notes.deviation)), strict=True))
        if notes.layers is not None:
            added["class_names"] = json.dumps(notes.class_names)
        if notes.crop:
            added["crop"] = json.dumps(asdict(notes.crop))
        if trained_on := notes.settings.get("data"):
            added["trained_on"] = str(trained_on)
        added |= hashes_as_metadata(saved.trained_samples)
        known = {key: x for key, x in known.items() if key not in ("class_names", "crop")}
        onnx.helper.set_model_props(model, known | added)
    path.parent.mkdir()
    apart = {"save_as_external_data": bool(file.external_files), "location": f"{path.name}.data"}
    onnx.save(model, path, format="protobuf", **apart)
    return open_onnx(path)


def exported_classifier(path: Path) -> Classifier:
    """What `with_weights` has noted in this file, if anything."""
    describe_runtime = {entry.key: entry.value for entry in open_onnx(path).model.metadata_props}
    if not describe_runtime.keys() >= {*_STATISTICS}:
        return Classifier()
    try:
        plain = {
            x: json.loads(describe_runtime[x])
            for x in ("class_names", "crop")
            if x in describe_runtime
        }
        plain["mean"], plain["deviation"] = (
            json.loads(describe_runtime[key]) for key in _STATISTICS
        )
        found = decode(Classifier, plain)
        is_sound = len(found.mean) == len(found.deviation) and min(found.deviation) > 0
    except ValueError:
        is_sound = False
    if not is_sound or (found.crop and not found.crop.is_sound):
        raise UsageError(f"{path}: its {', '.join(_STATISTICS)}, crop or class_names are not sound")
    found.trained_on = describe_runtime.get("trained_on")
    found.sorts_numbers_as_text = "class_names" not in describe_runtime
    return found


def exported_samples(path: Path) -> Array:
    """The hashes of the samples that its weights were trained on, if `with_weights` noted them."""
    try:
        return hashes_in_metadata({x.key: x.value for x in open_onnx(path).model.metadata_props})
    except ValueError as error:
        raise UsageError(f"{path}: its hashes of training samples are damaged") from error
