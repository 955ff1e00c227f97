"""The `compare` command: on result files, on two models, and on a model at a git revision."""

import math
import re
import subprocess
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx
import pytest

import samegraph
from samegraph.comparison.inputs import input_mismatch, shared_inputs
from samegraph.comparison.outputs import OutputPair, compare_outputs
from samegraph.comparison.revisions import model_at_revision
from samegraph.comparison.speed import is_settled, verdict_of
from samegraph.config.settings import Target
from samegraph.files.cache import new_log_folder
from samegraph.graph.model import Graph, TensorType
from samegraph.graph.store import load_arrays
from samegraph.ipc.launcher import Launcher
from samegraph.models.reference_client import ReferenceClient
from samegraph.progress import Progress
from samegraph.results.files import write_json
from samegraph.stats.drift import ratio_across_runs
from samegraph.stats.intervals import Estimate
from tests.support.models.stacks import save_stack
from tests.support.projects import SAMPLES, assert_refused, command, files_here, stored, succeeds
from tests.support.rows import cell, results

pytestmark = pytest.mark.usefixtures("project")
QUICKLY = "--device cpu --threads 1 --time-limit 5"


def compared(old, new, flags=""):
    write_json(old, Path("old.json"))
    write_json(new, Path("new.json"))
    return command(f"compare old.json new.json {flags}")


@pytest.mark.parametrize(
    ("ratio", "interval", "verdict", "may_stop"),
    [
        (1.10, [1.06, 1.14], "slower", True),
        (1.10, [1.04, 1.16], "undecided", False),
        (1.00, [0.90, 1.10], "undecided", False),
        (1.03, [1.02, 1.04], "within", True),
        (0.97, [0.96, 0.98], "within", True),
        (0.97, [0.93, 0.99], "within", False),
        (0.90, [0.80, 1.01], "within", False),
        (0.90, [0.82, 0.99], "faster", True),
        (3.00, None, "undecided", False),
    ],
)
def test_verdicts_at_five_percent(ratio, interval, verdict, may_stop):
    assert verdict_of(Estimate(ratio, interval), 0.05) == verdict
    assert is_settled(Estimate(ratio, interval), 0.05) == may_stop


@pytest.mark.parametrize(
    ("ms", "yardstick", "flags", "verdict", "code"),
    [
        (10, 10, "", "within", 0),
        (13, 10, "", "slower", 1),
        (13, 10, "--threshold 40%", "within", 0),
        (7, 10, "", "faster", 0),
        (13, 13, "", "undecided", 3),  # the whole machine slowed down
        (20, 13, "", "slower", 1),
        (10, 7, "", "undecided", 0),
        (11.2, None, "", "undecided", 3),
        (14, None, "", "slower", 1),
    ],
)
def test_result_files(ms, yardstick, flags, verdict, code):
    runs = results(cell({"b": 10})), results(cell({"b": ms}, yardstick=yardstick, seed=1))
    done = compared(*runs, f"{flags} --json r.json")
    (change,) = stored()["comparison"]["speed"]
    assert (done.code, change["verdict"]) == (code, verdict)
    assert (change["backend"], change["phase"]) == ("b", "inference")
    assert change["ratio"] == pytest.approx(ms / 10, rel=0.02)
    assert re.search(rf"^  b .* {verdict}$", done.out, re.M)
    assert samegraph.load_results("r.json").ok == (code == 0)


@pytest.mark.parametrize(
    ("new", "words", "code"),
    [
        (results(cell({"b": 10}, graph="sha256:1")), "The graphs of toy differ", 0),
        (results(cell({"b": 10}), cpu="Another"), "The machines differ: CPU A CPU, not Another", 0),
        (results(cell({"b": 10, "c": 5})), "Only in the new run: toy", 0),
        (results(cell({"b": 10}, model="v2")), "model is toy, and the new run's is v2", 0),
        (results(cell({"b": 10}, status="mismatch", reason="why")), "is now mismatch: why", 1),
        (results(cell({"b": 10}) + cell({"c": 5}, status="crashed")), "c (infer) is crashed", 1),
        (results(cell({"b": 10}), interrupted=True), "did not finish", 1),
        (results(cell({"b": 10}, batch_size=8)), "Nothing could be compared", 1),
        (results(cell({"b": 99}, rounds=5)), "too few rounds", 3),
    ],
)
def test_what_else_differs_between_result_files(new, words, code):
    done = compared(results(cell({"b": 10})), new)
    assert done.code == code
    assert words in done.said


