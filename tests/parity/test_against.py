"""Two files compared: a change that keeps the network passes, and one that does not is named."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import samegraph
from samegraph.graph.store import save_graph
from samegraph.ipc.model_ref import ModelRef
from samegraph.onnx_io.from_onnx import read_at_batch
from tests.support.models.networks import every_kind, normal, parsed


def optimised(path, lab):
    """Batch norm folded and nodes fused, by ONNX Runtime itself, and then every name changed."""
    other = path.with_name("other.onnx")
    lab.worker("onnxruntime", "infer").rpc().optimise(original=str(path), result=str(other))
    model = onnx.compose.add_prefix(onnx.load(other), "new_")
    assert "BatchNormalization" not in [node.op_type for node in model.graph.node]
    return model


def compared(lab, path, model):
    other, graph = path.with_name("other.onnx"), path.with_name("graph.json")
    onnx.save(model, other)
    save_graph(read_at_batch(path, 2), graph)
    names = ([value.name for value in each.graph.input] for each in (onnx.load(path), model))
    renamed = dict(zip(*names, strict=True))
    files = [str(path), str(other)]
    ref = ModelRef()
    return lab.reference().rpc().compare(graph=str(graph), ref=ref, files=files, renamed=renamed)


@pytest.fixture
def path(tmp_path):
    return every_kind().save(tmp_path / "net.onnx")


def scale_weight(model, node, factor):
    (weight,) = (each for each in model.graph.initializer if each.name == node.input[1])
    weight.CopyFrom(
        numpy_helper.from_array(numpy_helper.to_array(weight) * np.float32(factor), weight.name)
    )


def test_an_optimised_file_passes(lab, path):
    assert compared(lab, path, optimised(path, lab)).verdict == "pass"


@pytest.mark.parametrize("factor", [1.001, -1])
@pytest.mark.parametrize("index", range(4))
def test_the_node_that_departs_is_named_though_no_name_matches(lab, path, index, factor):
    model = optimised(path, lab)
    node = [each for each in model.graph.node if each.op_type.endswith(("Conv", "Gemm"))][index]
    scale_weight(model, node, factor)
    parity = compared(lab, path, model)
    assert (parity.verdict, parity.first_bad_node) == ("fail", node.name)


def test_the_command(path, tmp_path):
    model = onnx.load(path)
    scale_weight(model, model.graph.node[2], 1.01)
    onnx.save(model, tmp_path / "again.onnx")
    results = samegraph.verify(path, against=tmp_path / "again.onnx", device="cpu")
    assert not results.ok
    assert "the other file differs at node second" in " ".join(str(results).split())


def test_a_lost_output_fails(lab, tmp_path):
    path = every_kind().expose().add("Tanh").save(tmp_path / "net.onnx")
    model = onnx.load(path)
    model.graph.output.pop()
    assert "the other file gives head:0, and" in compared(lab, path, model).detail


def verdict(lab, tmp_path, first, second):
    """Each is a graph's text and its weights."""
    path = parsed(tmp_path / "a.onnx", first[0], **first[1])
    other = parsed(tmp_path / "b.onnx", second[0], **second[1])
    parity = compared(lab, path, onnx.load(other))
    return parity.verdict, parity.first_bad_node, parity.cause


@pytest.mark.parametrize("mask", [-1e4, -1e9, -np.inf])
@pytest.mark.parametrize("change", [normal(16, 8, seed=1), normal(16, 8) * 0.01])
def test_a_mask_hides_no_difference(lab, tmp_path, mask, change):
    text = """g (float[N, 16] x, bool[N, 8] legal) => (float[N, 8] y) {
        scores = MatMul(x, w)  y = Where(legal, scores, masked) }"""
    ours = {"w": normal(16, 8), "masked": np.float32(mask)}
    theirs = ours | {"w": ours["w"] + change}
    assert verdict(lab, tmp_path, (text, ours), (text, ours))[0] == "pass"
    assert verdict(lab, tmp_path, (text, ours), (text, theirs)) == (
        "fail",
        "scores_node",
        "weights",
    )


