"""Flags, and the commands that need no framework."""

import sys

import pytest

import samegraph
from samegraph.cli.main import main
from samegraph.study.backend_selection import choose_backends
from tests.support.commands import bench


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "--model"),
        ("--model googlnet", "did you mean 'googlenet'?"),
        ("--model lenet --backends tensorflo", "did you mean 'tensorflow'?"),
        ("--model lenet --backends ,", "names no backend"),
        ("--model lenet --backends pytorch@", "a version is two or three numbers"),
        ("--model lenet --backends pytorch@latest", "a version is two or three numbers"),
        ("--model lenet --backends pytorch@2.9;x", "a version is two or three numbers"),
        ("--model lenet --backends pytorch@1.13", "the oldest that works is 2.4"),
        ("--model lenet --backends pytorh@2.9", "did you mean 'pytorch'?"),
        ("--model lenet --backends mxnet@1.8", "mxnet runs only at its pinned release"),
        ("install --backends caffe --device cuda", "does not run on cuda"),
        ("--model lenet --batch-size 0", "--batch-size must be"),
        ("--model lenet --batch-size four", "--batch-size: takes whole numbers"),
        ("--model lenet --bach-size 4", "did you mean --batch-size?"),
        ("--model lenet --device tpu", "unknown device 'tpu'"),
        ("--model lenet --device GPU:99", "no device GPU:99"),
        ("--model lenet --device cuda:x", "bad device"),
        ("--model lenet --device cuda:99", "no device cuda:99"),
        ("--model lenet --mode both", "unknown mode"),
        ("--model lenet --optimizer adan", "did you mean 'adam'?"),
        ("--model lenet --precision int3", "unknown precision"),
        ("--model lenet --threads -1", "--threads must be"),
        ("--model lenet --rounds 0", "--rounds must be"),
        ("--model lenet --seed -1", "--seed must be"),
        ("--model lenet --timeout nan", "--timeout must be"),
        ("--model lenet --weight-decay inf", "--weight-decay must be"),
        ("--model lenet --no-verify --reverify", "contradict"),
        ("--model lenet --json missing/r.json", "does not exist"),
        ("--model lenet --json .", "not a regular file"),
        ("--model lenet --json r --csv ./r", "the same file"),
        ("--model lenet --python mxnet", "NAME=PATH"),
        ("--model lenet --python mxnet=missing/python", "not an executable"),
        ("--model lenet --python mxnet=~nobody9/python", "not an executable"),
        ("--model lenet --python mxnet=true", "not Python 3.11 or newer"),
        ("--model lenet --seed 1 extra", "unexpected argument 'extra'"),
        ("verfy --model lenet", "did you mean 'verify'?"),
        ("verify --model lenet --rounds 3", "unknown flag --rounds"),
        ("export --model lenet", "--output"),
        ("--model lenet --batch-size 1,0", "--batch-size must be"),
        ("--model lenet,vgg", "unknown model 'vgg'"),
        ("--model lenet --shape a=1,2 b=1,2,3", "equally long"),
        ("--model lenet --resume", "--resume needs --json"),
        ("--model lenet --memory-limit 4", "a size such as 4GB"),
        ("--model lenet --max-batch --batch-size 1,2", "a single --batch-size"),
        ("--model lenet --duration 0", "--duration must be"),
        ("--study missing.toml", "cannot read"),
        ("latency --model lenet --mode train", "unknown flag --mode"),
        ("latency --model lenet --scenario sever", "did you mean 'server'?"),
        ("latency --model lenet --scenario server", "needs --latency-bound"),
        ("latency --model lenet --scenario offline --latency-bound 5", "has no --latency-bound"),
        ("latency --model lenet --latency-bound 5 --no-verify", "only what is verified"),
        ("latency --model lenet --scenario single-stream --batch-size 2", "one sample at a time"),
        ("--model lenet --input-size 28y", "--input-size takes"),
        ("--model lenet --input-size 1x1x1x1", "more axes than a sample"),
        ("--model lenet --pretrained", "no library has weights for lenet"),
        ("--model vae --num-classes 3", "does not classify"),
        ("--model lenet --use_fp16=maybe", "takes true or false"),
        ("--model lenet --forward_only --mode train", "give one of them"),
        ("--model lenet --xla --backends mxnet", "--xla is for tensorflow"),
        ("--batch_size=256 --mnist_batch=128", "make it two runs"),
        ("--model lenet --clip-norm 0", "--clip-norm must be"),
        ("train --model lenet", "--dataset or --data-dir is missing"),
        ("train --model lenet --dataset mnsit", "did you mean 'mnist'?"),
        ("train --model lenet --data-dir missing", "there is no data at 'missing'"),
        ("train --model lenet --data-dir . --epochs 1 --steps 1", "not both"),
        ("train --model lenet --data-dir . --target-accuracy 88", "such as 0.88"),
        ("train --model lenet --data-dir . --lr-schedule cos", "unknown schedule"),
        ("train --model lenet,alexnet --data-dir . --checkpoint-dir c", "this is a sweep"),
        ("evaluate --data-dir . --checkpoint missing", "no checkpoint file"),
        ("report", "required"),
        ("report missing.json", "cannot read"),
        ("compare a.json", "required"),
        ("compare a.json b.json --threshold 0.1", "write 10% or 0.1%"),
        ("list modles", "did you mean 'models'?"),
    ],
)
def test_bad_usage_is_one_line_and_starts_nothing(
    arguments, message, capsys, empty_cache, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    assert main(arguments.split()) == 2
    out, err = capsys.readouterr()
    (line,) = err.splitlines()
    assert line.startswith("error: ")
    assert message in line
    assert not out
    assert not empty_cache.exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rounds": 0}, "--rounds must be"),
        ({"rounds": 2.5}, "rounds takes a whole number"),
        ({"seed": None}, "seed takes a whole number"),
        ({"timeout": "5"}, "timeout takes a number"),
        ({"backends": 3}, "backends takes"),
        ({"round": 3}, "unknown option 'round'"),
    ],
)
def test_the_api_raises_value_errors(options, message):
    with pytest.raises(ValueError, match=message):
        samegraph.benchmark("lenet", **options)


def test_all_adds_only_the_backends_that_are_not_named():
    assert [(c.label, c.named) for c in choose_backends(("MXNet, all", "mxnet"))] == [
        ("mxnet", True),
        ("pytorch", False),
        ("tensorflow", False),
        ("onnxruntime", False),
        ("mxnet#2", True),
    ]


@pytest.mark.parametrize(
    ("what", "words"),
    [("models", "6,998,552"), ("backends", "onnxruntime-training"), ("devices", "cpu")],
)
def test_list(what, words, capsys):
    assert main(["list", what]) == 0
    out = capsys.readouterr().out
    assert words in out
    assert max(map(len, out.splitlines())) <= 80


@pytest.mark.parametrize("arguments", ["--help", "list models"])
def test_quick_commands_import_nothing_heavy(arguments):
    done = bench(*arguments.split(), command=[sys.executable, "-X", "importtime", "bench.py"])
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert "samegraph.cli.main" in imported
    assert not imported & {"numpy", "rich", "onnx", "torch", "rattler"}
