"""Puts a checkpoint's weights, and the statistics that they expect, into an ONNX file."""

import json
import math
from pathlib import Path

import onnx
from onnx import numpy_helper

from samegraph.errors import UsageError
from samegraph.graph.model import Graph
from samegraph.reading.file import OnnxFile, open_onnx
from samegraph.training.checkpoints import Checkpoint

_STATISTICS = "pixel_mean", "pixel_deviation"


def with_weights(file: OnnxFile, graph: Graph, saved: Checkpoint, path: Path) -> OnnxFile:
    """`graph` is the file's. How its inputs were standardised goes into the metadata."""
    if graph.opaque:
        raise UsageError(f"--checkpoint: the model's weights cannot be told: {graph.opaque}")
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
        onnx.helper.set_model_props(model, known | added)
    path.parent.mkdir()
    apart = {"save_as_external_data": bool(file.external_files), "location": f"{path.name}.data"}
    onnx.save(model, path, format="protobuf", **apart)
    return open_onnx(path)


def exported_statistics(path: Path) -> tuple[list[float], list[float]] | None:
    """The means and deviations that `with_weights` has noted in this file, if any."""
    noted = {entry.key: entry.value for entry in open_onnx(path).model.metadata_props}
    if not noted.keys() >= {*_STATISTICS}:
        return None
    try:
        mean, deviation = ([float(x) for x in json.loads(noted[key])] for key in _STATISTICS)
        is_sound = len(mean) == len(deviation) and min(deviation) > 0
    except (ValueError, TypeError):
        is_sound = False
    if not (is_sound and math.isfinite(sum(mean + deviation))):
        raise UsageError(f"{path}: its {' and '.join(_STATISTICS)} are not sound lists of numbers")
    return mean, deviation
