"""`train`, `evaluate` and `export`, from end to end on the real frameworks."""

import csv
import shutil
from contextlib import redirect_stdout
from io import StringIO
from types import SimpleNamespace

import numpy as np
import pytest
from onnx import TensorProto

import samegraph
from samegraph.backends.catalogue import ALL
from samegraph.cli.main import main
from samegraph.data.finding import open_dataset
from samegraph.monitoring import energy_meter
from samegraph.monitoring.nvml import open_gpu
from samegraph.progress import Progress
from tests.support.commands import BENCH, ROOT, running, wait_until
from tests.support.datasets import encoded, object_array, write_files
from tests.support.fake_nvml import GPU
from tests.support.models.networks import Network

QUICK = {"backends": "onnxruntime", "device": "cpu", "no_verify": True}


@pytest.fixture(scope="module")
def run(tmp_path_factory, fashion):
    folder = tmp_path_factory.mktemp("train")
    flags = "--model lenet --device cpu --steps 50 --eval-samples 500"
    files = {"json": "r.json", "svg": "r.svg", "csv_file": "r.csv", "train_dir": "saved"}
    paths = [f"--{flag}={folder / name}" for flag, name in files.items()]
    with redirect_stdout(StringIO()) as out:
        code = main([*flags.split(), f"--data_dir={fashion}", *paths, "--backends", *ALL])
    assert code == 0, out.getvalue()
    rows = samegraph.load_results(folder / "r.json").rows
    return SimpleNamespace(folder=folder, rows=rows, out=out.getvalue())


@pytest.fixture
def toy(tmp_path):
    """A linear classifier, and points that it can tell apart."""
    labels = np.arange(400) % 5
    points = np.eye(6)[labels] + np.random.default_rng(0).normal(0, 0.2, (400, 6))
    np.savez(tmp_path / "points.npz", x=points, y=labels)
    model = Network(6).classify().save(tmp_path / "net.onnx")
    return {"model": model, "dataset": tmp_path / "points.npz", "batch_size": 8}


def test_all_backends_learn_alike_from_the_same_batches(run):
    assert [(row.backend, row.parity.verdict) for row in run.rows] == [(x, "pass") for x in ALL]
    assert len({row.training.batches_crc for row in run.rows}) == 1
    assert np.ptp([row.training.losses[:20] for row in run.rows], axis=0).max() < 1e-3
    for row in run.rows:
        assert 0.5 < row.test_accuracy == row.test.top1 < row.test.top5
        assert row.test.samples == 500
        seconds = row.training.compute_seconds + row.training.data_seconds
        assert row.training.samples_per_second == pytest.approx(50 * 64 / seconds)
        assert row.memory.host_bytes > 0


def test_the_table_the_plot_and_the_csv_show_each_backend(run):
    picture = (run.folder / "r.svg").read_text()
    with (run.folder / "r.csv").open(newline="") as file:
        lines = list(csv.DictReader(file))
    assert max(map(len, run.out.splitlines())) <= 80
    assert "training loss" in picture
    for row, line in zip(run.rows, lines, strict=True):
        assert f"{row.label} {100 * row.test_accuracy:.2f}" in " ".join(run.out.split())
        assert f">{row.label}<" in picture
        assert float(line["test_accuracy"]) == row.test_accuracy


def test_weights_from_one_framework_evaluate_in_another_and_export(run, fashion, tmp_path):
    trained = run.rows[ALL.index("tensorflow")]
    test = open_dataset(None, fashion, Progress()).splits["test"]
    # Without the training samples, whose statistics must now come with the weights.
    np.savez(tmp_path / "test.npz", x_test=test["samples"], y_test=test["labels"])
    options = QUICK | {"dataset": tmp_path / "test.npz", "eval_samples": 500}
    path = trained.training.checkpoint
    assert main(["export", "--checkpoint", path, "--output", str(tmp_path / "net.onnx")]) == 0
    for model in ({"checkpoint": path}, {"model": tmp_path / "net.onnx"}):
        (row,) = samegraph.evaluate(**model, **options).rows
        assert row.test.loss == pytest.approx(trained.test.loss, rel=1e-5)


def test_a_checkpoint_of_another_run_is_refused_and_kept(run, fashion):
    saved = run.folder / "saved"
    before = (saved / "onnxruntime.safetensors").read_bytes()
    with pytest.raises(ValueError, match="a run with --optimizer sgd, not adam"):
        samegraph.train("lenet", data_dir=fashion, checkpoint_dir=saved, optimizer="adam", **QUICK)
    assert (saved / "onnxruntime.safetensors").read_bytes() == before


