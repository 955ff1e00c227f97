"""Users' models through the command and the Python API, on the real frameworks."""

import json
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import samegraph
from samegraph.cli.main import main
from samegraph.graph.store import load_graph
from samegraph.models import reference_client, user_model
from samegraph.progress import Progress
from tests.support.commands import ROOT, bench
from tests.support.configs import configs_of
from tests.support.models.networks import Network, every_kind

ON_CPU = {"device": "cpu", "backends": "onnxruntime"}


def words(text):
    return " ".join(text.split())


def test_a_failure_describes_its_node_and_saves_one_that_fails_again(
    planted, tmp_path, capsys, monkeypatch
):
    path = every_kind().save(tmp_path / "net.onnx")
    before = path.read_bytes()
    flags = ["--backends", "onnxruntime+norm-epsilon", "--mode", "infer", "--device", "cpu"]
    assert main(["verify", "--model", str(path), *flags, "--reproducers", str(tmp_path / "r")]) == 1
    printed = words(capsys.readouterr().out)
    assert "forward is wrong at node norm" in printed
    assert "where 3.1e-05 is allowed" in printed
    assert "operator BatchNormalization epsilon=1e-05" in printed
    assert "input second:0: float32 2x8x8x8" in printed
    assert path.read_bytes() == before

    (folder,) = (tmp_path / "r").iterdir()
    onnx.checker.check_model(folder / "model.onnx", full_check=True)
    assert len(onnx.load(folder / "model.onnx").graph.node) == 1
    monkeypatch.chdir(folder)
    _, *command = shlex.split((folder / "README.txt").read_text().splitlines()[-1])
    assert main([*command, "--backends", "onnxruntime", "--device", "cpu", "--json", "r.json"]) == 1
    wrong, right = samegraph.load_results("r.json").rows
    assert (wrong.parity.node["op"], right.parity.verdict) == ("BatchNormalization", "pass")


def test_a_reproducer_runs_in_the_precision_that_failed(planted, tmp_path, monkeypatch):
    path = every_kind().save(tmp_path / "net.onnx")
    options = {"backends": "pytorch+norm-epsilon", "mode": "infer", "device": "cpu"}
    (row,) = samegraph.verify(path, precision="fp64", **options).rows
    monkeypatch.chdir(row.parity.reproducer)
    _, *command = shlex.split(Path("README.txt").read_text().splitlines()[-1])
    assert main([*command, "--json", "r.json"]) == 1
    (again,) = samegraph.load_results("r.json").rows
    assert (again.precision, again.device) == ("fp64", "cpu")


def test_recorded_outputs_that_differ_fail(tmp_path):
    path, x = (
        every_kind().save(tmp_path / "net.onnx"),
        np.random.default_rng(0).random((3, 3, 8, 8)),
    )
    (y,) = ReferenceEvaluator(str(path)).run(None, {"input": np.float32(x)})
    np.save(tmp_path / "x.npy", x)
    np.savez(tmp_path / "y.npz", **{"head:0": y * 1.001})
    results = samegraph.verify(
        path, inputs=tmp_path / "x.npy", expect=tmp_path / "y.npz", mode="infer", **ON_CPU
    )
    (row,) = results.rows
    assert (row.batch_size, row.status, row.parity.part) == (3, "mismatch", "expect")
    assert row.parity.error == pytest.approx(1e-3, rel=0.01)
    assert not results
    assert repr(results).startswith("<Results: onnxruntime (infer) mismatch: forward is wrong")
    with pytest.raises(AssertionError, match="differs from the outputs in --expect"):
        results.assert_ok()


BRANCHING = """
    <ir_version: 10, opset_import: ["": 20]>
    net (float[N, 3] x, bool flag) => (float[N, 3] y) {
        q, scale, zero = DynamicQuantizeLinear(x)
        coarse = DequantizeLinear(q, scale, zero)
        y = If(flag) <
            then_branch = yes () => (float[N, 3] a) { a = Neg(coarse) },
            else_branch = no () => (float[N, 3] b) { b = Abs(coarse) }>
    }
"""


def test_a_quantised_file_with_a_branch_is_verified_in_parts(tmp_path, capsys):
    onnx.save(onnx.parser.parse_model(BRANCHING), tmp_path / "net.onnx")
    flags = ["--model", str(tmp_path / "net.onnx"), "--device", "cpu", "--backends", "onnxruntime"]
    assert main(["verify", *flags]) == 0
    assert "Compared with ONNX Runtime and ONNX's reference evaluator: If(y)." in words(
        capsys.readouterr().out
    )
    engine, converter = samegraph.benchmark(
        tmp_path / "net.onnx",
        input={"flag": True},
        backends="onnxruntime,mxnet",
        rounds=1,
        no_verify=True,
        device="cpu",
    ).rows
    assert (engine.status, engine.parity.verdict, [*engine.phases]) == (
        "ok",
        "skipped",
        ["inference"],
    )
    assert converter.status == "unsupported"
    assert "control flow in a quantised" in converter.reason


