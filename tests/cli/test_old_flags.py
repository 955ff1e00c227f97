"""The older suites' flags, and the CSV that they add to."""

import csv

import pytest

import samegraph
from samegraph.cli.old_flags import translated
from samegraph.errors import UsageError
from samegraph.reports.appending import append_lines
from tests.support.configs import configs_of


@pytest.mark.parametrize(
    ("old", "ours"),
    [
        ("--batch_size=32 --data_format NHWC", "run --batch-size=32 --data-format NHWC"),
        ("--model my_net.py:make_it", "run --model my_net.py:make_it"),
        ("--forward_only --use_fp16=True --xla", "run --mode infer --precision fp16 --xla"),
        ("--forward_only false --nouse_fp16 --xla=0", "run"),
        ("--num_batches 9 --num_warmup_batches 2", "run --num-batches 9 --num-warmup-batches 2"),
        (
            "--data_dir a_b --num_batches=9 --distortions",
            "train --data-dir a_b --steps=9 --augment",
        ),
        ("--data_dir d --distortions --nodistortions", "train --data-dir d"),
        ("--data_dir d --rounds 3", "run --data-dir d --rounds 3"),
        ("--num_epochs 2 --train_dir t", "train --epochs 2 --checkpoint-dir t"),
        (
            "--mnist_batch 50 --mnist_steps=20",
            "train --batch-size 50 --steps=20 --model=mnist_deep --dataset=mnist",
        ),
    ],
)
def test_what_they_become(old, ours):
    command, flags = translated(old.split(), None)
    assert " ".join([command, *flags]) == ours


def test_xla_changes_tensorflow_alone():
    (config,) = configs_of("run", model=("lenet",), backends=("mxnet,tensorflow",), xla=True)
    assert [choice.label for choice in config.backends] == ["mxnet", "tensorflow+xla"]


def test_runs_add_their_batches_to_one_table(tmp_path):
    quick = {"backends": "onnxruntime", "mode": "infer", "no_verify": True, "rounds": 2}
    path = tmp_path / "all.csv"
    path.write_text("Backend,model,note\nmxnet,lenet,mine")
    (row,) = samegraph.benchmark("mlp_small", **quick, csv_file=path, num_batches=5001).rows
    assert sum(map(len, row.phases["inference"].samples_ms)) >= 5001
    with path.open(newline="") as file:
        old, new = csv.DictReader(file)
    assert (old["Backend"], old["note"], old["median_ms"]) == ("mxnet", "mine", "")
    assert (new["Backend"], new["note"]) == ("onnxruntime", "")
    assert float(new["median_ms"]) == row.phases["inference"].median_ms


def test_a_table_keeps_the_form_that_a_spreadsheet_gave_it(tmp_path):
    (path := tmp_path / "all.csv").write_text(
        "\ufeffbackend;model;ms\r\na;b;1,5\r\n\r\n", newline=""
    )
    append_lines([{"model": "c", "backend": "d", "rank": 1, "ms": 2.5}], path)
    assert path.read_bytes().decode() == "\ufeffbackend;model;ms;rank\r\na;b;1,5;\r\nd;c;2,5;1\r\n"


@pytest.mark.parametrize("text", ["name,age\nx,1\n", "model,backend\na,b,c\n", 'model,backend\n"a'])
def test_another_table_is_left_alone(tmp_path, text):
    (path := tmp_path / "theirs.csv").write_text(text)
    with pytest.raises(UsageError, match=r"theirs\.csv"):
        append_lines([{"model": "c", "backend": "d"}], path)
    assert path.read_text() == text