def test_a_vanished_row_fails_even_beside_an_undecided_one():
    done = compared(results(cell({"b": 10, "c": 5})), results(cell({"b": 13}, yardstick=13)))
    assert done.code == 1
    assert "Missing from the new run: toy, batch 4, threads 2, c (infer)." in done.said


def test_a_wrong_result_fails_whatever_the_old_run_gave():
    old, new = (results(cell({"b": 10, "c": 5})) for _ in range(2))
    old.rows[1].status, old.rows[1].reason = "unsupported", "no such operator"
    new.rows[1].status, new.rows[1].reason = "mismatch", "forward is wrong"
    done = compared(old, new)
    assert done.code == 1
    assert "c (infer) is mismatch: forward is wrong" in done.said


def test_files_with_several_models_are_matched_by_name():
    old = results(cell({"b": 10}, model="x") + cell({"b": 50}, model="y"))
    new = results(cell({"b": 100}, model="y") + cell({"b": 10}, model="x"))
    assert compared(old, new, "--json r.json").code == 1
    found = {x["settings"]: x["verdict"] for x in stored()["comparison"]["speed"]}
    assert found == {"x": "within", "y": "slower"}


def test_the_smallest_slowdown_that_files_could_prove():
    def run(ms):
        return results(cell({"b": ms}, noise=0, yardstick=None))

    # The threshold of 10%, times the 15% that is allowed for unmeasured drift.
    assert "could have proved is 27%" in compared(run(10), run(10)).said
    assert [compared(run(10), run(ms)).code for ms in (12.6, 12.7)] == [3, 1]


def test_a_slow_spell_that_spares_one_round_is_no_slowdown():
    steady = [10.0] * 12
    ratio = ratio_across_runs([[14.0]] * 11 + [[10.0]], [[10.0]] * 12, (steady, steady))
    assert ratio.interval == pytest.approx([1 / 1.02, 1.4 * 1.02])


def test_the_hosts_drift_probe_does_not_vouch_for_a_gpu():
    runs = [results(cell({"b": ms}, device="cuda:0")) for ms in (10, 12)]
    assert compared(*runs).code == 3


def test_markdown_keeps_names_as_text_and_no_file_has_the_home_folder(project, monkeypatch):
    monkeypatch.setenv("HOME", str(project))
    name = f"{project}/a|<b>[c](d)@e.onnx"
    write_json(results(cell({"b": 10, "c": 1}, model=name)), Path("old.json"))
    write_json(results(cell({"b": 20}, model=name)), Path("new.json"))
    for _ in range(2):  # the second run replaces the files of the first
        line = f"compare {project}/old.json {project}/new.json --markdown r.md --json r.json"
        assert command(line).code == 1
    text = Path("r.md").read_text()
    assert text.splitlines()[2].startswith("**Slower: b inference (+")
    assert r"\~/a\|\<b\>\[c\](d)\@e.onnx" in text
    assert str(project) not in text + Path("r.json").read_text()
    assert stored()["comparison"]["old"] == "~/old.json"


def test_files_of_an_earlier_release():
    sample = SAMPLES / "results-format-1.json"
    assert samegraph.load_results(sample).comparison is None
    found = samegraph.compare(sample, sample, threshold="5%")
    assert {change.ratio for change in found.comparison.speed} == {1}
    assert "95% interval" in str(found)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("old.json a.onnx", "two result files or two models, and only old.json"),
        ("old.json old.json --backends pytorch", "--backends is for comparing two models"),
        ("old.json old.json --json old.json", "one of the files to read"),
        ("old.json gone.json", "cannot read gone.json"),
        ("a.onnx gone.onnx", "the new model: there is no file gone.onnx"),
        ("a.onnx a.onnx --batch-size 1,8", "takes one --batch-size"),
        ("a.onnx a.onnx --json a.onnx", "one of the files to read"),
        ("a.onnx a.onnx --time-limit 0", "--time-limit must be above 0"),
        ("a.onnx a.onnx --threshold fast", "--threshold takes a percentage"),
    ],
)
def test_bad_usage(line, words):
    write_json(results(cell({"b": 10})), Path("old.json"))
    save_stack("a.onnx", 1, channels=2)
    assert_refused(f"compare {line}", words)


