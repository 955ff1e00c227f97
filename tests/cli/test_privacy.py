"""No file that users pass on holds their home path, host name or credentials."""

import socket
from pathlib import Path

import samegraph
from samegraph.data import downloads
from samegraph.results.files import write_json
from tests.support.models.networks import every_kind
from tests.support.projects import command, stored, succeeds
from tests.support.rows import cell, results
from tests.support.servers import PASSWORD, serving

REPORTS = "--html r.html --markdown r.md --csv r.csv"


def test_the_files_of_a_failing_run(project, planted, warm_reference, monkeypatch):
    monkeypatch.setenv("HOME", str(project))
    monkeypatch.setenv("TF_TOKEN_app", "a-terraform-token")
    model = every_kind().save(project / "net.onnx")
    backends = "--backends onnxruntime+weight-value,onnxruntime+exit --mode infer --device cpu"
    line = f"--model {model} {backends} --rounds 1 --reproducers bugs --json r.json"
    done = command(f"{line} --csv-file all.csv")
    succeeds(f"report r.json {REPORTS}")
    (readme,) = Path().glob("bugs/*/README.txt")
    for file in (*Path().glob("r.*"), Path("all.csv"), readme):
        assert str(project) not in file.read_text()
        assert "a-terraform-token" not in file.read_text()
    assert stored()["results"][0]["model"] == "~/net.onnx"
    assert Path(samegraph.load_results("r.json").rows[0].parity.reproducer, "model.onnx").exists()
    assert "real weights" in readme.read_text()
    assert "holds the model's own weights and inputs" in done.said


def test_what_messages_and_a_cluster_bring_in(project):
    private = ["/home/alice", "gpu17.corp.example", socket.gethostname(), PASSWORD, "pypi.corp"]
    text = f"{private[0]}/x on {private[1]} and {private[2]}, https://a:{PASSWORD}@pypi.corp/simple"
    rows = cell({"a": 1, "b": 2}, hosts=[private[1]])
    rows[1].status, rows[1].reason = "crashed", text
    write_json(results(rows, warnings=[text], errors=[text]), Path("r.json"))
    succeeds(f"report r.json {REPORTS}")
    assert stored()["warnings"] == ["<home>/x on host-1 and <host>, <url>"]
    for file in Path().glob("r.*"):
        assert not [word for word in private[:2] + private[3:] if word in file.read_text()]


def test_a_data_mirrors_password_is_sent_and_not_shown(project, empty_cache, monkeypatch):
    monkeypatch.setitem(downloads.SOURCES, "mnist", ("", {"mnist.npz": "md5:0"}))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serving({"/mnist.npz": b"other"}, "Authorization") as server:
        monkeypatch.setenv("SAMEGRAPH_DATA_MIRROR", server.private_url)
        done = command("train --model lenet --dataset mnist")
    assert "does not have the checksum" in done.said
    assert PASSWORD not in done.said