def test_an_operator_that_nobody_knows_is_unsupported(tmp_path):
    text = """<ir_version: 10, opset_import: ["": 20, "own": 1]>
        net (float[2] x) => (float[2] y) { y = own.Magic(x) }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "net.onnx")
    (row,) = samegraph.benchmark(tmp_path / "net.onnx", no_verify=True, **ON_CPU).rows
    assert row.status == "unsupported"
    assert "Magic" in row.reason


def test_a_model_over_two_gigabytes_runs(tmp_path):
    """The table is a sparse file of zeros, so it takes no room."""
    text = """<ir_version: 10, opset_import: ["": 20]>
        net (int64[2] x) => (float[2, 1024] y) { y = Gather(table, x) }"""
    model = onnx.parser.parse_model(text)
    table = model.graph.initializer.add(name="table", data_type=1, dims=[2**19 + 1, 1024])
    table.data_location = onnx.TensorProto.EXTERNAL
    table.external_data.add(key="location", value="table.bin")
    (tmp_path / "net.onnx").write_bytes(model.SerializeToString())
    with (tmp_path / "table.bin").open("wb") as file:
        file.truncate(2**31 + 4096)
    settings = {"mode": "infer", "rounds": 1, "no_verify": True}
    (row,) = samegraph.benchmark(tmp_path / "net.onnx", **settings, **ON_CPU).rows
    assert (row.status, row.parameters) == ("ok", 2**29 + 1024)


@pytest.mark.parametrize(("axis", "is_smaller"), [(1, True), (0, False)])
def test_a_smaller_batch_serves_only_where_samples_stay_apart(
    lab, tmp_path, monkeypatch, axis, is_smaller
):
    monkeypatch.setattr(user_model, "MANY_ACTIVATIONS", 0)
    monkeypatch.setattr(
        reference_client, "start_reference", lambda *_: SimpleNamespace(worker=lab.reference())
    )
    path = Network(4).add("Softmax", axis=axis).classify().save(tmp_path / "net.onnx")
    (config,) = configs_of("verify", model=(str(path),), batch_size=(6,))
    worker = reference_client.ReferenceClient(config.target, None, Progress())
    graph, _ = user_model.UserModel(config, worker, tmp_path).prepared().for_reference
    assert load_graph(graph).types["input"].shape == (2 if is_smaller else 6, 4)


PROJECT = """
import numpy as np
import torch
from torch import nn

from data import WORDS
from zoo import Reader


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.reader, self.picture = Reader(WORDS), nn.Conv2d(3, 4, 3, bias=False)
        self.norm, self.drop, self.head = nn.BatchNorm2d(4), nn.Dropout(0.1), nn.Linear(24, 3)
        self.frozen, self.noise = nn.Linear(4, 4), torch.tensor(np.random.randn(4)).float()

    def forward(self, tokens, image, scale=1.0):
        image -= 0.5
        with torch.no_grad():
            image = self.frozen(image) + self.noise
        seen = self.norm(self.picture(image)).view(len(image), -1)
        joined = torch.cat([self.reader(tokens), seen], 1)
        return {"tags": self.head(self.drop(joined)) * scale, "best": joined.argmax(1)}


def build():
    return Tagger(), (torch.zeros(2, 5, dtype=torch.int64), torch.randn(2, 3, 4, 4), 0.3)
"""
READER = """
from torch import nn


class Reader(nn.Module):
    def __init__(self, words):
        super().__init__()
        self.table, self.lstm = nn.Embedding(words, 6), nn.LSTM(6, 8, batch_first=True)
        self.gru = nn.GRU(8, 4, batch_first=True, bidirectional=True)

    def forward(self, tokens):
        return self.gru(self.lstm(self.table(tokens))[0])[0][:, -1]
"""


def test_a_factory_in_a_project_with_its_own_data_and_zoo(tmp_path):
    for name, text in {"net": PROJECT, "zoo": READER, "data": "WORDS = 9"}.items():
        (tmp_path / f"{name}.py").write_text(text)
    model = f"{tmp_path / 'net.py'}:build"
    results = samegraph.verify(
        model, backends="pytorch", device="cpu", batch_size=3, shape={"tokens": (3, 7)}
    )
    results.assert_ok()
    assert [row.mode for row in results.rows] == ["infer", "train"]
    assert results.rows[0].shapes == {"tokens": [3, 7], "image": [3, 3, 4, 4]}
    assert "loss: softmax cross-entropy" in str(results)


def test_a_factory_that_fails_is_bad_input(tmp_path, capsys):
    (tmp_path / "net.py").write_text("def build():\n    return [1]\n")
    assert main(["export", "--model", f"{tmp_path}/net.py:build", "--output", f"{tmp_path}/o"]) == 2
    assert "build must give an nn.Module" in capsys.readouterr().err


SCRIPT = """
import json, sys, torch, samegraph

from own import Own

Own.forward = lambda self, x: torch.nn.Linear.forward(self, x).tanh()  # unlike the file
module = Own(4, 3)
before = module.weight.clone()
options = {"backends": "onnxruntime", "device": "cpu", "mode": "train"}
results = samegraph.verify(module, torch.randn(5, 4), **options)
assert results, str(results)
assert module.training and module.weight.grad is None and torch.equal(module.weight, before)
print(json.dumps([(row.model, row.batch_size, row.parameters) for row in results.rows]))
"""


def test_a_module_from_python(lab, tmp_path):
    """In a Python that has PyTorch, with this one's packages behind its own."""
    python = lab.worker("pytorch", "infer").rpc().interpreter()
    own = [folder for folder in sys.path if Path(folder).name == "site-packages"]
    (tmp_path / "own.py").write_text("import torch\nclass Own(torch.nn.Linear): forward = None")
    script = f"import sys; sys.path += {[str(ROOT), str(tmp_path), *own]}\n{SCRIPT}"
    done = bench("-c", script, command=[python])
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [["Own", 5, 15]]


def test_attention_with_a_trained_bias_is_exported(warm_reference):
    options = {"backends": "onnxruntime", "mode": "infer", "device": "cpu"}
    samegraph.verify("timm:test_vit_relpos", **options).assert_ok()