def changes_between(old, new):
    return compare_outputs([OutputPair(old, new, size=2, count=2)])


def test_the_change_in_outputs():
    old = {"logits": np.log([[0.8, 0.2], [0.4, 0.6]]), "embedding": np.array([[3.0, 4.0]])}
    new = {"logits": np.log([[0.8, 0.2], [0.6, 0.4]]) + 7, "embedding": np.array([[4.0, 3.0]])}
    changes, notes = changes_between(old, new)
    assert notes == []
    assert changes["logits"].top1_agreement == 0.5
    assert changes["logits"].kl == pytest.approx(0.2 * math.log(1.5) / 2)
    wanted = {"cosine": 0.96, "relative_error": 2**0.5 / 5, "top1_agreement": None, "kl": None}
    assert {name: getattr(changes["embedding"], name) for name in wanted} == pytest.approx(wanted)
    probabilities = ({"y": np.exp(x)} for x in (old["logits"], new["logits"] - 7))
    assert changes_between(*probabilities)[0]["y"].kl == pytest.approx(changes["logits"].kl)


def test_outputs_that_do_not_match():
    old = {"same": np.zeros(2), "grown": np.ones((2, 3)), "gone": np.ones(1)}
    changes, notes = changes_between(old, {"same": np.ones(2), "grown": np.ones((2, 4))})
    assert [(k, x.cosine, x.relative_error) for k, x in changes.items()] == [("same", None, None)]
    assert notes == [
        "The output grown is not compared: its shape went from 2x3 to 2x4.",
        "Outputs that only the old model has: gone.",
    ]


def test_both_models_get_the_same_inputs():
    def taking(ranges, **types):
        return Graph((), types, tuple(types), (), ranges=ranges)

    old = taking({"ids": 100}, ids=TensorType((2,), "int64"), x=TensorType((1,)))
    new = taking({"tokens": 50}, x=TensorType((1,)), tokens=TensorType((2,), "int32"))
    assert input_mismatch(old, new) is None
    before, after = shared_inputs({"ids": np.array([7, 99]), "x": np.array([0.5])}, old, new)
    assert before["ids"].tolist() == after["tokens"].tolist() == [7, 49]
    assert (after["tokens"].dtype, after["x"].tolist()) == (np.int32, [0.5])
    assert input_mismatch(old, taking({}, x=TensorType((3,)))).endswith("new one x (float32 3)")


def test_token_types_that_only_one_model_takes_are_zeros():
    types = dict.fromkeys(("input_ids", "token_type_ids"), TensorType((2,), "int64"))
    short, long = (Graph((), types, tuple(types)[:count], ()) for count in (1, 2))
    assert input_mismatch(short, long) is input_mismatch(long, short) is None
    batch = dict.fromkeys(types, np.array([1, 1]))
    for arrays in (shared_inputs(batch, long, short)[0], shared_inputs(batch, short, long)[1]):
        assert [x.tolist() for x in arrays.values()] == [[1, 1], [0, 0]]


def test_a_model_with_sixteen_times_the_work_is_slower(warm_reference):
    save_stack("old.onnx", 1, channels=32)
    save_stack("new.onnx", 16, channels=32, batch=3, names=("pixels", "Scores"))
    done = command(f"compare old.onnx new.onnx {QUICKLY} --json r.json --markdown r.md")
    assert done.code == 1, done.said
    found = samegraph.load_results("r.json")
    comparison, (old, new) = found.comparison, found.rows
    (change,) = comparison.speed
    assert (change.backend, change.phase, change.verdict) == ("onnxruntime", "inference", "slower")
    assert (comparison.parameters.old, comparison.parameters.new) == (9216, 16 * 9216)
    assert comparison.flops.new == 16 * comparison.flops.old == 16 * 2 * 9216 * 3 * 28 * 28
    assert list(comparison.memory_bytes) == ["onnxruntime"]
    assert comparison.outputs["Scores"].kl > 0
    assert [(x.model, x.batch_size, x.parity.verdict) for x in (old, new)] == [
        ("old.onnx", 3, "pass"),
        ("new.onnx", 3, "pass"),
    ]
    assert len(old.phases["inference"].samples_ms) == len(new.phases["inference"].samples_ms)
    assert "output logits is paired with the new one's Scores" in done.said
    assert "| Parameters | 9,216 | 147,456 | +1500.0% |" in Path("r.md").read_text()
    assert "new.onnx: 147,456 parameters" in succeeds("report r.json").said