def test_a_killed_run_resumes_as_if_nothing_had_happened(toy, tmp_path):
    options = toy | {"optimizer": "adam", "steps": 1500, "eval_every": 20, "eval_samples": 0}
    flags = [f"--{name}={value}" for name, value in options.items()]
    saved = tmp_path / "saved"
    quick = "--backends=onnxruntime", "--device=cpu", "--no-verify"
    with running(*BENCH, "train", *flags, *quick, "--checkpoint-dir", saved):
        wait_until((saved / "onnxruntime.safetensors").exists)
    (resumed,) = samegraph.train(**options, **QUICK, checkpoint_dir=saved).rows
    (whole,) = samegraph.train(**options, **QUICK).rows
    assert len(resumed.training.resumed_at) == 1
    assert resumed.training.batches_crc == whole.training.batches_crc
    assert resumed.training.losses == pytest.approx(whole.training.losses, rel=1e-5)


def test_a_run_of_format_1_goes_further(toy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "tests/samples/checkpoint-format-1.safetensors", "onnxruntime.safetensors")
    options = toy | QUICK | {"model": "net.onnx", "optimizer": "adam", "eval_samples": 0}
    (row,) = samegraph.train(**options, steps=15, checkpoint_dir=".").rows
    assert (row.training.resumed_at, len(row.training.losses)) == ([10], 15)


def test_training_stops_at_its_target_and_reads_the_power(toy, nvml, monkeypatch):
    monkeypatch.setattr(energy_meter, "open_gpu", lambda _: open_gpu(GPU))
    results = samegraph.train(**toy, **QUICK, target_accuracy=0.9, eval_every=30)
    (row,) = results.rows
    *earlier, last = row.training.milestones
    assert max(each.test.top1 for each in earlier) < 0.9 <= last.test.top1
    seconds = row.training.compute_seconds + row.training.data_seconds
    assert row.training.seconds_to_target == pytest.approx(seconds)
    assert (row.energy.gpu.watts, row.energy.samples) == (pytest.approx(300), 8 * last.step)
    assert "a tenth of it is held out" in str(results)


def test_a_corrupt_image_ends_the_run_and_is_named(tmp_path, capsys):
    photos = {f"{name}/{n}.png": encoded(name) for name in ("red", "blue") for n in range(5)}
    write_files(
        tmp_path, {f"{x}/{name}": raw for x in ("train", "val") for name, raw in photos.items()}
    )
    (tmp_path / "train/red/3.png").write_bytes(b"no image")
    model = Network(3, 4, 4).classify().save(tmp_path / "net.onnx")
    flags = "--backends onnxruntime --device cpu --no-verify --batch-size 2 --eval-samples 0"
    assert main(["train", f"--model={model}", f"--data-dir={tmp_path}", *flags.split()]) == 2
    error = capsys.readouterr().err.splitlines()[-1]
    assert error == f"error: cannot read {tmp_path}/train/red/3.png: it is not an image"


def test_a_loss_that_overflows_is_no_result(toy):
    results = samegraph.train(**toy, **QUICK, learning_rate=1e6, weight_decay=1, eval_samples=0)
    assert not results.ok
    assert "the loss stopped being finite" in results.rows[0].reason
    assert results.rows[0].test_accuracy is None


def test_data_that_does_not_fit_the_model(toy, fashion):
    with pytest.raises(ValueError, match=r"fashion-mnist has 10 classes, and .*net\.onnx 5"):
        samegraph.train(**toy | {"dataset": fashion}, **QUICK)


def test_run_times_one_batch_with_the_data_sets_classes_and_the_size_asked_for(toy):
    options = {"dataset": toy["dataset"], "input_size": "6", "rounds": 1, "batch_size": 8}
    results = samegraph.benchmark("mlp_small", **options, backends="mxnet", device="cpu")
    assert results.ok
    for row in results.rows:
        assert (row.classes, row.shapes, row.dataset) == (5, {"input": [8, 6]}, "points.npz")


def test_a_network_learns_from_keras_texts(tmp_path, warm_reference):
    random = np.random.default_rng(0)
    labels = np.arange(400) % 2
    # The last word tells the class. Those before it are often outside the vocabulary.
    texts = [[*random.integers(3, 60, random.integers(4, 12)).tolist(), 1 + int(y)] for y in labels]
    np.savez(tmp_path / "imdb.npz", x=object_array(texts), y=labels)
    network = Network(6, dtype=TensorProto.INT64)
    network.add("Gather", "input", on=network.weight(30, 4))
    model = network.classify().save(tmp_path / "net.onnx")
    data = {"dataset": "imdb", "data_dir": tmp_path, "batch_size": 8}
    (row,) = samegraph.train(model, **data, **QUICK, optimizer="adam", learning_rate=0.03).rows
    assert (row.dataset, row.test.samples, row.test_accuracy) == ("imdb", 80, 1)
