"""What OpenVINO is held to, and what becomes of the files that it cannot run as they are."""

import numpy as np
import onnx
import onnx.parser
import pytest

import samegraph
from samegraph.errors import Unsupported
from samegraph.graph.store import save_graph
from samegraph.ipc.model_ref import ModelRef
from samegraph.onnx_io.from_onnx import read_at_batch
from tests.support.models.networks import Network

FLOATS = "(float[N,3] x) => (float[N,3] y)"
LONGS = "(int64[N,3] x) => (int64[N,3] y)"
ROW = [[1, 0, -2]]


@pytest.fixture
def load(lab, tmp_path):
    def loaded(text, from_graph=False):
        path, graph = tmp_path / "model.onnx", tmp_path / "graph.json"
        header = '<ir_version: 10, opset_import: ["": 21]>'
        onnx.save(onnx.parser.parse_model(f"{header} model {text}"), path)
        save_graph(read_at_batch(path, 1), graph)
        worker = lab.worker("openvino", "infer")
        ref = ModelRef(file=None if from_graph else str(path))
        worker.rpc().load(graph=str(graph), mode="infer", ref=ref)
        return worker

    return loaded


def outputs(worker, **inputs):
    return worker.rpc().outputs_for(batches=[inputs])[0]


def test_it_compiles_for_latency_with_fixed_shapes_and_no_pinning(load):
    wanted = {
        "PERFORMANCE_HINT": "LATENCY",
        "NUM_STREAMS": "1",
        "ENABLE_CPU_PINNING": "False",
        "INFERENCE_PRECISION_HINT": "<Type: 'float32'>",
    }
    worker = load(FLOATS + "{ y = Relu(x) }")
    found = worker.rpc().openvino_settings(names=list(wanted), overrides={})
    assert found == wanted | {"static": True}


@pytest.mark.parametrize(
    ("setting", "value"), [("KV_CACHE_PRECISION", "u8"), ("DYNAMIC_QUANTIZATION_GROUP_SIZE", 32)]
)
def test_a_model_compiled_to_a_lower_precision_is_refused(load, setting, value):
    worker = load(FLOATS + "{ y = Relu(x) }")
    with pytest.raises(Unsupported, match=f"lower the precision: its {setting}"):
        worker.rpc().openvino_settings(names=[], overrides={setting: value})


def test_its_telemetry_is_never_imported(load):
    worker = load(FLOATS + "{ y = Relu(x) }")
    worker.rpc().build()
    assert [name for name in worker.rpc().imported() if "telemetry" in name] == []


def test_outputs_are_copies_in_the_graphs_types(load):
    worker = load(
        "(int64[N,3] x) => (int64[N,3] y, bool[N,3] z) { y = Add(x, x) z = Less(x, y) }",
    )
    assert worker.rpc().outputs_for(batches=[{"x": ROW}, {"x": [[-1, 5, 0]]}]) == [
        {"y": ["int64", [[2, 0, -4]]], "z": ["bool", [[True, False, False]]]},
        {"y": ["int64", [[-2, 10, 0]]], "z": ["bool", [[False, True, False]]]},
    ]


FILES = {
    "an input that loses its name": (FLOATS + "{ kept = Dropout(x) y = Neg(kept) }", [[-1, 0, 2]]),
    "a loop": (
        FLOATS
        + """<int64 count = {3}, bool go = {1}> {
            y = Loop(count, go, x) <body = step (int64 i, bool on, float[N,3] v)
                => (bool still, float[N,3] w) { still = Identity(on) w = Add(v, v) }>
        }""",
        [[8, 0, -16]],
    ),
    "quantised": (
        FLOATS
        + """<float scale = {0.75}, int8 zero = {0}>
        { q = QuantizeLinear(x, scale, zero) y = DequantizeLinear(q, scale, zero) }""",
        [[0.75, 0, -2.25]],
    ),
    "float16": ("(float16[N,3] x) => (float16[N,3] y) { y = Mul(x, x) }", [[1, 0, 4]]),
    "a shape that depends on values": (
        "(float[N,3] x) => (int64[2,M] y) { y = NonZero(x) }",
        [[0, 0], [0, 2]],
    ),
    "a slice to the largest int64": (
        """(float[N,3] x) => (float[N,2] y)
        <int64[1] one = {1}, int64[1] end = {9223372036854775807}>
        { y = Slice(x, one, end, one) }""",
        [[0, -2]],
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_runs_as_it_is(load, name):
    text, expected = FILES[name]
    np.testing.assert_allclose(outputs(load(text), x=ROW)["y"][1], expected, rtol=1e-6)


REFUSED = {
    "it has no Det": ("(float[N,1,1] x) => (float[N] y) { y = Det(x) }", [[[1]]]),
    r"model: '<Node\(Pad\): y>': Unsupported padding mode: \[wrap\]$": (
        """(float[N,3] x) => (float[N,5] y) <int64[4] pads = {0, 1, 0, 1}>
        { y = Pad <mode = "wrap"> (x, pads) }""",
        ROW,
    ),
    "float64 as float32": ("(double[N,3] x) => (double[N,3] y) { y = Exp(x) }", ROW),
    "y is of type bf16": ("(float[N,3] x) => (bfloat16[N,3] y) { y = Cast <to = 16> (x) }", ROW),
    "y reads a constant that does not fit": (
        LONGS + "<int64 large = {4294967296}> { y = Add(x, large) }",
        ROW,
    ),
    "the input x does not fit": (LONGS + "{ y = Neg(x) }", [[1, 2**31, 3]]),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_it_cannot_compute_is_refused(load, reason):
    text, x = REFUSED[reason]
    with pytest.raises(Unsupported, match=reason):
        outputs(load(text), x=x)


def test_integers_that_float32_would_round_are_exact(load):
    worker = load(
        """(int64[N,3] a, int64[N,3] b) => (bool[N,3] same, bool[N,3] less, bool[N,3] within,
            int64[N,3] third, int64[1,1] total, int64[1,1] most, int64[1,1] least)
        <int64 three = {3}> {
            same = Equal(a, b) less = Less(a, b) within = LessOrEqual(a, b) third = Div(a, three)
            total = ReduceSum(a) most = ReduceMax(a) least = ReduceMin(a)
        }""",
        from_graph=True,
    )
    a = [2**30 + 1, -(2**29) - 3, 2**24 + 1]
    found = outputs(worker, a=[a], b=[[a[0] - 1, a[1] + 1, a[2]]])
    assert {name: row for name, (_, [row]) in found.items()} == {
        "same": [False, False, True],
        "less": [False, True, False],
        "within": [False, True, True],
        "third": [int(each / 3) for each in a],
        "total": [sum(a)],
        "most": [max(a)],
        "least": [min(a)],
    }


def test_the_gate_names_a_node_that_it_misreads_in_a_file(lab, warm_reference):
    """It keeps a last window that starts in the padding, which ONNX drops."""
    window = {"kernel_shape": [3, 3], "strides": [2, 3], "pads": [1, 2, 2, 2], "ceil_mode": 1}
    specimen = lab.specimen(Network(3, 6, 6).add("MaxPool", name="pool", **window))
    (row,) = samegraph.verify(specimen.onnx, backends="openvino", device="cpu").rows
    assert (row.parity.verdict, row.parity.first_bad_node) == ("fail", "pool")
    assert "has the shape" in row.parity.detail
    assert lab.check_parity(specimen, "openvino", "infer", from_graph=True).verdict == "pass"
