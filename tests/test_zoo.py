import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from samegraph.cli.main import main
from samegraph.reading.from_onnx import read_at_batch
from samegraph.workers.backends import ALL
from samegraph.zoo.catalogue import NETWORKS
from tests.support.commands import ROOT
from tests.support.lab import Specimen

PARAMETERS = {
    "googlenet": 6_998_552,
    "alexnet": 61_100_840,
    "vgg16": 138_357_544,
    "resnet50": 25_557_032,
    "mobilenet_v2": 3_504_872,
    "lenet": 431_080,
    "mlp_small": 673_312,
    "rnn_small": 1_060_896,
}


@pytest.mark.parametrize("model", NETWORKS)
def test_parameter_counts(lab, model):
    counted = lab.worker("pytorch", "infer").call("zoo_parameters", model=model)
    assert counted == NETWORKS[model].parameters == PARAMETERS[model]


def test_googlenet_infers_alike_everywhere(lab, tmp_path):
    specimen = lab.zoo_specimen("googlenet")
    on_cuda = Specimen(lab.reference(), specimen.onnx, tmp_path, bounds_for="cuda")
    assert on_cuda.evidence("infer").objection is None  # its wider bounds still leave it power
    assert [lab.judge(specimen, backend, "infer").verdict for backend in ALL] == ["pass"] * 4


@pytest.mark.parametrize(
    ("model", "op", "count"), [("resnet50", "BatchNormalization", 53), ("alexnet", "Dropout", 2)]
)
def test_the_export_keeps_what_training_needs(lab, tmp_path, model, op, count):
    lab.reference().call("export", model=model, path=str(tmp_path / "model.onnx"))
    graph = read_at_batch(tmp_path / "model.onnx", 2)
    assert len(graph.nodes_of(op)) == count
    assert graph.parameter_count == PARAMETERS[model]


def test_export_writes_a_standard_file_for_any_batch(tmp_path):
    path = tmp_path / "le net.onnx"
    assert main(["export", "--model", "LeNet", "--output", str(path)]) == 0
    onnx.checker.check_model(path, full_check=True)
    images = np.random.default_rng(0).standard_normal((3, 1, 28, 28), np.float32)
    (logits,) = ReferenceEvaluator(str(path)).run(None, {"input": images})
    assert logits.shape == (3, 10)
    assert logits.std(axis=0).min() > 0.01
    assert str(ROOT).encode() not in path.read_bytes()


def test_the_seed_alone_decides_the_weights(lab, tmp_path):
    lab.reference().call("export", model="mlp_small", path=str(tmp_path / "again"))
    for seed in "01":
        main(["export", "--model", "mlp_small", "--seed", seed, "--output", str(tmp_path / seed)])
    again, first, other = ((tmp_path / name).read_bytes() for name in ("again", "0", "1"))
    assert first == again != other
