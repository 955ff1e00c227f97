"""Quantises an ONNX file to int8, with ONNX Runtime's own quantiser."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnxruntime import quantization

from samegraph.graph.model import Arrays
from samegraph.onnx_io.file import all_graphs

# The first opset in which DequantizeLinear takes a scale for each channel.
_PER_CHANNEL_OPSET = 13
# Without a least range, a channel of tiny weights gets a bias that overflows the int32 sum.
_LEAST_RANGE = 2e-4
_CONVOLUTIONAL = ["Conv", "Relu", "Clip", "MaxPool"]
_DYNAMIC = ["MatMul", "Gather", "Attention", "LSTM"]


class _Batches(quantization.CalibrationDataReader):
    def __init__(self, batches: list[Arrays]) -> None:
        self._batches = iter(batches)

    def get_next(self) -> Arrays | None:
        batch = next(self._batches, None)
        return batch and {name: np.array(array) for name, array in batch.items()}


def quantise(source: Path, batches: list[Arrays], path: Path) -> bool:
    """Write the int8 model to `path`. Returns whether it was calibrated on the batches.

    As ONNX Runtime advises, transformers and recurrent networks get dynamic quantisation, which
    needs no calibration. Their convolutions, and other networks, get static quantisation. The
    weights get 7 bits, since the kernels of processors without VNNI saturate with 8.
    """
    ort.disable_telemetry_events()
    # Work on a copy with the external data inside, which the preprocessing would otherwise lose.
    onnx.save(onnx.load(source, format="protobuf"), path)
    quantization.quant_pre_process(path, path, skip_symbolic_shape=True)
    model = onnx.load(path)
    opset = next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    is_dynamic = _has_attention_or_recurrence(model)
    is_static = not is_dynamic or any(node.op_type == "Conv" for node in model.graph.node)
    if is_static:
        quantization.quantize_static(
            model,
            path,
            _Batches(batches),
            op_types_to_quantize=_CONVOLUTIONAL if is_dynamic else None,
            per_channel=opset >= _PER_CHANNEL_OPSET,
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
            extra_options={"MinimumRealRange": _LEAST_RANGE},
        )
    if is_dynamic:
        quantization.quantize_dynamic(
            onnx.load(path), path, _DYNAMIC, per_channel=True, reduce_range=True
        )
    return is_static


def _has_attention_or_recurrence(model: onnx.ModelProto) -> bool:
    weights = {tensor.name for tensor in model.graph.initializer}
    for node in (node for graph in all_graphs(model.graph) for node in graph.node):
        multiplies_activations = node.op_type == "MatMul" and weights.isdisjoint(node.input)
        if multiplies_activations or node.op_type.endswith(("Attention", "LSTM", "GRU", "RNN")):
            return True
    return False
