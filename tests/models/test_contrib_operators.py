"""The readers of quantised and `com.microsoft` operators, against ONNX's cases and ONNX Runtime."""

import re
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from samegraph.errors import Unsupported
from samegraph.onnx_io.file import open_onnx
from samegraph.parity.low_precision.tensors import read_at
from samegraph.parity.observation import OUTPUT
from samegraph.parity.reference_data import Case, ReferenceData
from tests.support.models.networks import normal
from tests.support.models.node_cases import onnx_cases


def integers(dtype, *shape, seed=0):
    """Signed ones have 7 bits, so that no processor's kernels saturate."""
    low, high = (-64, 64) if dtype == "int8" else (0, 256)
    return np.random.default_rng([seed, *shape]).integers(low, high, shape).astype(dtype)


def scales(*shape):
    return np.abs(normal(*shape)) / 50 + np.float32(0.01)


def quantised(*shape, seed=0):
    """A uint8 tensor, with its scale and zero point."""
    return [integers("uint8", *shape, seed=seed), np.float32(0.0213 + seed / 97), np.uint8(120)]


X, SKIP, VECTOR = normal(2, 5, 16), normal(2, 5, 16, seed=1), normal(16)
PROJECTION = [X, normal(16, 48) / 4, normal(48)]
MASK = np.int32([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
QKV = [X, SKIP, normal(2, 5, 16, seed=2)]
PAST = [normal(2, 2, 3, 8), normal(2, 2, 3, 8, seed=1)]
ANGLES = [np.cos(normal(12, 8)), np.sin(normal(12, 8))]
POSITIONS = np.int64([[0, 1, 2, 3, 4], [3, 4, 5, 6, 7]])
TOKENS = np.int32([[1, 4, 2, 0, 6], [3, 3, 5, 0, 0]])
EMBEDDINGS = [normal(7, 16), normal(9, 16), normal(2, 16), VECTOR, normal(16, seed=1)]
PROMPT = [normal(2, 5, 64), normal(2, 5, 32), normal(2, 5, 32, seed=1), None, None]
PROMPT += [np.int32([4, 4]), np.int32(5)]
STEP = [normal(2, 1, 64), normal(2, 1, 32), normal(2, 1, 32, seed=1)]
STEP += [normal(2, 2, 6, 16), normal(2, 2, 6, 16, seed=1), np.int32([6, 6]), np.int32(7)]
GROUPS = {"num_heads": 4, "kv_num_heads": 2}
RESULT = [np.float32(0.0371), np.uint8(131)]
WEIGHTS = integers("int8", 16, 6)
INTEGER_PROJECTION = [integers("uint8", 2, 5, 16), integers("int8", 16, 48), normal(48), scales(1)]
TABLES = [integers("uint8", *x.shape, seed=n) for n, x in enumerate(EMBEDDINGS)]
PACKED = [normal(2, 5, 40), integers("uint8", 6, 3, 8), scales(18)]
BLOCKS = {"K": 40, "N": 6, "block_size": 16}

# The operator, its operands, its number of outputs, and its attributes.
NODES = [
    ("Gelu", [X], 1, {}),
    ("BiasGelu", [X, VECTOR], 1, {}),
    ("FastGelu", [X], 1, {}),
    ("FastGelu", [X, VECTOR], 1, {}),
    ("QuickGelu", [X], 1, {"alpha": 1.3}),
    ("FusedMatMul", [X, SKIP], 1, {"alpha": 0.5, "transB": 1}),
    ("FusedMatMul", [X, SKIP], 1, {"transA": 1}),
    ("FusedMatMul", [normal(5, 2, 3), normal(3, 2, 4)], 1, {"transBatchA": 1, "transBatchB": 1}),
    ("SimplifiedLayerNormalization", [X, VECTOR], 1, {"epsilon": 0.1}),
    ("SkipLayerNormalization", [X, SKIP, VECTOR], 1, {}),
    ("SkipLayerNormalization", [X, SKIP, VECTOR, VECTOR / 2, VECTOR / 3], 4, {"epsilon": 0.1}),
    ("SkipSimplifiedLayerNormalization", [X, SKIP, VECTOR, VECTOR / 2], 4, {"epsilon": 0.1}),
    ("EmbedLayerNormalization", [TOKENS, TOKENS % 2, *EMBEDDINGS, MASK], 3, {}),
    ("EmbedLayerNormalization", [TOKENS, TOKENS % 2, *EMBEDDINGS, None, TOKENS + 1], 2, {}),
    ("Attention", PROJECTION, 1, {"num_heads": 2}),
    ("Attention", [*PROJECTION, MASK], 1, {"num_heads": 2, "scale": 0.2}),
    ("Attention", [*PROJECTION, np.int32([5, 3])], 1, {"num_heads": 2}),
    ("Attention", [*PROJECTION, np.int32([5, 4, 1, 0])], 1, {"num_heads": 2}),
    ("Attention", [*PROJECTION, None, np.stack(PAST)], 2, {"num_heads": 2, "unidirectional": 1}),
    ("Attention", [*PROJECTION, None, None, normal(1, 2, 5, 5)], 1, {"num_heads": 2}),
    ("Attention", PROJECTION, 1, {"num_heads": 2, "qkv_hidden_sizes": [12, 12, 24]}),
    ("MultiHeadAttention", QKV, 1, {"num_heads": 2, "unidirectional": 1}),
    ("MultiHeadAttention", [*QKV, normal(48), MASK, normal(2, 2, 5, 5)], 1, {"num_heads": 2}),
    ("MultiHeadAttention", [*QKV, None, None, None, *PAST], 3, {"num_heads": 2}),
    ("MultiHeadAttention", [X, *PAST], 1, {"num_heads": 2}),
    ("RotaryEmbedding", [normal(2, 5, 32), POSITIONS, *ANGLES], 1, {}),
    ("RotaryEmbedding", [normal(2, 3, 5, 16), np.int64([2]), *ANGLES], 1, {"interleaved": 1}),
    (
        "RotaryEmbedding",
        [normal(2, 5, 48), POSITIONS, *ANGLES],
        1,
        {"num_heads": 2, "rotary_embedding_dim": 16},
    ),
    ("GroupQueryAttention", PROMPT, 3, GROUPS),
    ("GroupQueryAttention", PROMPT, 3, GROUPS | {"local_window_size": 2, "softcap": 1.5}),
    ("GroupQueryAttention", [*PROMPT, *ANGLES], 3, GROUPS | {"do_rotary": 1}),
    ("GroupQueryAttention", [normal(2, 5, 128), None, None, *PROMPT[3:]], 3, GROUPS),
    ("GroupQueryAttention", STEP, 3, GROUPS),
    (
        "GroupQueryAttention",
        [*STEP, *ANGLES],
        3,
        GROUPS | {"do_rotary": 1, "rotary_interleaved": 1},
    ),
    ("QLinearAdd", [*quantised(2, 8), *quantised(8, seed=1), *RESULT], 1, {}),
    ("QLinearMul", [*quantised(2, 8), *quantised(8, seed=1), *RESULT], 1, {}),
    ("QLinearWhere", [MASK == 1, *quantised(2, 5), *quantised(2, 5, seed=1), *RESULT], 1, {}),
    ("QLinearConcat", [*RESULT, *quantised(2, 8), *quantised(2, 3, seed=1)], 1, {"axis": -1}),
    ("QLinearSigmoid", [*quantised(2, 8), *RESULT], 1, {}),
    ("QLinearLeakyRelu", [*quantised(2, 8), *RESULT], 1, {"alpha": 0.2}),
    ("QLinearSoftmax", [*quantised(2, 8), np.float32(1 / 256), np.uint8(0)], 1, {"opset": 13}),
    ("QLinearGlobalAveragePool", [*quantised(2, 3, 5, 5), *RESULT], 1, {"channels_last": 0}),
    ("QLinearAveragePool", [*quantised(2, 3, 5, 5), *RESULT], 1, {"kernel_shape": [3, 3]}),
    (
        "QGemm",
        [*quantised(2, 16), WEIGHTS.T, scales(6), np.zeros(6, "int8"), np.int32(range(6)) * 99],
        1,
        {"transB": 1, "alpha": 0.5},
    ),
    ("QGemm", [*quantised(2, 16), WEIGHTS, np.float32(0.01), np.int8(0), None, *RESULT], 1, {}),
    (
        "MatMulIntegerToFloat",
        [integers("uint8", 2, 16), WEIGHTS, scales(1), scales(6), np.uint8(7), None, normal(6)],
        1,
        {},
    ),
    ("DynamicQuantizeMatMul", [X, WEIGHTS, scales(6), np.zeros(6, "int8"), normal(6)], 1, {}),
    (
        "QAttention",
        [*INTEGER_PROJECTION, scales(48) / 4, MASK, np.uint8(128), np.zeros(48, "int8")],
        1,
        {"num_heads": 2},
    ),
    (
        "QEmbedLayerNormalization",
        [TOKENS, TOKENS % 2, *TABLES, MASK, *scales(5), *integers("uint8", 5)],
        2,
        {},
    ),
    ("MatMulNBits", PACKED, 1, BLOCKS | {"bits": 4}),
    ("MatMulNBits", [*PACKED, integers("uint8", 12), None, normal(6)], 1, BLOCKS | {"bits": 4}),
    ("MatMulNBits", [*PACKED, normal(18) + 8], 1, BLOCKS | {"bits": 4}),
    ("MatMulNBits", [PACKED[0], integers("uint8", 6, 3, 16), scales(18)], 1, BLOCKS | {"bits": 8}),
    (
        "GatherBlockQuantized",
        [integers("uint8", 7, 16), np.int64(TOKENS), scales(7, 2)],
        1,
        {"block_size": 16},
    ),
]


def evaluated(lab, model, inputs, expected, folder):
    """Say whether the file's canonical graph gives the expected outputs."""
    onnx.save(model, folder / "model.onnx")
    graph = replace(read_at(open_onnx(folder / "model.onnx"), inputs), stored_dtypes={})
    outputs = {name: x.astype(graph.types[name].dtype) for name, x in expected.items()}
    ReferenceData(folder).add("program", Case(graph, inputs, {OUTPUT: outputs}, {}))
    return lab.worker("pytorch", "infer").rpc().conform(folder=str(folder))


@pytest.mark.parametrize(
    ("op", "operands", "count", "attributes"), NODES, ids=[x[0] for x in NODES]
)
def test_a_node_means_what_onnxruntime_computes(lab, tmp_path, op, operands, count, attributes):
    given = {f"x{n}": np.asarray(x) for n, x in enumerate(operands) if x is not None}
    names = [f"x{n}" * (x is not None) for n, x in enumerate(operands)]
    # Of the four outputs of a norm, inference has the first and the last.
    outputs = ["y", "", "", "sum"] if count == 4 else [f"y{n}" for n in range(count)]
    domain = "" if op == "SimplifiedLayerNormalization" else "com.microsoft"
    fed = {"QLinearConcat": "x2", "GatherBlockQuantized": "x1"}.get(op, "x0")
    inputs = {fed: given.pop(fed)}
    kind = helper.np_dtype_to_tensor_dtype(inputs[fed].dtype)
    graph = helper.make_graph(
        [helper.make_node(op, names, outputs, domain=domain, **attributes)],
        op,
        [helper.make_tensor_value_info(fed, kind, inputs[fed].shape)],
        [onnx.ValueInfoProto(name=name) for name in outputs if name],
        [numpy_helper.from_array(x, name) for name, x in given.items()],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    paths = [tmp_path / name for name in ("node.onnx", "inputs.npz", "outputs.npz")]
    onnx.save(model, paths[0])
    np.savez(paths[1], **inputs)
    lab.quantiser().run(*map(str, paths))
    assert evaluated(lab, model, inputs, dict(np.load(paths[2])), tmp_path) == "pass"


def _array(value):
    is_proto = isinstance(value, onnx.TensorProto)
    return numpy_helper.to_array(value) if is_proto else np.asarray(value)


def test_onnxs_own_cases_of_quantised_operators(lab, tmp_path):
    found = {}
    for case in (case for cases in onnx_cases(are_quantised=True).values() for case in cases):
        model = onnx.ModelProto.FromString(case.model.SerializeToString())
        given, expected = ([*map(_array, side)] for side in case.data_sets[0])
        arrays = dict(zip((value.name for value in model.graph.input), given, strict=True))
        # Feed the first operand, if NumPy has its dtype, and store the others.
        inputs = {
            name: x
            for name, x in [*arrays.items()][:1]
            if x.dtype.kind in "iu" or x.dtype.char in "ef"
        }
        stored = [name for name in arrays if name not in inputs]
        model.graph.initializer.extend(numpy_helper.from_array(arrays[x], x) for x in stored)
        outputs = dict(zip((value.name for value in model.graph.output), expected, strict=True))
        (folder := tmp_path / case.name).mkdir()
        try:
            found[case.name] = evaluated(lab, model, inputs, outputs, folder)
        except Unsupported as error:
            found[case.name] = str(error)
    failed = {name: outcome for name, outcome in found.items() if outcome != "pass"}
    assert len(found) - len(failed) >= 30
    assert not {k: x for k, x in failed.items() if not re.search("e4m3|e5m2|e2m1|float[468]", k)}