def test_a_backend_that_fails_parity_fails_the_comparison(warm_reference, planted):
    save_stack("old.onnx", 2, channels=4, side=6)
    backends = "--backends onnxruntime+weight-value,onnxruntime"
    done = command(f"compare old.onnx old.onnx {backends} {QUICKLY} --threshold 900% --json r.json")
    comparison = stored()["comparison"]
    assert done.code == 1
    assert "The new model on onnxruntime+weight-value: mismatch" in comparison["failures"][1]
    assert [x["backend"] for x in comparison["speed"]] == ["onnxruntime"]
    same = {"cosine": 1, "relative_error": 0, "top1_agreement": 1, "kl": 0}
    found = {name: comparison["outputs"]["logits"][name] for name in same}
    assert found == pytest.approx(same, abs=1e-5)


def commit(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    author = "-c user.name=a -c user.email=a@example.com -c commit.gpgsign=false"
    for line in ("init -q", "add .", f"{author} commit -qm message"):
        subprocess.run(["git", *line.split()], check=True)


def test_a_module_at_a_revision_reads_that_revisions_files(tmp_path):
    net = """import torch, sibling, library.sizes
def build():
    shape = sibling.N, library.sizes.N, int(open("size.txt").read())
    return torch.nn.ReLU(), torch.ones(shape)
"""
    modules = ("models/sibling.py", "library/sizes.py")
    for size in (2, 3):
        commit({"models/net.py": net, "size.txt": str(size)} | dict.fromkeys(modules, f"N={size}"))
    Path("models/net.py").write_text("not committed")
    before = files_here()
    spec = model_at_revision("git:HEAD~1:models/net.py:build", tmp_path / "old", Progress())
    launcher = Launcher({}, True, 1, new_log_folder(), Progress(), {}, is_timed=False)
    with closing(ReferenceClient(Target(threads=1), launcher, Progress())) as reference:
        index = reference.rpc().store_examples(spec, str(tmp_path))
    (example,) = load_arrays(index, tmp_path).values()
    assert example.shape == (2, 2, 2)
    assert files_here() == before


def test_an_onnx_file_at_a_revision_comes_with_its_external_data(project, tmp_path, monkeypatch):
    (project / "models").mkdir()
    model = onnx.load(save_stack("models/net.onnx", 1, channels=8))
    onnx.save(model, "models/net.onnx", save_as_external_data=True, location="net.data")
    weights = Path("models/net.data").read_bytes()
    commit({})
    Path("models/net.data").write_bytes(b"changed")
    monkeypatch.chdir("models")
    spec = model_at_revision("git:HEAD:net.onnx", tmp_path / "old", Progress())
    assert (spec.name, len(spec.revision)) == ("git:HEAD:net.onnx", 40)
    assert Path(spec.location).with_name("net.data").read_bytes() == weights


@pytest.mark.parametrize(
    ("old", "words"),
    [
        ("git:--output=x:a.onnx", "cannot start with '-'"),
        ("git:nowhere:a.onnx", "has no revision 'nowhere'"),
        ("git:HEAD:gone/net.py:build", "HEAD has no file gone/net.py"),
        ("git:HEAD:net.py", "git:HEAD:net.py:factory"),
        ("git:HEAD", "git:REV:FILE.onnx or git:REV:FILE.py:FACTORY"),
        ("git:HEAD:a.onnx", "a.onnx at HEAD is a Git LFS pointer"),
        ("git:HEAD:net.py:build", "export-ignore"),
        ("git:HEAD:../a.onnx", "git finds no repository"),
    ],
)
def test_a_bad_revision(old, words):
    pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"
    commit({"a.onnx": pointer, "net.py": "", ".gitattributes": "net.py export-ignore"})
    assert_refused(f"compare {old} lenet", "the old model", words)
