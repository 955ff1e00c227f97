"""Caffe, CNTK and Deeplearning4j: the real ones, under the gate and through the commands."""

import signal
from contextlib import suppress

import numpy as np
import psutil
import pytest

import samegraph
from samegraph.backends.catalogue import BACKENDS
from samegraph.config.optimizers import OPTIMIZERS, Optimizer
from samegraph.errors import Failure, Unsupported
from samegraph.ipc import legacy_channel
from tests.support.commands import BENCH, bench, is_alive, running, wait_until
from tests.support.lab import RETIRED, assert_passes
from tests.support.models.networks import Network
from tests.support.models.node_cases import outcomes
from tests.support.models.random_nodes import sheet
from tests.support.planted import planted_in

pytestmark = pytest.mark.versions
QUICK = {"device": "cpu", "rounds": 1}


@pytest.fixture(scope="module")
def classic(lab):
    """What the networks of their time are made of, with a branch that reads a ReLU's input."""
    network = Network(3, 17, 15).conv(8, 3, 5, 5, strides=[2, 2], pads=[1, 1, 2, 2])
    before = network.last
    network.add("Relu").add("LRN", size=5).add("Concat", before, axis=1)
    network.add("MaxPool", kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1)
    network.conv(6, 16, 3, 3, pads=[1] * 4).batch_norm(6).add("Relu").expose()
    return lab.specimen(network.add("GlobalAveragePool").classify())


@pytest.mark.parametrize("mode", ["infer", "train"])
@pytest.mark.parametrize("backend", RETIRED)
def test_parity(lab, specimen, classic, backend, mode):
    assert_passes(lab.check_parity(specimen, backend, mode))
    assert_passes(lab.check_parity(classic, backend, mode))


@pytest.mark.parametrize("backend", ["caffe", "dl4j"])
def test_a_dilated_convolution_with_strides(lab, backend):
    network = Network(2, 8, 5).conv(2, 2, 3, 2, dilations=[2, 2], strides=[3, 2], pads=[1, 0, 1, 1])
    lab.assert_passes(lab.specimen(network.classify()), backend, "train")


def test_a_padded_window_that_is_wider_than_the_image(lab):
    network = Network(2, 2, 2).conv(2, 2, 3, 3, pads=[1] * 4)
    network.add("AveragePool", kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1)
    specimen = lab.specimen(network.classify())
    for backend in RETIRED:
        lab.assert_passes(specimen, backend, "train")


@pytest.fixture(scope="module")
def pieces(lab):
    families = ["convolutions", "pools", "norms", "activations", "arithmetic", "reductions"]
    return {x: lab.specimen(y, batches=(None, None)) for x, y in sheet(0, families).pieces()}


@pytest.mark.parametrize(("backend", "least"), [("caffe", 40), ("cntk", 40), ("dl4j", 20)])
def test_a_random_node_passes_or_is_refused(lab, pieces, backend, least):
    verdicts = {}
    for name, piece in pieces.items():
        try:
            verdicts[name] = lab.check_parity(piece, backend, "train")
        except Unsupported:
            continue
    assert {name: x.detail for name, x in verdicts.items() if x.verdict != "pass"} == {}
    assert len(verdicts) >= least


@pytest.mark.parametrize("backend", RETIRED)
def test_onnxs_own_cases_pass_or_are_refused(lab, node_cases, backend):
    found = outcomes(lab, backend, node_cases).values()
    assert [x for x in found if not x.startswith(("pass", "refused"))] == []
    assert list(found).count("pass") > 25


@pytest.mark.parametrize("backend", RETIRED)
def test_other_precisions_are_refused(lab, specimen, backend):
    with pytest.raises(Unsupported, match="fp32"):
        lab.loaded(specimen, backend, "infer", precision="fp16").rpc().build()


@pytest.mark.parametrize("decay", [0, 0.01])
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("backend", RETIRED)
def test_optimisers(lab, specimen, backend, name, decay):
    parity = lab.check_parity(specimen, backend, "train", optimizer=Optimizer(name, decay))
    assert_passes(parity)
    assert ("optimizer" in parity.margins) != ((backend, name) == ("caffe", "adam"))


def test_all_clip_gradients_but_cntk(lab, specimen):
    clipping = Optimizer("sgd", 0.01, 0.5)
    for backend in ("caffe", "dl4j"):
        lab.assert_passes(specimen, backend, "train", optimizer=clipping)
    with pytest.raises(Unsupported, match="does not clip"):
        lab.check_parity(specimen, "cntk", "train", optimizer=clipping)


def test_they_are_timed_beside_the_others_with_their_memory():
    results = samegraph.benchmark("lenet", backends=["pytorch", *RETIRED], memory=True, **QUICK)
    results.assert_ok()
    versions = {row.backend: row.version for row in results.rows if row.backend != "pytorch"}
    assert versions == {"caffe": "1.0.0", "cntk": "2.7", "dl4j": "1.0.0-M2.1"}
    assert max(map(len, str(results).splitlines())) <= 80
    assert " 1.0.0-M2.1 " in str(results)
    for row in results.rows:
        assert len(row.phases) == (1 if row.mode == "infer" else 3)
        assert row.memory.host_bytes > 64 * 20 * 24 * 24 * 4  # the first layer's output


def test_they_learn_as_pytorch_does(fashion):
    options = {"data_dir": fashion, "steps": 50, "eval_samples": 500, "device": "cpu"}
    results = samegraph.train("lenet", backends=["pytorch", *RETIRED], **options)
    results.assert_ok()
    assert np.ptp([row.training.losses[:20] for row in results.rows], axis=0).max() < 1e-3
    assert min(row.test_accuracy for row in results.rows) > 0.5


@pytest.mark.parametrize("backend", RETIRED)
def test_the_gate_finds_a_fault_in_their_converters(monkeypatch, specimen, backend):
    monkeypatch.setitem(BACKENDS, "faulty", planted_in(BACKENDS[backend], "norm-epsilon"))
    (row,) = samegraph.verify(specimen.onnx, backends="faulty", mode="train", device="cpu").rows
    assert row.status == "mismatch"
    assert "at node norm" in row.reason


def legacy_process_of(pid):
    for child in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.Error):
            if legacy_channel.__file__ in child.cmdline():
                return child
    return None


def test_a_legacy_process_is_suspended_between_calls_and_its_death_is_reported(lab, specimen):
    lab.dismiss_backends()
    worker = lab.loaded(specimen, "cntk", "infer")
    legacy = legacy_process_of(worker.pids[0])
    wait_until(lambda: legacy.status() == psutil.STATUS_STOPPED)
    legacy.send_signal(signal.SIGABRT)
    with pytest.raises(Failure, match="the framework died of signal 6"):
        worker.rpc().build()
    lab.dismiss_backends()


def test_the_idle_blas_threads_of_deeplearning4j_sleep(lab, specimen):
    worker = psutil.Process(lab.loaded(specimen, "dl4j", "infer").pids[0])
    assert worker.environ()["OPENBLAS_THREAD_TIMEOUT"] == "4"


def test_no_legacy_process_outlives_a_killed_command():
    with running(*BENCH, "--model=lenet", "--backends=caffe", "--no-verify") as process:
        wait_until(lambda: legacy_process_of(process.pid))
        legacy = legacy_process_of(process.pid)
    wait_until(lambda: not is_alive(legacy))


def test_a_python_without_the_framework_is_unavailable():
    done = bench("--model=lenet", "--backends=cntk", "--no-verify", f"--python=cntk={BENCH[0]}")
    assert done.returncode == 1
    assert "No module named 'cntk'" in " ".join(done.stdout.split())
