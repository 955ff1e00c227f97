"""The checkpoint's format, and files that are damaged or of something else."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from samegraph.errors import UsageError
from samegraph.onnx_io.from_onnx import read_at_batch
from samegraph.training.checkpoints import Checkpoint
from tests.support.models.networks import Network

SAMPLE = Path(__file__).parent.parent / "samples" / "checkpoint-format-1.safetensors"


@pytest.fixture
def graph(tmp_path):
    return read_at_batch(Network(6).classify().save(tmp_path / "net.onnx"), 2)


def test_format_1_opens_whole(graph):
    saved, stored = Checkpoint(SAMPLE), load_file(SAMPLE)
    mean, square = saved.moments(graph, ("mean", "square"))
    for name, weight in saved.weights(graph).items():
        assert np.array_equal(weight, stored.pop(name))
        assert np.array_equal(mean[name], stored.pop(f"optimizer/mean/{name}"))
        assert np.array_equal(square[name], stored.pop(f"optimizer/square/{name}"))
    assert not stored
    assert saved.metadata.settings["--optimizer"] == "adam"
    assert len(saved.metadata.training.losses) == saved.metadata.training.milestones[-1].step == 10


def test_a_plain_state_dict_will_do_if_it_fits(graph, tmp_path):
    path, weights = tmp_path / "own.safetensors", {x: graph.weights[x] for x in graph.state}
    save_file(weights, path)
    assert Checkpoint(path).weights(graph).keys() == weights.keys()
    for changed, words in [
        ({"w0": weights["w0"]}, "does not suit this model: w1"),
        (weights | {"w1": np.zeros(7, np.float32)}, "w1 is 7, and the model's is 5"),
        (weights | {"w1": np.full(5, np.nan, np.float32)}, "damaged: w1 is not finite"),
    ]:
        save_file(changed, path)
        with pytest.raises(UsageError, match=words):
            Checkpoint(path).weights(graph)


@pytest.mark.parametrize("kept", [0, 50, -1])
def test_one_that_was_cut_short_is_named(tmp_path, kept):
    (path := tmp_path / "cut.safetensors").write_bytes(SAMPLE.read_bytes()[:kept])
    with pytest.raises(UsageError, match=r"cannot read the checkpoint .*cut\.safetensors"):
        Checkpoint(path)


@pytest.mark.parametrize(
    ("metadata", "words"),
    [
        ({"format": 2}, "format 2"),
        ({"deviation": [0]}, "make no sense"),
        ({"model": "theirs.py:run"}, "--model is missing"),
        ({"model": "hf:someone/code"}, "--model is missing"),
    ],
)
def test_its_metadata_is_not_trusted(tmp_path, metadata, words):
    valid = {"format": 1, "model": "lenet", "mean": [0], "deviation": [1]}
    save_file({}, path := tmp_path / "c", {"samegraph": json.dumps(valid | metadata)})
    with pytest.raises(UsageError, match=words):
        Checkpoint(path).model()
