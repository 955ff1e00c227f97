"""A failure of the whole program names the nodes at fault and the cause, or else none."""

import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest

import samegraph
from samegraph.cli.main import main
from samegraph.parity.reduction import smallest_failing
from tests.support.models.networks import every_kind, normal, parsed

pytestmark = pytest.mark.usefixtures("planted", "warm_reference")
MODULES = Path(__file__).parent.parent / "support" / "models" / "user_modules.py"


def verified(model, backends="onnxruntime", mode="infer", **options):
    results = samegraph.verify(model, backends=backends, mode=mode, device="cpu", **options)
    return [row.parity for row in results.rows]


def blame(parity):
    return parity.verdict, parity.first_bad_node, parity.bad_nodes, parity.cause


def reproduced(parity, monkeypatch):
    """The verdict from the reproducer's own command."""
    monkeypatch.chdir(parity.reproducer)
    _, *command = shlex.split(Path("README.txt").read_text().splitlines()[-1])
    assert main([*command, "--device", "cpu", "--json", "again.json"]) == 1
    return samegraph.load_results("again.json").rows[0].parity


@pytest.mark.parametrize("guilty", [{0}, {99}, {49, 50}, {3, 4, 5}, {10, 80}])
def test_reduction_keeps_only_what_the_failure_needs(guilty):
    names, wanted = [*map(str, range(100))], [*map(str, sorted(guilty))]
    assert smallest_failing(names, lambda kept: set(wanted) <= set(kept)) == wanted


@pytest.mark.parametrize(
    ("fault", "mode", "nodes"),
    [("wiring", "infer", ["Relu10", "head"]), ("steep-edge", "train", ["Relu1", "second"])],
)
def test_nodes_that_are_wrong_only_together(tmp_path, monkeypatch, fault, mode, nodes):
    path = every_kind().save(tmp_path / "net.onnx")
    (parity,) = verified(path, f"onnxruntime+{fault}", mode)
    assert blame(parity) == ("fail", nodes[0], nodes, "optimizer")
    assert len(reproduced(parity, monkeypatch).bad_nodes) == 2


def test_a_fault_that_no_group_shows_names_no_node():
    (parity,) = verified("mlp_small", "onnxruntime+first-samples-only", batch_size=6)
    assert blame(parity) == ("fail", None, [], None)
    assert parity.node is None
    assert "the node at fault is not known" in parity.detail


def test_a_valid_file_that_loads_only_with_optimisations_off(tmp_path, monkeypatch):
    text = """g (float[2, 6] x, float[2, 6] z) => (float[2, 6] y) { t = Tanh(x)
        same = Cast<to=1>(t)  inverse = Div(one, z)  product = Mul(inverse, same)
        y = Neg(product) }"""
    path = parsed(tmp_path / "net.onnx", text, one=np.float32(1))
    settings = {"backends": "onnxruntime", "mode": "infer", "device": "cpu", "rounds": 1}
    (row,) = samegraph.benchmark(path, **settings).rows
    nodes = ["same_node", "inverse_node", "product_node"]
    assert (row.status, row.phases) == ("mismatch", {})
    assert blame(row.parity) == ("fail", "same_node", nodes, "optimizer")
    assert row.parity.passes == ["DivMulFusion"]
    assert blame(reproduced(row.parity, monkeypatch)) == blame(row.parity)


def test_an_engine_that_rounds_a_tie_wrongly_fails_at_the_files_own_operator(tmp_path):
    text = """g (float[2, 2, 1, 20] x) => (float[2, 2, 1, 6] y) {
        small = Resize<nearest_mode="round_prefer_ceil">(x, , , sizes)  y = Tanh(small) }"""
    path = parsed(tmp_path / "net.onnx", text, sizes=np.int64([2, 2, 1, 6]))
    right, wrong = verified(path, "onnxruntime,openvino")
    assert right.verdict == "pass"
    assert blame(wrong) == ("fail", "small_node", ["small_node"], "kernel")
    assert wrong.node["op"] == "Resize"


@pytest.mark.versions
def test_onnx_runtimes_own_faults(tmp_path):
    text = """g (float[2, 3, 8, 8] x) => (float[2, 4, 8, 8] y) { t = Tanh(x)  padded = Pad(t, pads)
        pooled = AveragePool<kernel_shape=[3, 3]>(padded)  y = Conv(pooled, w) }"""
    weights = {"w": normal(4, 3, 1, 1), "pads": np.int64([0, 0, 1, 1] * 2)}
    (fused,) = verified(parsed(tmp_path / "a.onnx", text, **weights), "onnxruntime@1.20")
    assert blame(fused) == ("fail", "padded_node", ["padded_node", "pooled_node"], "optimizer")
    assert "not with optimisations off" in fused.detail
    saved = onnx.load(Path(fused.reproducer) / "model.onnx").graph.node
    assert [node.op_type for node in saved] == ["Pad", "AveragePool"]

    text = """g (float[1, 1, 4, 4] x) => (float[1, 1, 3, 3] y) {
        p = AveragePool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1,
            count_include_pad=1>(x)  y = Tanh(p) }"""
    (pool,) = verified(parsed(tmp_path / "b.onnx", text), "onnxruntime@1.23")
    assert (*blame(pool), pool.node["op"]) == (
        "fail",
        "p_node",
        ["p_node"],
        "kernel",
        "AveragePool",
    )


