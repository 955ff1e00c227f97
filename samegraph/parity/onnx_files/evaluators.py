"""Evaluates an ONNX file as it is, by engines that know nothing of the canonical graph."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from samegraph.graph.model import Arrays

FileEvaluator = Callable[[Path, Arrays, Sequence[str]], Arrays]
"""Runs a file on the inputs and returns the named tensors, which may be intermediate ones."""


def run_unoptimized(path: Path, inputs: Arrays, names: Sequence[str]) -> Arrays:
    """Run a file on ONNX Runtime with optimisations off. Sequences and maps are not returned."""
    import onnx
    import onnxruntime as ort

    model = onnx.load(path, format="protobuf", load_external_data=False)
    declared = {value.name for value in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=x) for x in names if x not in declared)
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_cpu_mem_arena = False
    source: bytes | str = str(path)
    # To get intermediate tensors, run the copy with the added outputs. It has no path, so ONNX
    # Runtime must be told where its external data is.
    if not declared.issuperset(names):
        source = model.SerializeToString()
        key = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(key, str(path.parent))
    del model
    ort.disable_telemetry_events()
    session = ort.InferenceSession(source, options, ["CPUExecutionProvider"])
    values = session.run(list(names), {name: np.array(x) for name, x in inputs.items()})
    return {name: x for name, x in zip(names, values, strict=True) if isinstance(x, np.ndarray)}


def run_reference_evaluator(path: Path, inputs: Arrays, names: Sequence[str]) -> Arrays:
    """Run a file on ONNX's own evaluator, which is written in NumPy."""
    import onnx
    from onnx.reference import ReferenceEvaluator

    values = ReferenceEvaluator(onnx.load(path, format="protobuf")).run(list(names), inputs)
    return {name: np.asarray(x) for name, x in zip(names, values, strict=True)}


# Callers try ONNX Runtime first, then ONNX's evaluator if ONNX Runtime fails or disagrees with the
# expected outputs. Both engines have had bugs.
EVALUATORS: dict[str, FileEvaluator] = {
    "ONNX Runtime without optimisations": run_unoptimized,
    "ONNX's reference evaluator": run_reference_evaluator,
}