@pytest.mark.parametrize(
    "tail", ["y = Identity(z)", "y = Shrink(z)  q, s, p = DynamicQuantizeLinear(y)"]
)
def test_rows_that_no_sample_reaches(lab, tmp_path, tail):
    text = f"""g (int64[N, 16] ids) => (float[N, 16, 4] y) {{
        found = Gather(table, ids)  z = MatMul(found, w)  {tail} }}"""
    ours = {"table": normal(50_000, 8), "w": normal(8, 4)}
    theirs = ours | {"table": ours["table"] * (np.arange(50_000) < 49_999)[:, None]}
    assert verdict(lab, tmp_path, (text, ours), (text, theirs)) == ("fail", "found_node", "weights")


def test_a_dead_filter_that_changed_under_a_folded_batch_norm(lab, tmp_path):
    text = """g (float[N, 3, 6, 6] x) => (float[N, 2, 4, 4] y) {
        c = Conv(x, w)  n = BatchNormalization(c, g, b, m, v)  r = Relu(n)  y = Conv(r, u) }"""
    ones, shifts = np.ones(8, np.float32), np.float32([-1e6, *[0] * 7])
    weights = {"w": normal(8, 3, 3, 3), "u": normal(2, 8, 1, 1), "b": shifts, "m": ones, "v": ones}
    path = parsed(tmp_path / "net.onnx", text, g=2 * ones, **weights)
    model = optimised(path, lab)
    assert compared(lab, path, model).verdict == "pass"
    node = model.graph.node[0]
    scale_weight(model, node, np.float32([2, *[1] * 7]).reshape(8, 1, 1, 1))
    parity = compared(lab, path, model)
    assert (parity.first_bad_node, parity.cause) == (node.name, "weights")


CHAIN = "g (float[N, 8] x) => (float[N, 8] y) {{ h = MatMul(x, w)  {}  y = MatMul(a, v) }}"
GATED = "e = MatMul(h, u)  far = Greater(h, big)  a = Where(far, e, h)"
GATED_T = "far = Greater(h, big)  a = Where(far, t, h)"
BRANCH = """top = ReduceMax<keepdims=0>(h)  far = Greater(top, big)
    a = If(far) <then_branch = yes () => (float[N, 8] p) {{ p = {} }},
        else_branch = no () => (float[N, 8] q) {{ q = Relu(h) }}>"""
SWAP = [1, 0, *range(2, 8)]
WEIGHTS = {"w": normal(8, 8), "v": normal(8, 8, seed=1), "u": normal(8, 8, seed=2)}
WEIGHTS |= {"zero": np.float32(0), "big": np.float32(1e6)}


@pytest.mark.parametrize(
    ("ours", "theirs", "changed", "node", "cause"),
    [
        ("a = Relu(h)", "a = Tanh(h)", {}, "a_node", "structure"),
        ("a = LeakyRelu<alpha=0.1>(h)", "a = LeakyRelu(h)", {}, "a_node", "structure"),
        ("a = Relu(h)", "a = Identity(h)", {}, "a_node", "structure"),
        ("r = Relu(h)  a = Add(r, h)", "r = Relu(h)  a = Add(r, x)", {}, "a_node", "structure"),
        ("a = Relu(h)", "r = Relu(h)  a = Clip(r, zero, big)", {}, "a_node", "structure"),
        ("a = Min(h, big)", "a = Min(h, big)", {"big": np.float32(1e7)}, "a_node", "structure"),
        (GATED, GATED, {"u": normal(8, 8, seed=3)}, "e_node", "weights"),
        (GATED, GATED, {"u": WEIGHTS["u"].T}, "e_node", "weights"),
        (f"t = Tanh(h)  {GATED_T}", f"t = Sigmoid(h)  {GATED_T}", {}, "t_node", "structure"),
        (BRANCH.format("Tanh(h)"), BRANCH.format("Sigmoid(h)"), {}, "a_node", "structure"),
        (BRANCH.format("Elu(h)"), BRANCH.format("Elu<alpha=0.5>(h)"), {}, "a_node", "structure"),
        (
            "a = Relu(h)",
            "a = LeakyRelu(h)",
            {"w": WEIGHTS["w"] * 3, "v": WEIGHTS["v"] / 3},
            None,
            None,
        ),
    ],
)
def test_each_kind_of_change_is_named(lab, tmp_path, ours, theirs, changed, node, cause):
    first, second = (CHAIN.format(ours), WEIGHTS), (CHAIN.format(theirs), WEIGHTS | changed)
    assert verdict(lab, tmp_path, first, second) == ("fail", node, cause)


