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


class _Batches(quantization.CalibrationDataReader):
    def __init__(self, batches: list[Arrays]) -> None:
        self._batches = iter(batches)

    def get_next(self) -> Arrays | None:
        batch = next(self._batches, None)
        return batch and {name: np.array(array) for name, array in batch.items()}


def quantise(source: Path, batches: list[Arrays], path: Path) -> bool:
    """Write the int8 model to `path`. Returns whether it was calibrated on the batches.

    As ONNX Runtime advises, transformers and recurrent networks get dynamic quantisation, which
    needs no calibration, and other networks static quantisation. The weights get 7 bits, since
    the kernels of processors without VNNI saturate with 8.
    """
    ort.disable_telemetry_events()
    folded = path.with_name("folded.onnx")
    quantization.quant_pre_process(source, folded, skip_symbolic_shape=True)
    model = onnx.load(folded)
    folded.unlink()
    opset = next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    if _has_attention_or_recurrence(model):
        operators = ["MatMul", "Gather", "Attention", "LSTM"]
        quantization.quantize_dynamic(model, path, operators, per_channel=True, reduce_range=True)
        return False
    quantization.quantize_static(
        model,
        path,
        _Batches(batches),
        per_channel=opset >= _PER_CHANNEL_OPSET,
        reduce_range=True,
        activation_type=quantization.QuantType.QUInt8,
        extra_options={"MinimumRealRange": _LEAST_RANGE},
    )
    return True


def _has_attention_or_recurrence(model: onnx.ModelProto) -> bool:
    weights = {tensor.name for tensor in model.graph.initializer}
    for node in (node for graph in all_graphs(model.graph) for node in graph.node):
        multiplies_activations = node.op_type == "MatMul" and weights.isdisjoint(node.input)
        if multiplies_activations or node.op_type.endswith(("Attention", "LSTM", "GRU", "RNN")):
            return True
    return False
