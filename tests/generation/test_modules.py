"""`generate` on PyTorch modules, which are exported with their cache."""

import csv
from pathlib import Path

import pytest

import samegraph
from samegraph.backends.catalogue import BACKENDS
from samegraph.cli.main import main
from tests.support.planted_cache import FAULTS, with_cache_fault

pytestmark = pytest.mark.usefixtures("warm_reference")

SMALL = {"prompt_tokens": 6, "new_tokens": 3, "rounds": 1, "device": "cpu", "threads": 1}
FACTORIES = Path(__file__).parents[1] / "support/models/language_models.py"


def assert_all_pass(results):
    results.assert_ok()
    assert {row.parity.verdict for row in results.rows} == {"pass"}


def test_five_backends_generate_the_same_logits(tmp_path):
    backends = "pytorch,onnxruntime,openvino,jax,tensorflow"
    files = {"csv": tmp_path / "r.csv", "html": tmp_path / "r.html", "json": tmp_path / "r.json"}
    results = samegraph.generate("llama_small", backends=backends, batch_size=2, **SMALL, **files)
    assert_all_pass(results)
    for row in results.rows:
        assert (row.mode, row.prompt_tokens, row.new_tokens) == ("generate", 6, 3)
        assert set(row.parity.margins) == {"nodes", "prefill", "cache", "steps"}
        prefill, decode = row.phases["prefill"], row.phases["decode"]
        assert prefill.tokens_per_second == pytest.approx(2 * 6 * 1000 / prefill.median_ms)
        assert decode.tokens_per_second == pytest.approx(2 * 1000 / decode.median_ms)
    for row in results.rows[1:]:
        agreement = row.generation.agreement
        assert (agreement.baseline, agreement.tokens, agreement.top1) == ("pytorch", 8, 1)
        assert agreement.kl < 1e-9
    assert samegraph.load_results(files["json"]).rows == results.rows
    first = next(csv.DictReader(files["csv"].read_text().splitlines()))
    assert (first["phase"], first["prompt_tokens"]) == ("prefill", "6")
    assert "Tokens/s" in files["html"].read_text()


def test_faults_in_the_cache_are_caught(monkeypatch):
    for fault in FAULTS:
        monkeypatch.setitem(BACKENDS, fault, with_cache_fault(fault))
    rows = samegraph.generate("llama_small", backends=FAULTS, **SMALL).rows
    assert {row.status for row in rows} == {"mismatch"}
    assert [row.parity.part for row in rows] == ["cache", "steps", "steps", "steps"]
    assert "logits after 8 tokens" in rows[-1].reason


@pytest.mark.parametrize(("factory", "other"), [("t5", "jax"), ("mistral", "pytorch+compile")])
def test_transformers_models(factory, other):
    backends = ["pytorch", "onnxruntime", "openvino", other]
    assert_all_pass(samegraph.generate(f"{FACTORIES}:{factory}", backends=backends, **SMALL))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("lenet", "does not generate"),
        (f"{FACTORIES}:mixtral", "it is a mixture of experts"),
        (f"{FACTORIES}:bloom", "export it with `optimum-cli export onnx`"),
    ],
    ids=["lenet", "mixtral", "bloom"],
)
def test_a_model_that_cannot_generate_is_refused(capsys, model, message):
    assert main(["generate", "--model", model, "--backends", "pytorch", "--device", "cpu"]) == 2
    assert message in " ".join(capsys.readouterr().err.split())
