"""`compare`, `evaluate`, `profile` and `--precision int8` with quantised files."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import samegraph
from samegraph.onnx_io.file import quantised_product_count
from tests.support.models.networks import Network, normal
from tests.support.models.quantised import with_ruined_scale
from tests.support.projects import (
    SAMPLES,
    assert_refused,
    command,
    save_points,
    save_with_external_data,
    stored,
    succeeds,
    two_layers,
)

pytestmark = pytest.mark.usefixtures("project", "warm_reference")
QUICKLY = "--device cpu --threads 1 --time-limit 20 --threshold 10000%"
TIMED = "--device cpu --threads 1 --mode infer --rounds 1"


def test_several_candidates_in_one_run(lab, copies):
    np.savez("in.npz", input=normal(16, 3, 12, 12, seed=3))
    with_ruined_scale(copies["cnn-qdq"], "ruined.onnx", "third", 8, of_weights=True)
    files = f"{copies['cnn']} {copies['cnn-qdq']} {copies['cnn-fp16']} ruined.onnx"
    flags = "--inputs in.npz --error-budget 20% --json r.json --html r.html"
    done = command(f"compare {files} {QUICKLY} {flags}")
    assert done.code == 1, done.said
    int8, half, ruined = samegraph.load_results("r.json").comparison.candidates
    assert [x.budget[0].verdict for x in (int8, half, ruined)] == ["within", "within", "exceeded"]
    assert not int8.failures + half.failures + ruined.failures
    assert (int8.samples, int8.sample_source) == (16, "in.npz")
    assert half.file_bytes.new == copies["cnn-fp16"].stat().st_size
    assert ruined.worst_layers[0].node == "third"
    # The figures are those of the engine's own outputs, and of ONNX Runtime's debugger.
    tools, samples = lab.quantiser(), str(Path("in.npz").resolve())
    outputs = []
    for name in ("cnn", "cnn-qdq"):
        tools.run(str(copies[name]), samples, str(Path("out.npz").resolve()))
        outputs.append(np.load("out.npz")["head:0"])
    error = np.linalg.norm(outputs[1] - outputs[0]) / np.linalg.norm(outputs[0])
    change = int8.outputs["head:0"]
    assert change.relative_error == pytest.approx(error, rel=0.1)
    assert change.intervals["relative_error"][0] < error < change.intervals["relative_error"][1]
    theirs = tools.debugger_sqnr(str(copies["cnn"]), str(copies["cnn-qdq"]), samples)
    ours = {x.output: x.cumulative_sqnr_db for x in int8.worst_layers if x.output in theirs}
    assert len(ours) >= 5
    assert ours == pytest.approx({name: theirs[name] for name in ours}, abs=0.2)
    assert "Speed against error" in Path("r.html").read_text()
    assert "ruined.onnx: " in succeeds("report r.json").said


def save_tokenizer(path):
    vocabulary = {"[PAD]": 0, "[UNK]": 1, "a": 2, "naïve": 3, "cat": 4, "sat": 5}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "[UNK]"}
    Path(path).write_text(json.dumps({"pre_tokenizer": {"type": "Whitespace"}, "model": model}))


def test_texts_as_inputs(copies):
    Path("net.onnx").write_bytes(copies["encoder"].read_bytes())
    Path("texts.txt").write_text("a naïve cat\r\n\r\nsat\r\na dog", "utf-8-sig")
    line = f"compare net.onnx {copies['encoder-dynamic']} {QUICKLY} --inputs texts.txt"
    assert_refused(line, "texts need a tokenizer.json")
    save_tokenizer("tokenizer.json")
    done = succeeds(f"{line} --json r.json")
    assert "compared on 3 samples of texts.txt" in done.said
    comparison = stored()["comparison"]
    change = comparison["outputs"]["hidden"]
    assert 0.99 < change["cosine"] < 1
    # Like the outputs, the layers are compared without the padding.
    (last,) = (layer for layer in comparison["worst_layers"] if layer["output"] == "hidden")
    assert 10 ** (-last["cumulative_sqnr_db"] / 20) == pytest.approx(change["relative_error"], 0.01)


def test_an_int8_model_is_made_from_random_inputs_and_kept(copies):
    flags = f"--precision fp32,int8 --save-int8 int8.onnx --json r.json {QUICKLY}"
    done = succeeds(f"compare {copies['cnn']} {copies['cnn']} {flags}")
    assert Path("int8.onnx").stat().st_size == stored()["comparison"]["file_bytes"]["new"]
    assert "32 random samples" in done.said
    assert "calibrated on random inputs" in done.said


def test_a_hybrid_with_external_data_is_quantised_whole_and_compared_on_unseen_samples():
    network = Network(3, 8, 8).conv(8, 3, 3, 3).add("Relu").conv(8, 8, 3, 3)
    network.add("MatMul", network.last).classify()
    save_with_external_data(network, "net.onnx")
    np.savez("in.npz", input=normal(80, 3, 8, 8))
    flags = "--precision fp32,int8 --inputs in.npz --json r.json"
    succeeds(f"compare net.onnx net.onnx {flags} {QUICKLY} --save-int8 int8.onnx")
    assert stored()["comparison"]["samples"] == 40
    assert quantised_product_count(onnx.load("int8.onnx")) == 4
    succeeds(f"--model net.onnx {flags} --backends onnxruntime {TIMED} --no-verify")
    assert [row.batch_size for row in samegraph.load_results("r.json").rows] == [8, 8]


def test_a_simulation_in_floats_is_not_timed(copies):
    backends = "onnxruntime,onnxruntime:optimization=off"
    done = command(f"--model {copies['cnn-qdq']} --backends {backends} {TIMED} --json r.json")
    fused, simulated = samegraph.load_results("r.json").rows
    assert (fused.status, simulated.status) == ("ok", "unsupported")
    assert "kernels for 0 of the file's 4 quantised" in simulated.reason
    assert not simulated.phases
    assert "batch 2, int8" in done.said


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_a_profile_maps_integer_kernels_to_nodes(copies, backend):
    flags = f"--backends {backend} {TIMED} --batch-size 64 --json r.json"
    succeeds(f"profile --model {copies['cnn-qdq']} {flags}")
    kernels = samegraph.load_results("r.json").rows[0].profile.kernels
    main_nodes = {kernel.nodes[0]: kernel.op for kernel in kernels if kernel.nodes}
    assert [main_nodes[name] for name in ("first", "sum", "head")] == ["Conv", "Add", "Gemm"]
    assert main_nodes.get("input_QuantizeLinear", "QuantizeLinear") == "QuantizeLinear"


def test_evaluate_gives_the_accuracy_of_an_int8_model():
    save_points()
    two_layers().save("net.onnx")
    on_points = "--dataset points.npz --device cpu --threads 1 --backends onnxruntime"
    succeeds(f"train --model net.onnx {on_points} --checkpoint-dir runs --json trained.json")
    succeeds("export --model net.onnx --checkpoint runs/onnxruntime.safetensors --output good.onnx")
    succeeds(f"evaluate --model good.onnx --precision fp32,int8 {on_points} --json r.json")
    full, quantised = samegraph.load_results("r.json").rows
    assert (quantised.precision, quantised.parity.verdict) == ("int8", "pass")
    assert full.test_accuracy > 0.6
    assert quantised.test_accuracy == pytest.approx(full.test_accuracy, abs=0.06)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("compare {cnn} {cnn} --error-budget 5", "takes each limit once"),
        ("compare {cnn} {cnn} --error-budget psnr=40", "figure of --error-budget"),
        ("compare {cnn} {cnn} --error-budget 1% --mode train", "needs the outputs of --mode infer"),
        ("compare {cnn} {cnn} --precision fp32,int8,int8", "one for each model"),
        ("compare {cnn} {cnn} --save-int8 int8.onnx", "needs one int8 model"),
        ("compare {cnn} {cnn} --precision fp32,int8 --save-int8 {cnn}", "one of the files to read"),
        ("--model {cnn-qdq} --precision int8", "takes a float32 model"),
        ("--model {cnn} --precision int8 --mode train", "int8"),
    ],
)
def test_bad_usage(copies, line, words):
    assert_refused(line.format_map(copies), words)


def test_a_stored_comparison_opens():
    comparison = samegraph.load_results(SAMPLES / "results-format-1-comparison.json").comparison
    assert [x.worst_layers[0].node for x in comparison.candidates][-1] == "third"
