"""OpenCV, LiteRT, ExecuTorch and IREE: the gate, threads, precision and what they refuse."""

import numpy as np
import pytest

import samegraph
from benchmarks.verdicts.engine_faults import FAULTS, run_script
from benchmarks.verdicts.random_graphs import ChainChecker
from samegraph.errors import Unsupported
from samegraph.parity.observation import OUTPUT
from samegraph.study.backend_selection import choose_backends
from tests.support.commands import ROOT
from tests.support.lab import Specimen
from tests.support.models.networks import Network, parsed
from tests.support.models.node_cases import outcomes
from tests.support.models.random_graphs import random_chain

pytestmark = pytest.mark.engines
# Each engine's tests run in one process, which then imports it once.
ENGINES = [
    pytest.param(name, marks=pytest.mark.xdist_group(name))
    for name in ("litert", "executorch", "iree", "opencv")
]


@pytest.mark.parametrize("backend", ENGINES)
def test_parity(lab, specimen, backend):
    lab.assert_passes(specimen, backend, "infer")


@pytest.mark.parametrize("backend", ENGINES[2:])
def test_parity_from_the_graph(lab, specimen, backend):
    lab.assert_passes(specimen, backend, "infer", from_graph=True)


@pytest.mark.parametrize("backend", ENGINES)
def test_repeated_calls_keep_the_inputs_and_exact_integers(lab, tmp_path, backend):
    text = """g (float[2, 4] x, int64[2] n) => (float[2, 4] y, int64[2] m) {
        e = Exp(x)  y = Neg(e)  m = Add(n, large) }"""
    path = parsed(tmp_path / "m.onnx", text, opset=13, large=np.int64(2**40 + 1))
    specimen = Specimen(lab.reference(), path, tmp_path, batches=(None, None))
    expected = specimen.reference_data("infer").program().expected[OUTPUT]
    worker = lab.loaded(specimen, backend, "infer")
    worker.rpc().build()
    worker.rpc().warm_up()
    outputs = worker.rpc().last_outputs()
    np.testing.assert_allclose(outputs["y"], expected["y"], rtol=1e-5)
    assert outputs["m"] == expected["m"].tolist()


@pytest.mark.parametrize("backend", ENGINES)
def test_other_precisions_are_refused(lab, specimen, backend):
    with pytest.raises(Unsupported, match="only in fp32"):
        lab.loaded(specimen, backend, "infer", precision="fp16")


@pytest.mark.parametrize("backend", ENGINES[:2])
def test_operators_outside_xnnpack_are_named(lab, backend):
    dense = Network(3, 8)
    dense.add("MatMul", dense.weight(8, 8)).add("Add", dense.weight(8))
    assert lab.loaded(lab.specimen(dense), backend, "infer").rpc().build().caveat is None
    summed = lab.specimen(dense.add("CumSum", dense.stored(1)))
    assert "cumsum" in lab.loaded(summed, backend, "infer").rpc().build().caveat.lower()


@pytest.mark.xdist_group("opencv")
@pytest.mark.usefixtures("warm_reference")
def test_a_quantised_file_is_timed_only_on_integer_kernels(copies):
    options = {"mode": "infer", "device": "cpu", "rounds": 1, "no_verify": True}
    rows = samegraph.benchmark(copies["encoder-dynamic"], backends="opencv,iree", **options).rows
    assert [row.status for row in rows] == ["ok", "unsupported"]
    (row,) = samegraph.benchmark(copies["encoder-int4"], backends="opencv", **options).rows
    assert "lacks one of its operators" in row.reason


@pytest.mark.xdist_group("opencv")
def test_opencv_on_onnxs_own_cases(lab, node_cases):
    found = outcomes(lab, "opencv", [case for case in node_cases if case.folder])
    assert {name: x for name, x in found.items() if x.startswith(("wrong", "crashed"))} == {}
    assert list(found.values()).count("pass") > 0.9 * len(found)


@pytest.mark.xdist_group("opencv")
def test_a_random_chain_that_fails_is_reduced(lab):
    checker, chains = ChainChecker(lab), [random_chain(seed) for seed in (156, 157, 158)]
    assert checker.outcomes(chains, "opencv", "infer") == ["pass", "wrong", "pass"]
    fault = checker.reduced(chains[1], "wrong", "opencv", "infer")
    assert fault.chain.pattern == "leaky_relu > prelu"
    assert checker.outcomes(chains, "onnxruntime", "infer") == ["pass"] * 3


@pytest.mark.xdist_group("opencv")
def test_a_faults_script_tells_a_wrong_engine_from_a_right_one():
    backends = choose_backends(("opencv", "onnxruntime"))
    assert [run_script("prelu_axis", backend)[0] for backend in backends] == ["wrong", "right"]
    page = (ROOT / "docs/reference/engine-faults.md").read_text(encoding="utf-8")
    assert [name for name in FAULTS if f"`{name}`" not in page] == []
