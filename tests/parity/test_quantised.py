"""The parity gate and `--against` on quantised and half-precision files."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import samegraph
from samegraph.backends.catalogue import BACKENDS
from tests.support.models.networks import normal, parsed
from tests.support.models.quantised import replace_stored, stored_values, with_ruined_scale
from tests.support.planted_files import with_fault

pytestmark = pytest.mark.usefixtures("warm_reference")


def verified(path, backends="onnxruntime", **options):
    return samegraph.verify(path, backends=backends, mode="infer", device="cpu", **options).rows


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("cnn-qdq", "int8"),
        ("cnn-dynamic", "int8"),
        ("cnn-fp16", "fp16"),
        ("encoder-dynamic", "int8"),
        ("encoder-int4", "int4"),
        ("encoder-fp16", "fp16"),
    ],
)
def test_both_engines_pass(copies, name, precision):
    rows = verified(copies[name], "onnxruntime,openvino")
    assert [(row.parity.verdict, row.problem) for row in rows] == [("pass", None)] * 2
    assert {"nodes", "program"} <= set(rows[0].parity.margins)
    assert rows[0].stored_precision == precision


def test_a_converter_does_not_simulate_integers(copies):
    rows = verified(copies["cnn-qoperator"], "onnxruntime,pytorch")
    assert [row.status for row in rows] == ["ok", "unsupported"]
    assert "quantised" in rows[1].reason


@pytest.mark.parametrize(
    ("name", "faults"),
    [
        ("cnn-qdq", {"scale": "second", "zero-point": "third", "swapped-channels": "head"}),
        ("cnn-qdq", {"saturation": "input_QuantizeLinear", "scale": "input_DequantizeLinear"}),
        ("cnn-qoperator", {"scale": "third_quant", "saturation": "second_quant"}),
        ("encoder-dynamic", {"zero-point": "up_node_quant", "saturation": "key_node_quant"}),
        ("encoder-int4", {"scale": "key_node_Q4", "swapped-channels": "hidden_node_Q4"}),
    ],
)
def test_a_fault_is_caught_at_its_node(copies, monkeypatch, tmp_path, name, faults):
    for fault, node in faults.items():
        monkeypatch.setitem(BACKENDS, f"onnxruntime+{fault}", with_fault(fault, node))
    backends = [f"onnxruntime+{fault}" for fault in faults]
    rows = verified(copies[name], backends, reproducers=tmp_path / "saved")
    found = [(row.parity.verdict, row.parity.bad_nodes) for row in rows]
    assert found == [("fail", [node]) for node in faults.values()]
    (reproduced,) = verified(f"{rows[0].parity.reproducer}/model.onnx", backends[0])
    assert reproduced.parity.verdict == "fail"


def test_a_bias_that_overflows_the_sum_is_named(copies, tmp_path):
    model = onnx.load(copies["cnn-qoperator"])
    (node,) = (each for each in model.graph.node if each.name == "second_quant")
    bias = stored_values(model, node.input[8])
    replace_stored(model, node.input[8], [-(2**31) + 9, *bias[1:]])
    onnx.save(model, tmp_path / "net.onnx")
    (row,) = verified(tmp_path / "net.onnx")
    assert (row.parity.first_bad_node, row.parity.cause) == ("second_quant", "overflow")


@pytest.mark.parametrize("weights", ["integers", "quantised"])
def test_kernels_that_saturate_without_vnni(tmp_path, monkeypatch, weights):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    text = """net (float[2, 64] x) => (float[2, 16] y)
        <float step = {0.01}, uint8 zero = {0}, int8 signed = {0}> {
        q = QuantizeLinear(x, step, zero)
        a = DequantizeLinear(q, step, zero)
        quantised = QuantizeLinear(floats, step, signed)
        b = DequantizeLinear(WEIGHTS, step, signed)
        y = MatMul(a, b)
    }""".replace("WEIGHTS", weights)
    signs = np.sign(normal(64, 16))
    path = parsed(tmp_path / "net.onnx", text, integers=np.int8(127 * signs), floats=1.27 * signs)
    np.savez(tmp_path / "in.npz", x=2 + normal(2, 64) / 9)
    precise = "onnxruntime:x64quantprecision=on"
    failed, passed = verified(path, ["openvino", precise], inputs=tmp_path / "in.npz")
    assert (failed.parity.first_bad_node, failed.parity.cause) == ("y_node", "kernel")
    assert "saturates" in failed.parity.detail
    assert passed.parity.verdict == "pass"


def test_blocked_int4_weights_and_bfloat16(tmp_path):
    text = """net (float[2, 64] x) => (float[2, 8] y) {
        w = DequantizeLinear<axis = 0, block_size = 32>(packed, scales)
        product = MatMul(x, w)
        narrow = Cast<to = 16>(product)
        y = Cast<to = 1>(narrow)
    }"""
    path = parsed(tmp_path / "net.onnx", text, 21, scales=np.abs(normal(2, 8)))
    model = onnx.load(path)
    model.ir_version = 10
    values = (normal(64, 8) * 3).clip(-8, 7).astype(int).ravel().tolist()
    model.graph.initializer.append(helper.make_tensor("packed", TensorProto.INT4, [64, 8], values))
    onnx.save(model, path)
    rows = verified(path, "onnxruntime,openvino")
    assert [(row.stored_precision, row.problem) for row in rows] == [("int4", None)] * 2


def against(model, other):
    (row,) = samegraph.verify(model, against=other, device="cpu").rows
    return row.parity


@pytest.mark.parametrize(
    "name", ["cnn-fp16", "cnn-qdq", "cnn-qoperator", "encoder-fp16", "encoder-int4"]
)
def test_a_faithful_copy_passes_in_either_order(copies, name):
    pair = copies[name.partition("-")[0]], copies[name]
    assert [against(*files).verdict for files in (pair, pair[::-1])] == ["pass", "pass"]


@pytest.mark.parametrize(("layer", "of_weights"), [("second", True), ("third", False)])
def test_a_ruined_layer_is_named_and_not_the_first(copies, tmp_path, layer, of_weights):
    path = with_ruined_scale(copies["cnn-qdq"], tmp_path / "net.onnx", layer, 0.1, of_weights)
    parity = against(copies["cnn"], path)
    assert (parity.verdict, parity.first_bad_node) == ("fail", layer)


def test_a_changed_weight_in_a_half_precision_copy(copies, tmp_path):
    model = onnx.load(copies["encoder-fp16"])
    replace_stored(model, "w1", stored_values(model, "w1") * 1.02)
    onnx.save(model, tmp_path / "net.onnx")
    parity = against(copies["encoder"], tmp_path / "net.onnx")
    assert (parity.verdict, parity.first_bad_node, parity.cause) == ("fail", "up_node", "weights")


def test_an_overflow_fails_at_its_node_though_the_engine_computes_in_float32(lab, tmp_path):
    text = """net (float[2, 32] x) => (float[2, 32] y) {
        large = MatMul(x, w)
        square = Mul(large, large)
        y = Sqrt(square)
    }"""
    parent, copy = parsed(tmp_path / "a.onnx", text, w=normal(32, 32) * 40), tmp_path / "b.onnx"
    lab.quantiser().convert(str(parent), str(copy), "fp16")
    for parity in (against(parent, copy), verified(copy)[0].parity):
        assert (parity.verdict, parity.first_bad_node) == ("fail", "square_node")
        assert parity.cause == "overflow"


@pytest.mark.parametrize("hidden", [-np.inf, -65504])
def test_a_mask_in_a_constant_node_is_no_overflow(tmp_path, hidden):
    text = """net (float16[2, 4] x) => (float16[2, 4] y) {
        mask = Constant<value_int = 0>()
        scores = Mul(x, hundred)
        masked = Add(scores, mask)
        y = Softmax(masked)
    }"""
    model = onnx.load(parsed(tmp_path / "net.onnx", text, hundred=np.float16([30])))
    mask = numpy_helper.from_array(np.float16([0, 0, hidden, hidden]))
    model.graph.node[0].attribute[0].CopyFrom(helper.make_attribute("value", mask))
    onnx.save(model, tmp_path / "net.onnx")
    assert verified(tmp_path / "net.onnx")[0].problem is None


def test_a_copy_with_only_some_layers_in_half_precision_passes(lab, copies, tmp_path):
    path = tmp_path / "mixed.onnx"
    lab.quantiser().convert(
        str(copies["cnn"]), str(path), "fp16", node_block_list=["third", "second"]
    )
    assert against(copies["cnn"], path).verdict == "pass"


@pytest.mark.parametrize(
    ("last", "shape", "verdict"),
    [("ArgMax", "2, 1", "pass"), ("ArgMin", "2, 1", "fail"), ("Cast<to = 7>", "2, 32", "fail")],
)
def test_what_follows_the_last_quantised_layer_counts(lab, tmp_path, last, shape, verdict):
    def saved(name, operator, shape):
        operator = operator if "<" in operator else f"{operator}<axis = 1>"
        text = (
            f"net (float[2, 32] x) => (int64[{shape}] y) {{ z = MatMul(x, w) y = {operator}(z) }}"
        )
        return parsed(tmp_path / name, text, w=normal(32, 32))

    copy = tmp_path / "copy.onnx"
    lab.quantiser().convert(str(saved("other.onnx", last, shape)), str(copy), "dynamic")
    assert against(saved("net.onnx", "ArgMax", "2, 1"), copy).verdict == verdict
