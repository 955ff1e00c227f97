"""Modules that PyTorch's usual exporter refuses, and files that are not ONNX."""

from pathlib import Path

import pytest

import samegraph
from samegraph.cli.main import main

MODULES = Path(__file__).parent.parent / "support" / "models" / "unexportable_modules.py"


def test_the_older_exporter_takes_over(warm_reference):
    rows = samegraph.verify(f"{MODULES}:traceable", backends="onnxruntime", device="cpu").rows
    assert [(row.mode, row.parity.verdict) for row in rows] == [
        ("infer", "pass"),
        ("train", "pass"),
    ]
    assert rows[1].parameters == 57 + 6 + 245
    assert "body/body.1/BatchNormalization" in rows[1].parity.node_shares


def test_a_branch_on_the_data_is_not_traced_and_is_timed_on_pytorch(warm_reference):
    options = {"backends": "pytorch,onnxruntime", "device": "cpu", "rounds": 1}
    results = samegraph.benchmark(f"{MODULES}:branching", **options)
    rows = {(row.label, row.mode): row for row in results.rows}
    line = MODULES.read_text().splitlines().index("        if x.sum() > 0:") + 1
    place = f"line {line} of {MODULES.name}"
    inferring = rows["pytorch", "infer"]
    assert (inferring.parity.verdict, list(inferring.phases)) == ("skipped", ["inference"])
    assert place in inferring.parity.detail
    assert "iteration" in rows["pytorch", "train"].phases
    assert rows["onnxruntime", "infer"].status == "unsupported"
    assert place in rows["onnxruntime", "infer"].reason


@pytest.mark.parametrize(
    ("factory", "reason"), [("counting", "cannot export it"), ("noisy", "no output is stable")]
)
def test_a_module_that_cannot_be_compared_with_an_export_does_not_pass(
    warm_reference, factory, reason
):
    options = {"backends": "pytorch", "mode": "infer", "device": "cpu"}
    (row,) = samegraph.verify(f"{MODULES}:{factory}", **options).rows
    assert row.parity.verdict == "skipped"
    assert reason in row.parity.detail


@pytest.mark.parametrize(
    ("file", "content", "given", "advice"),
    [
        ("my net/saved_model.pb", b"\x08\x01", "my net", "--saved-model 'my net'"),
        ("net/saved_model.pb", b"\x08\x01", "net/saved_model.pb", "--saved-model net "),
        ("net.tflite", b"\x1c\0\0\0TFL3", "net.tflite", "--tflite net.tflite"),
        ("net.keras", b"PK\x03\x04", "net.keras", "load_model('net.keras').export("),
        ("net.h5", b"\x89HDF\r\n\x1a\n", "net.h5", "load_model('net.h5').export("),
    ],
)
def test_tensorflows_formats_are_recognised(project, capsys, file, content, given, advice):
    Path(file).parent.mkdir(exist_ok=True)
    Path(file).write_bytes(content)
    assert main(["verify", "--model", given]) == 2
    assert advice in " ".join(capsys.readouterr().err.split())
