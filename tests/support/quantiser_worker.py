"""Makes low-precision copies of ONNX files with ONNX Runtime's own tools, and runs files on it."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnxruntime import quantization
from onnxruntime.quantization import qdq_loss_debug
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.float16 import convert_float_to_float16

ort.disable_telemetry_events()
_FORMATS = {"qdq": quantization.QuantFormat.QDQ, "qoperator": quantization.QuantFormat.QOperator}


class _Samples(quantization.CalibrationDataReader):
    """The one array of an npz file, in batches of two."""

    def __init__(self, path):
        ((name, samples),) = np.load(path).items()
        self._batches = ({name: batch} for batch in np.split(samples, len(samples) // 2))

    def get_next(self):
        return next(self._batches, None)


class Service:
    def fold(self, source, path):
        """Prepare a float file for quantisation, which folds batch norm."""
        quantization.quant_pre_process(source, path, skip_symbolic_shape=True)

    def convert(self, source, path, kind, samples=None, **options):
        """`kind` is qdq, qoperator, dynamic, int4, fp16 or default-qdq.

        The first three have per-channel weights of 7 bits. The last has the quantiser's defaults.
        """
        eight_bits = {"per_channel": True, "reduce_range": True} | options
        if kind == "default-qdq":
            quantization.quantize_static(source, path, _Samples(samples))
        elif kind in _FORMATS:
            eight_bits["activation_type"] = quantization.QuantType.QUInt8
            quantization.quantize_static(
                source, path, _Samples(samples), _FORMATS[kind], **eight_bits
            )
        elif kind == "dynamic":
            quantization.quantize_dynamic(source, path, **eight_bits)
        elif kind == "int4":
            quantiser = MatMulNBitsQuantizer(onnx.load(source), block_size=32, **options)
            quantiser.process()
            onnx.save(quantiser.model.model, path)
        else:
            model = convert_float_to_float16(onnx.load(source), keep_io_types=True, **options)
            onnx.save(model, path)

    def run(self, path, inputs, outputs):
        """Run a file with optimisations off. `inputs` and `outputs` are npz files."""
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = ort.InferenceSession(path, options, ["CPUExecutionProvider"])
        names = [output.name for output in session.get_outputs()]
        np.savez(
            outputs, **dict(zip(names, session.run(names, dict(np.load(inputs))), strict=True))
        )

    def debugger_sqnr(self, parent, copy, samples):
        """By tensor, `qdq_loss_debug`'s SQNR of the copy's activations against the parent's."""
        activations = []
        for path in (copy, parent):
            exposed = Path(copy).with_name("exposed.onnx")
            qdq_loss_debug.modify_model_output_intermediate_tensors(path, exposed)
            activations.append(qdq_loss_debug.collect_activations(exposed, _Samples(samples)))
        matched = qdq_loss_debug.create_activation_matching(*activations)
        matched = {name: each for name, each in matched.items() if "float" in each}
        errors = qdq_loss_debug.compute_activation_error(matched)
        return {name: float(each["xmodel_err"]) for name, each in errors.items()}
