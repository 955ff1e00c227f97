"""Imports an ONNX model with IREE's own importer, and compiles it for this CPU."""

import io
import re

import onnx
from iree import compiler
from iree.compiler import ir
from iree.compiler.extras import onnx_importer

from samegraph.backends.contracts import Program

from ..common.engines import refusing

FUNCTION = "main"
# The importer implements many operators only in their forms from this opset on.
_OLDEST_OPSET = 17
FLAGS = (
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
    "--iree-opt-level=O3",
    "--iree-input-demote-f64-to-f32=false",
    # At the default of 32 KiB, a transformer's layer norm does not compile.
    "--iree-llvmcpu-stack-allocation-limit=262144",
    "--iree-global-opt-use-im2col-for-convs",
)
_FIRST_ERROR = re.compile(r"error: (.*)")


def compiled(program: Program) -> bytes:
    """The program as an IREE module, whose `FUNCTION` takes the graph's inputs in order."""
    with refusing("IREE cannot import the model", (Exception,)):
        imported = _imported(_with_fixed_shapes(program))
    with refusing("IREE cannot compile the model", (compiler.CompilerToolError,), _first_error):
        return bytes(compiler.compile_str(imported, extra_args=list(FLAGS)))


def _with_fixed_shapes(program: Program) -> onnx.ModelProto:
    """Load the model, and infer every tensor's shape from those of the inputs."""
    if isinstance(program.native, bytes):
        model = onnx.ModelProto.FromString(program.native)
    else:
        model = onnx.load(program.native, format="protobuf")
        declared = {value.name: value.type.tensor_type.elem_type for value in model.graph.input}
        outputs = {value.name: value for value in model.graph.output}
        kept = [outputs[name] for name in program.graph.outputs]
        del model.graph.input[:], model.graph.output[:], model.graph.value_info[:]
        for name in program.graph.inputs:
            shape = program.graph.types[name].shape
            model.graph.input.append(
                onnx.helper.make_tensor_value_info(name, declared[name], shape)
            )
        model.graph.output.extend(kept)
        opset = next(x.version for x in model.opset_import if x.domain in ("", "ai.onnx"))
        if opset < _OLDEST_OPSET:
            model = onnx.version_converter.convert_version(model, _OLDEST_OPSET)
    model.graph.name = FUNCTION
    return onnx.shape_inference.infer_shapes(model, data_prop=True)


def _imported(model: onnx.ModelProto) -> bytes:
    info = onnx_importer.ModelInfo(model)
    module = info.create_module(context=ir.Context()).operation
    onnx_importer.NodeImporter.define_function(info.main_graph, module).import_all()
    bytecode = io.BytesIO()
    module.write_bytecode(bytecode)
    return bytecode.getvalue()


def _first_error(text: str) -> str:
    match = _FIRST_ERROR.search(text)
    return match[1] if match else "the compiler crashed"