@pytest.mark.parametrize(
    ("precision", "gain", "body"),
    [
        ("fp16", 300, "big = Mul(h, h)  root = Sqrt(big)  y = Div(h, root)"),
        ("fp16", 300, "big = Mul(h, h)  twice = Add(big, big)  y = MatMul(twice, w)"),
        ("fp32", 60, "big = Exp(h)  total = Add(big, big)  y = Div(big, total)"),
    ],
)
def test_the_first_tensor_that_overflows(tmp_path, precision, gain, body):
    text = f"g (float[2, 8] x) => (float[2, 8] y) {{ m = MatMul(x, w)  h = Add(m, b)  {body} }}"
    path = parsed(tmp_path / "net.onnx", text, w=normal(8, 8), b=np.full(8, 2 * gain, np.float32))
    (parity,) = verified(path, "pytorch", precision=precision)
    assert blame(parity) == ("fail", "big_node", ["big_node"], "overflow")
    assert "big overflows" in parity.detail


@pytest.mark.parametrize(
    ("factory", "name"), [("pool_with_divisor", "0.1"), ("scattered_mean", "pool")]
)
def test_an_export_that_departs_from_its_module(factory, name):
    (parity,) = verified(f"{MODULES}:{factory}")
    assert blame(parity) == ("fail", name, [name], "exporter")


def test_a_mask_does_not_hide_wrong_recorded_outputs(tmp_path):
    text = "g (float[2, 8] x) => (float[2, 8] y) { scores = MatMul(x, w)  y = Add(scores, mask) }"
    x, w, mask = normal(2, 8), normal(8, 8), np.float32([0, 0, *[-1e9] * 6])
    path = parsed(tmp_path / "net.onnx", text, w=w, mask=mask)
    np.save(tmp_path / "x.npy", x)
    for factor, verdict in ((1, "pass"), (1.01, "fail")):
        np.save(tmp_path / "y.npy", x @ w * factor + mask)
        (parity,) = verified(path, inputs=tmp_path / "x.npy", expect=tmp_path / "y.npy")
        assert blame(parity) == (verdict, None, [], None)


def exported(factory, path, *flags):
    assert main(["export", "--model", f"{MODULES}:{factory}", "--output", str(path), *flags]) == 0
    return str(path)


def test_a_module_against_its_export_in_either_order(tmp_path):
    module = f"{MODULES}:with_norm"
    path = exported("with_norm", tmp_path / "net.onnx", "--batch-size", "3")
    assert samegraph.verify(module, against=path, device="cpu")
    assert samegraph.verify(path, against=module, device="cpu")

    model = onnx.load(path)
    (norm,) = (node for node in model.graph.node if node.op_type == "BatchNormalization")
    del norm.attribute[:]
    norm.attribute.append(onnx.helper.make_attribute("training_mode", 1))
    norm.output.extend(["mean", "variance"])
    onnx.save(model, path)
    (row,) = samegraph.verify(module, against=path, device="cpu").rows
    assert blame(row.parity) == ("fail", norm.name, [norm.name], "exporter")
    assert "exported in training mode" in row.parity.detail


def test_a_module_against_an_export_that_shares_the_exporters_fault(tmp_path):
    path = exported("pool_with_divisor", tmp_path / "net.onnx")
    (row,) = samegraph.verify(f"{MODULES}:pool_with_divisor", against=path, device="cpu").rows
    assert blame(row.parity) == ("fail", "0.1", ["0.1"], "exporter")


def test_a_small_change_in_an_export_is_not_taken_for_training_mode(tmp_path):
    model = onnx.load(path := exported("plain", tmp_path / "net.onnx"))
    (weight,) = (each for each in model.graph.initializer if each.name == "a.weight")
    scaled = onnx.numpy_helper.to_array(weight) * np.float32(1.001)
    weight.CopyFrom(onnx.numpy_helper.from_array(scaled, weight.name))
    onnx.save(model, path)
    (row,) = samegraph.verify(f"{MODULES}:plain", against=path, device="cpu").rows
    assert blame(row.parity) == ("fail", "a/Gemm", ["a/Gemm"], "weights")
