import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from safetensors.numpy import save_file

from samegraph.backends.catalogue import ALL
from samegraph.cli.main import main
from samegraph.config.model_spec import ModelSpec, parse_model
from samegraph.errors import UsageError
from samegraph.graph.flops import flops
from samegraph.graph.store import load_graph
from samegraph.onnx_io.from_onnx import read_at_batch
from samegraph.training.checkpoints import Checkpoint
from samegraph.zoo.catalogue import ALIASES, NETWORKS
from tests.support.commands import ROOT
from tests.support.lab import Specimen

PARAMETERS = {
    "googlenet": 6_998_552,
    "alexnet": 61_100_840,
    "vgg16": 138_357_544,
    "resnet50": 25_557_032,
    "lenet": 431_080,
    "mlp_small": 673_312,
    "overfeat": 145_920_872,
    "alexnet_caffe": 60_965_224,
    "mnist_deep": 3_274_634,
    "vgg11": 132_863_336,
    "mobilenet_v2": 3_504_872,
    "dl4j_alexnet": 24_400_680,
    "dl4j_lenet": 70_753_070,
    "dl4j_vgg16": 39_803_688,
    "simplecnn": 65_537_064,
    "rnn_small": 1_060_896,
    "mnist_mlp": 669_706,
    "mnist_cnn": 600_810,
    "cifar10_cnn": 1_250_858,
    "gpt2_small": 124_439_808,
    "nasnet": 5_289_978,
}


@pytest.mark.parametrize("model", NETWORKS)
def test_parameter_counts(lab, model):
    counted, _ = lab.worker("pytorch", "infer").rpc().zoo_network(model=model)
    assert counted == NETWORKS[model].parameters == PARAMETERS.get(model, counted)


@pytest.mark.parametrize(
    ("model", "size", "outputs"),
    [
        ("lenet", [3, 32, 40], [7]),
        ("googlenet", [96], [7]),
        ("resnet18", [1, 28, 28], [7]),
        ("resnet50_v2", [1, 64, 64], [7]),
        ("vit_b_16", [64], [7]),
        ("unet_small", [32], [7, 32, 32]),
        ("imdb_cnn", [50], [7]),
        ("rnn_small", [4, 9], [4, 7]),
        ("deepspeech2", [40, 80], [10, 7]),
        ("ssd300", [300], [8732, 7]),
    ],
)
def test_other_classes_and_sizes(lab, model, size, outputs):
    _, shape = lab.worker("pytorch", "infer").rpc().zoo_network(model=model, classes=7, size=size)
    assert shape == [2, *outputs]


def test_googlenet_infers_alike_everywhere(lab, tmp_path):
    specimen = lab.zoo_specimen("googlenet")
    on_cuda = Specimen(lab.reference(), specimen.onnx, tmp_path, bounds_for="cuda")
    assert (
        on_cuda.reference_data("infer").reference_error is None
    )  # its wider bounds still leave it power
    assert [lab.check_parity(specimen, backend, "infer").verdict for backend in ALL] == ["pass"] * 4


@pytest.mark.parametrize(
    ("model", "op", "count"), [("resnet50", "BatchNormalization", 53), ("alexnet", "Dropout", 2)]
)
def test_the_export_keeps_what_training_needs(lab, tmp_path, model, op, count):
    lab.reference().rpc().export_zoo_model(
        ModelSpec("zoo", model, model), str(tmp_path / "model.onnx")
    )
    graph = read_at_batch(tmp_path / "model.onnx", 2)
    assert len(graph.nodes_of(op)) == count
    assert graph.parameter_count == PARAMETERS[model]
    assert flops(graph, "infer")["inference"] == 2 * NETWORKS[model].flops


def test_export_writes_a_standard_file_for_any_batch(tmp_path):
    path = tmp_path / "le net.onnx"
    assert main(["export", "--model", "LeNet", "--output", str(path)]) == 0
    onnx.checker.check_model(path, full_check=True)
    images = np.random.default_rng(0).standard_normal((3, 1, 28, 28), np.float32)
    (logits,) = ReferenceEvaluator(str(path)).run(None, {"input": images})
    assert logits.shape == (3, 10)
    assert logits.std(axis=0).min() > 0.01
    assert str(ROOT).encode() not in path.read_bytes()


def test_a_constant_that_the_export_folds_is_no_weight(tmp_path):
    (tmp_path / "net.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Linear):\n"
        "    def forward(self, x): return super().forward(x) / torch.full((3,), 2.0).exp()\n"
        "def build(): return Net(4, 3), torch.randn(2, 4)\n"
    )
    assert main(["export", f"--model={tmp_path}/net.py:build", f"--output={tmp_path}/n.onnx"]) == 0
    assert read_at_batch(tmp_path / "n.onnx", None).parameters == ("weight", "bias")


def test_the_seed_alone_decides_the_weights(lab, tmp_path):
    lab.reference().rpc().export_zoo_model(parse_model("mlp_small"), str(tmp_path / "again"))
    for seed in "01":
        main(["export", "--model", "mlp_small", "--seed", seed, "--output", str(tmp_path / seed)])
    again, first, other = ((tmp_path / name).read_bytes() for name in ("again", "0", "1"))
    assert first == again != other


def test_an_alias_is_the_same_model():
    assert parse_model("ResNet50_v1.5") == parse_model("resnet50")
    assert [parse_model(alias).name for alias in ALIASES] == list(ALIASES.values())


def test_frozen_layers_are_not_trained_and_have_the_same_weights_for_any_seed(lab, tmp_path):
    specimen = lab.zoo_specimen("mnist_transfer_cnn")
    graph = load_graph(specimen.graph)
    assert graph.parameter_count == NETWORKS["mnist_transfer_cnn"].parameters
    lab.assert_passes(specimen, "pytorch", "train")
    path = tmp_path / "other.onnx"
    assert main(["export", "--model=mnist_transfer_cnn", "--seed=1", f"--output={path}"]) == 0
    other = read_at_batch(path, 2)
    weights = {name: other.weights[name] for name in other.parameters}
    same = [name for name, x in weights.items() if np.array_equal(x, graph.weights[name])]
    assert same == [f"frozen.conv{n}.{role}" for n in (1, 2) for role in ("weight", "bias")]
    save_file(weights, saved := tmp_path / "own.safetensors")
    assert tuple(Checkpoint(saved).weights(graph)) == graph.parameters
    save_file(weights | {"frozen.conv2.bias": np.zeros(32, np.float32)}, saved)
    with pytest.raises(UsageError, match=r"other values for frozen\.conv2\.bias, which is frozen"):
        Checkpoint(saved).weights(graph)
