"""An accuracy is of unseen samples, the right network, and the right labels."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import samegraph
from samegraph.data.finding import open_dataset
from samegraph.errors import UsageError
from samegraph.onnx_io.from_onnx import read_at_batch
from samegraph.progress import Progress
from tests.support.datasets import write_files
from tests.support.models.networks import Network
from tests.support.projects import (
    COLOURS,
    SAMPLES,
    UNVERIFIED,
    assert_refused,
    save_photos,
    save_points,
    stored,
    succeeds,
    two_layers,
)

QUICK = {"backends": "onnxruntime", "device": "cpu", "no_verify": True, "batch_size": 6}
NAMES = ["ant", "bee", "cat", "dog", "émeu"]


@pytest.fixture(autouse=True)
def files(project):
    two_layers().save("net.onnx")
    Network(3, 4, 4).classify().save("photo.onnx")
    save_points()


def trained(model, dataset, **options):
    results = samegraph.train(model, dataset=dataset, steps=30, warmup_steps=0, **QUICK, **options)
    return results.rows[0]


def scored(model, dataset, **options):
    return samegraph.evaluate(model, dataset=dataset, **QUICK, **options).rows[0].test


def test_train_keeps_its_weights_and_says_where():
    line = f"train --model net.onnx --dataset points.npz {UNVERIFIED} --steps 5 --optimizer adam"
    done = succeeds(f"{line} --json r.json")
    (file,) = Path().glob("samegraph-checkpoints/*/onnxruntime.safetensors")
    assert f"The trained weights are in {file.parent.absolute()}" in done.said
    score = scored("net.onnx", "points.npz", checkpoint=file)
    assert score.loss == pytest.approx(stored()["results"][0]["test"]["loss"], rel=1e-5)


def test_evaluate_scores_no_sample_that_was_trained_on():
    row = trained("net.onnx", "points.npz", checkpoint_dir="saved")
    checkpoint = row.training.checkpoint
    succeeds(f"export --model net.onnx --checkpoint {checkpoint} --output trained.onnx")
    for score in (
        scored("net.onnx", "points.npz", checkpoint=checkpoint),
        scored("trained.onnx", "points.npz"),
    ):
        assert (score.samples, score.top1) == (20, row.test.top1)
    save_points("more.npz", count=250)
    assert scored("net.onnx", "more.npz", checkpoint=checkpoint).samples == 20 + 50
    assert scored("trained.onnx", "more.npz").samples == 20 + 50
    points = np.load("points.npz")
    np.savez("training.npz", x_train=points["x"][:50], y_train=points["y"][:50])
    assert_refused("evaluate --model net.onnx --dataset training.npz", "only training samples")


def test_a_test_split_that_repeats_training_samples():
    x, y = np.load("points.npz").values()
    twice = np.arange(300) % 150
    np.savez("some.npz", x_train=x[twice], y_train=y[twice], x_test=x[140:], y_test=y[140:])
    np.savez("every.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    assert [trained("net.onnx", name).test.samples for name in ("some.npz", "every.npz")] == [
        50,
        20,
    ]


def test_the_first_checkpoints_give_the_figures_of_their_runs():
    points = SAMPLES / "checkpoint-format-1-held-out.safetensors"
    score = scored("net.onnx", "points.npz", checkpoint=points)
    assert (score.samples, score.top1) == (20, 0.3)
    save_photos("photos", dict(zip(["1", "2", "3", "10", "11"], COLOURS, strict=True)), count=12)
    photos = SAMPLES / "checkpoint-format-1-folders.safetensors"
    score = scored("photo.onnx", "photos", checkpoint=photos)
    assert (score.samples, score.top1, round(score.loss, 4)) == (6, 1, 0.0661)


def test_the_checkpoint_of_another_network_is_refused():
    checkpoint = trained("net.onnx", "points.npz", checkpoint_dir="saved").training.checkpoint
    two_layers("Tanh").save("tanh.onnx")
    graph = read_at_batch(Path("net.onnx"), 2)
    save_file(graph.weights | {"layer9.weight": np.ones(3, np.float32)}, "deeper.safetensors")
    for line in (f"evaluate --dataset points.npz {UNVERIFIED}", "export --output out.onnx"):
        assert_refused(f"{line} --model tanh.onnx --checkpoint {checkpoint}", "layer 2 is Relu")
        assert_refused(f"{line} --model net.onnx --checkpoint deeper.safetensors", "layer9.weight")


def test_labels_are_mapped_by_name():
    save_photos("all", dict(zip(NAMES, COLOURS, strict=True)), count=12)
    checkpoint = trained("photo.onnx", "all", checkpoint_dir="saved").training.checkpoint
    succeeds(f"export --model photo.onnx --checkpoint {checkpoint} --output trained.onnx")
    save_photos("some", {"Bee": COLOURS[1], "e\N{COMBINING ACUTE ACCENT}meu": COLOURS[4]}, seed=1)
    assert scored("photo.onnx", "some", checkpoint=checkpoint).top1 == 1
    assert scored("trained.onnx", "some").top1 == 1
    assert_refused("evaluate --model photo.onnx --dataset some", "2 class folders", "5 classes")
    shutil.move("some/Bee", "some/wasp")
    assert_refused("evaluate --model trained.onnx --dataset some", "has no class 'wasp'")


def by_colour(outputs, classes):
    """A classifier that gives these classes to red, green and blue images."""
    weight = np.zeros((3, outputs), np.float32)
    weight[range(3), classes] = 1
    network = Network(3, 4, 4).add("GlobalAveragePool").add("Flatten")
    return network.add("MatMul", network.stored(weight)).save("colours.onnx")


def test_folders_that_are_numbers_are_labels():
    save_photos("numbered", dict(zip(["2", "10", "11"], COLOURS, strict=False)))
    assert scored(by_colour(12, [2, 10, 11]), "numbered").top1 == 1
    assert scored(by_colour(3, [0, 1, 2]), "numbered").top1 == 1


def test_a_model_with_a_background_class_is_not_scored_one_off():
    np.savez("imagenet.npz", x_test=np.zeros((2, 3, 4, 4), np.uint8), y_test=[0, 999])
    line = f"evaluate --model {by_colour(1001, [1, 2, 3])} --dataset imagenet.npz {UNVERIFIED}"
    assert_refused(line, "has 1,001 classes")


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("timm:resnet18.a1_in1k", "knows 1,000 classes, and ten.npz has 10"),
        ("timm:resnet18.a1_in1k --num-classes 10", "would be random"),
        ("timm:vit_small_patch16_224.dino", "has no classifier"),
        ("lenet", "are random: give --checkpoint"),
    ],
)
def test_a_random_head_is_never_scored(warm_reference, model, words):
    np.savez("ten.npz", x_test=np.zeros((10, 3, 8, 8), np.uint8), y_test=range(10))
    assert_refused(f"evaluate --model {model} --dataset ten.npz {UNVERIFIED}", words)


def test_a_shards_split_is_a_word_of_its_name_and_none_may_be_missing(project):
    record = (1).to_bytes(8, "little") + bytes(4) + b"x" + bytes(4)
    names = [f"retrieval-{split}-0000{n}-of-00002" for split in ("train", "val") for n in (0, 1)]
    write_files(project, dict.fromkeys(names, record))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("samegraph.data.tfrecords._first_label", lambda _: 0)
        dataset = open_dataset("imagenet", project, Progress())
        assert (dataset.count("train"), dataset.count("test")) == (2, 2)
        Path(names[1]).unlink()
        with pytest.raises(UsageError, match=f"1 of 2 shards: {names[1]} is missing"):
            open_dataset("imagenet", project, Progress())