@pytest.mark.parametrize(
    ("ours", "theirs", "changed"),
    [
        ("a = Relu(h)", "a = Max(h, zero)", {}),
        ("a = Relu(h)", "a = Relu(h)", {"w": WEIGHTS["w"] * 3, "v": WEIGHTS["v"] / 3}),
        ("a = Relu(h)", "a = Relu(h)", {"w": WEIGHTS["w"][:, ::-1], "v": WEIGHTS["v"][::-1]}),
        ("a = Relu(h)", "a = Relu(h)", {"w": WEIGHTS["w"][:, SWAP], "v": WEIGHTS["v"][SWAP]}),
        ("a = MatMul(h, u)", "a = Gemm<transB=1>(h, u)", {"u": WEIGHTS["u"].T}),
        ("a = Gemm(h, u)", "a = Gemm<transB=1, alpha=2.0>(h, u)", {"u": WEIGHTS["u"].T / 2}),
        ("a = Softmax(h)", "s = LogSoftmax(h)  a = Exp(s)", {}),
    ],
)
def test_harmless_rewrites_pass(lab, tmp_path, ours, theirs, changed):
    first, second = (CHAIN.format(ours), WEIGHTS), (CHAIN.format(theirs), WEIGHTS | changed)
    assert verdict(lab, tmp_path, first, second) == ("pass", None, None)


def test_a_difference_that_only_large_inputs_show(lab, tmp_path):
    first = CHAIN.format("a = Softplus(h)"), WEIGHTS
    second = (
        CHAIN.format("e = Exp(h)  s = Add(e, one)  a = Log(s)"),
        WEIGHTS | {"one": np.float32(1)},
    )
    assert verdict(lab, tmp_path, first, second)[0] == "fail"


def test_the_first_tensor_that_overflows_in_a_half_precision_copy(lab, tmp_path):
    body = "h = MatMul(c, w)  square = Mul(h, h)  root = Sqrt(square)  y = Cast<to=1>(root)"
    text = "g (float[N, 8] x) => (float[N, 8] y) {{ c = Cast<to={}>(x)  {} }}"
    w = np.float16(normal(8, 8) * 500)
    first, second = (text.format(1, body), {"w": np.float32(w)}), (text.format(10, body), {"w": w})
    assert verdict(lab, tmp_path, first, second) == ("fail", "square_node", "overflow")


@pytest.mark.parametrize("activation", ["HardSigmoid(c)", "Clip(c, zero, big)", "LeakyRelu(c)"])
def test_an_activation_that_onnx_runtime_fuses_is_no_difference(lab, tmp_path, activation):
    text = (
        f"g (float[N, 3, 4, 4] x) => (float[N, 8, 4, 4] y) {{ c = Conv(x, f)  y = {activation} }}"
    )
    path = parsed(tmp_path / "net.onnx", text, f=normal(8, 3, 1, 1), **WEIGHTS)
    model = optimised(path, lab)
    assert [node.op_type for node in model.graph.node] == ["FusedConv"]
    assert compared(lab, path, model).verdict == "pass"
