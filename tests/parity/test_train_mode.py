"""A user's module is trained as its own `train()` defines it."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import samegraph
from samegraph.files.cache import scratch_folder
from samegraph.models.preparation import prepare
from samegraph.models.reference_client import ReferenceClient
from samegraph.progress import Progress
from tests.support.configs import configs_of

pytestmark = pytest.mark.usefixtures("warm_reference")
MODULES = Path(__file__).parent.parent / "support" / "models" / "user_modules.py"


def trained(lab, factory, *backends):
    """The module's training graph, and each backend's verdict on it."""
    (config,) = configs_of("verify", model=(f"{MODULES}:{factory}",), mode="train", device="cpu")
    reference, verdicts = ReferenceClient(config.target, None, Progress()), []
    with scratch_folder() as scratch:
        prepared = prepare(config, reference, scratch).for_mode("train")
        prepared.generate_reference_data(reference, ["train"], scratch)
        for backend in backends:
            worker = lab.worker(backend, "train")
            prepared.load_into(worker.rpc(), "train")
            verdicts.append(worker.rpc().check(reference_data=str(scratch / "train")))
        return prepared.graph, [(parity.verdict, parity.detail) for parity in verdicts]


def dropouts(graph):
    return [(x.attributes["ratio"], graph.types[x.output].size) for x in graph.nodes_of("Dropout")]


def test_a_module_with_only_the_usual_layers_is_exported_once():
    (config,) = configs_of("verify", model=(f"{MODULES}:with_norm",), device="cpu")
    with scratch_folder() as scratch:
        prepared = prepare(config, ReferenceClient(config.target, None, Progress()), scratch)
        assert [path.name for path in scratch.glob("*.onnx")] == ["batch-2.onnx"]
    assert prepared.for_mode("train") is prepared


def test_functional_dropout_and_a_head_that_only_trains(lab):
    graph, verdicts = trained(lab, "auxiliary_head", "pytorch", "onnxruntime")
    assert verdicts == [("pass", None)] * 2
    assert (graph.parameter_count, dropouts(graph)) == (544 + 2 * 132, [(0.5, 128)])
    assert (len(graph.nodes_of("SoftmaxCrossEntropyLoss")), graph.targets) == (2, ("labels",))


def test_stochastic_depth_and_dropout_by_channel(lab):
    backends = "pytorch", "tensorflow", "mxnet", "onnxruntime"
    graph, verdicts = trained(lab, "stochastic_depth", *backends)
    assert verdicts == [("pass", None)] * 4
    assert dropouts(graph) == [(0.25, 128), (0.2, 4)]


def test_dropout_inside_attention_and_between_recurrent_layers(lab):
    graph, verdicts = trained(lab, "inner_dropouts", "pytorch", "onnxruntime")
    assert verdicts == [("pass", None)] * 2
    assert [ratio for ratio, _ in dropouts(graph)] == [0.3, 0.2, 0.2, 0.2, 0.2]


def test_a_frozen_batch_norm_stays_frozen_through_training(fashion, tmp_path):
    data = {"dataset": "fashion-mnist", "data_dir": fashion, "eval_samples": 64, "device": "cpu"}
    model, settings = f"{MODULES}:frozen_norm", {"backends": "onnxruntime", "batch_size": 16}
    results = samegraph.train(model, steps=20, checkpoint_dir=tmp_path, **settings, **data)
    results.assert_ok()
    saved = load_file(tmp_path / "onnxruntime.safetensors")
    assert not saved["frozen.running_mean"].any()
    assert np.abs(saved["live.running_mean"]).max() > 0.01
    assert "aux.weight" in saved
    again = samegraph.evaluate(
        model, checkpoint=tmp_path / "onnxruntime.safetensors", **settings, **data
    )
    assert again.rows[0].test.loss == pytest.approx(results.rows[0].test.loss)


@pytest.mark.parametrize(
    ("factory", "reason"),
    [
        ("straight_through", "it detaches a tensor"),
        ("reversed_gradient", "has a backward of its own"),
        ("spectral_norm", "it changes its buffer last.parametrizations"),
    ],
)
def test_what_no_graph_expresses_is_checked_against_the_module_in_float64(lab, factory, reason):
    graph, verdicts = trained(lab, factory, "pytorch")
    assert reason in graph.unsupported_reason
    assert verdicts == [("pass", None)]


def test_other_backends_cannot_train_such_a_module():
    settings = {"backends": "pytorch,onnxruntime", "mode": "train", "device": "cpu", "rounds": 1}
    own, other = samegraph.benchmark(f"{MODULES}:noise_in_training", **settings).rows
    assert (own.status, own.parity.verdict, "iteration" in own.phases) == ("ok", "pass", True)
    assert other.status == "unsupported"
    assert "it draws random numbers other than dropout's, by randn" in other.reason


def test_a_module_that_does_not_run_in_train_only_infers():
    results = samegraph.verify(f"{MODULES}:needs_targets", backends="onnxruntime", device="cpu")
    assert [(row.mode, row.parity.verdict) for row in results.rows] == [("infer", "pass")]
    assert "it does not run in train()" in results.warnings[-1]


def test_a_backend_whose_inference_fails_the_gate_is_not_left_out_of_training(planted, fashion):
    data = {"dataset": "fashion-mnist", "data_dir": fashion, "device": "cpu", "steps": 1}
    (row,) = samegraph.train("mnist_mlp", backends="onnxruntime+not-finite-inference", **data).rows
    assert row.status == "inconclusive"
    assert "in inference" in row.reason
