"""Inputs whose values must agree with the shapes."""

import numpy as np
import pytest

import samegraph
from samegraph.models.reference_client import ReferenceClient
from samegraph.models.user_model import UserModel
from samegraph.progress import Progress
from tests.support.configs import configs_of
from tests.support.models.networks import normal, parsed
from tests.support.projects import TIMED, assert_refused, stored, succeeds

SPEECH = """g (int64[batch, phonemes] input, int64[batch] input_lengths, float[3] scales)
    => (float[?] audio) <float[1] zero = {0}, float one = {1}> {
    longest = ReduceMax <keepdims = 0> (input_lengths)
    length = Cast <to = 1> (longest)
    slowest = ReduceMax <keepdims = 0> (scales)
    frames = Mul(length, slowest)
    start = Squeeze(zero)
    audio = Range(start, frames, one)
}"""
REPEATING = "g (float[2, 16] x, int64[2] copies) => (float[?, ?] y) { y = Tile(x, copies) }"


def test_lengths_and_scales_are_inferred_and_shown(project):
    parsed("speech.onnx", SPEECH)
    done = succeeds(f"--model speech.onnx {TIMED} --json r.json")
    assert "input 2x128" in done.said
    assert "values: input_lengths=128 scales=0.667,1,0.8" in done.said
    np.savez("audio.npz", audio=np.arange(128, dtype=np.float32))
    np.savez("text.npz", input=np.zeros((2, 128), np.int64))
    line = "--model speech.onnx --backends onnxruntime --mode infer --rounds 1 --json r.json"
    succeeds(f"{line} --inputs text.npz --input input_lengths=64,9 scales=2 --expect audio.npz")
    assert stored()["results"][0]["input_values"] == {"input_lengths": [64, 9], "scales": [2]}


@pytest.mark.parametrize(
    ("inputs", "name", "value"),
    [
        ("float[batch, 80, frames] mel, int32[batch] mel_len", "mel_len", [300, 300]),
        ("int64[batch, 12] ids, int64[batch, 1] seq_length", "seq_length", [[12], [12]]),
        ("float[1, 512] audio, int64 sr", "sr", 16000),
        ("float[1, 256] audio, int64 sr", "sr", 8000),
        ("float[1, 30] x, float[1] speed", "speed", [1]),
        ("float[1, 3, 20, 30] image, float[1, 2] im_shape", "im_shape", [[20, 30]]),
        ("int64[2, 3] ids, int64[2, 3] position_ids", "position_ids", [[0, 1, 2]] * 2),
        (
            "int64[1, 1] position_ids, float[1, 2, 7, 4] past_key_values_0_key",
            "position_ids",
            [[7]],
        ),
    ],
)
def test_every_batch_has_the_inferred_value(project, inputs, name, value):
    parsed("net.onnx", f"g ({inputs}) => (float[] y) {{ y = Cast <to = 1> ({name}) }}")
    shape = ("frames=300",) if "frames" in inputs else ()
    (config,) = configs_of("run", model=("net.onnx",), device="cpu", shape=shape)
    prepared = UserModel(
        config, ReferenceClient(config.target, None, Progress()), project
    ).prepared()
    for draw in (prepared.ref.batch, prepared.ref.other_batch):
        assert draw(prepared.graph, 5)[name].tolist() == value


def test_a_value_that_sets_the_work_is_asked_for(project):
    parsed("tile.onnx", REPEATING)
    assert_refused(f"--model tile.onnx {TIMED}", "add --input copies=VALUE")
    options = {"backends": "onnxruntime", "mode": "infer", "rounds": 1, "no_verify": True}
    results = samegraph.benchmark("tile.onnx", input={"copies": [3, 2]}, **options)
    assert "values: copies=3,2" in str(results)
    for typed, words in {
        "copies=1,2,3": "copies is 2, and 3 values were given",
        "copies=0.5": "takes int64",
        "copy=1": "has no input 'copy'",
        "batch.npz": "--inputs takes a file",
    }.items():
        assert_refused(f"--model tile.onnx {TIMED} --input {typed}", words)


def test_a_small_input_that_sets_no_work_is_drawn(project):
    text = "g (float[2, 16] x, float[2, 1] t) => (float[2, 4] y) { z = Add(x, t) y = MatMul(z, w) }"
    parsed("net.onnx", text, w=normal(16, 4))
    assert "values" not in succeeds(f"--model net.onnx {TIMED}").said
