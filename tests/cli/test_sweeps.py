"""Lists, study files, and sweeps that fail in part or are resumed."""

import re
import shutil
from pathlib import Path

import pytest

import samegraph
from samegraph.cli.main import main
from samegraph.execution import round_timer
from tests.support.models.networks import Network

# Of the sample's family, those that take its shape. The others read tokens or images.
STEPWISE = (
    *("rnn_small", "gru_small", "mnist_irnn", "mnist_hierarchical_rnn", "addition_rnn"),
    *("lstm_text_generation", "stateful_lstm", "deepspeech2"),
)
SAMPLE = Path(__file__).parent.parent / "samples" / "study-format-1.toml"
QUICK = "--backends onnxruntime --mode infer --rounds 1 --no-verify --device cpu --threads 1"


@pytest.fixture
def cells(capsys):
    def listed(*arguments):
        assert main([*map(str, arguments), "--dry-run", "--device", "cpu"]) == 0
        return [line[6:] for line in capsys.readouterr().out.splitlines()[:-1]]

    return listed


@pytest.fixture
def net(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Network(4).classify().save(tmp_path / "net.onnx")


def test_lists_multiply_and_a_dry_run_starts_nothing(cells, empty_cache):
    flags = "latency --model LeNet,rnn_small,lenet --batch-size 1,8 --threads 1,2 --backends mxnet"
    assert cells(*flags.split()) == [
        f"{model}, batch {batch}, fp32, threads {threads}, infer: mxnet"
        for model in ("lenet", "rnn_small")
        for threads in (1, 2)
        for batch in (1, 8)
    ]
    assert not empty_cache.exists()


def test_families_part_the_zoo(cells):
    names = ("cnn", "mlp", "rnn", "autoencoder", "transformer")
    families = [line for name in names for line in cells("--model", name)]
    assert sorted(families) == sorted(cells("--model", "all"))


def test_the_shapes_of_several_inputs_change_together(cells):
    found = cells("latency", "--model", "lenet", "--shape", "a=1x8,1x16", "b=8,16", "c=3")
    assert [x.split(", ")[1:4] for x in found] == [
        ["a=1x8", "b=8", "c=3"],
        ["a=1x16", "b=16", "c=3"],
    ]


def test_a_file_may_have_a_comma_in_its_name(cells, net):
    assert len(cells("latency", "--model", net.rename("a,b.onnx"))) == 1


def test_a_backend_that_only_infers_is_left_out_of_training(cells):
    found = cells("--model", "lenet", "--backends", "openvino,mxnet")
    assert [line.rpartition(": ")[2] for line in found] == ["openvino, mxnet", "mxnet"]
    assert len(cells("--model", "lenet", "--backends", "openvino")) == 1
    (row,) = samegraph.benchmark("mlp_small", backends="openvino", mode="train", device="cpu").rows
    assert (row.status, row.reason) == ("unsupported", "the openvino backend only infers")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("change", [str, str.upper])
def test_a_study_as_people_save_it(cells, tmp_path, encoding, change):
    lines = (line.partition("=") for line in SAMPLE.read_text().splitlines())
    text = "\n".join(change(key) + sign + value for key, sign, value in lines)
    (tmp_path / "s.toml").write_text(text, encoding, newline="\r\n")
    assert cells("latency", "--study", tmp_path / "s.toml") == [
        "lenet, batch 1, fp32, threads 1, infer: onnxruntime, openvino",
        "lenet, batch 8, fp32, threads 1, infer: onnxruntime, openvino",
        *(
            f"{name}, batch 2, input=2x128x256, fp32, threads 1, infer: pytorch"
            for name in STEPWISE
        ),
    ]


def test_flags_come_before_the_study(cells):
    found = cells("latency", "--study", SAMPLE, "--backends", "all", "--batch-size", 2)
    assert [("batch 2" in line, "tensorflow" in line) for line in found] == [(True, True)] * (
        1 + len(STEPWISE)
    )


def test_a_studys_files_lie_beside_it(cells, net, tmp_path):
    (tmp_path / "sub").mkdir()
    shutil.move(net, "sub")
    (tmp_path / "sub/s.toml").write_text('model = "net.onnx, lenet"')
    found = cells("latency", "--study", "sub/s.toml")
    assert [line.partition(",")[0] for line in found] == ["net.onnx", "lenet"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("bach_size = 1", "unknown option 'bach_size'; did you mean 'batch_size'?"),
        ("format = 2", "has format 2"),
        ("rounds = true", "rounds takes a whole number"),
        ("batch_size = []", "batch_size takes"),
        ("seed = 1\nSeed = 2", "seed is given twice"),
        ("scenario = 'server'", "an option of the `latency` command"),
        ("[[sweep]]\njson = 'r.json'", "json belongs above"),
        ("sweep = 3", "sweep must be a table"),
        ("model = ", "not TOML"),
    ],
)
def test_a_bad_study_gets_its_cause(tmp_path, capsys, text, cause):
    (tmp_path / "s.toml").write_text(text)
    assert main(["--study", str(tmp_path / "s.toml")]) == 2
    assert cause in capsys.readouterr().err


def test_an_interrupted_sweep_goes_on_where_it_stopped(net, monkeypatch, capsys):
    flags = f"--model net.onnx --batch-size 1,2,3 {QUICK} --rounds 2 --json r.json --resume".split()
    run_round, batches = round_timer.run_round, []

    def counted(group, *rest):
        batches.append(group[0].row.batch_size)
        if len(batches) == 4:
            assert samegraph.load_results("r.json").interrupted  # as a kill would leave it
            raise KeyboardInterrupt
        run_round(group, *rest)

    monkeypatch.setattr(round_timer, "run_round", counted)
    assert main(flags) == 130
    first, cut_short = samegraph.load_results("r.json").rows
    assert len(cut_short.phases["inference"].samples_ms) == 1
    assert main(flags) == 0
    assert batches == [1, 1, 2, 2, 2, 2, 3, 3]
    whole = samegraph.load_results("r.json")
    assert [row.batch_size for row in whole.rows] == [1, 2, 3]
    assert whole.rows[0].phases == first.phases
    assert whole.ok
    assert "cut short" not in str(whole)
    assert re.search(r"Cell 3/3, about \d+ (s|min) left", capsys.readouterr().err)

    stored = Path("r.json").read_bytes()
    assert main([*flags, "--seed", "1"]) == 2
    Network(5).classify().save(net)
    assert main(flags) == 2
    assert Path("r.json").read_bytes() == stored


def test_a_bad_model_costs_only_its_own_cells(net, capsys):
    Path("empty.onnx").touch()
    assert main(f"--model empty.onnx,net.onnx {QUICK} --json r.json".split()) == 2
    results = samegraph.load_results("r.json")
    assert [row.model for row in results.rows] == ["net.onnx"]
    assert "empty" in results.errors[0]
    assert not results.ok
    assert "inference" in capsys.readouterr().out


def test_batch_sizes_share_the_references_work_and_each_is_checked(planted, capsys):
    backend = "onnxruntime+first-samples-only"
    flags = f"verify --model mlp_small --batch-size 2,6 --mode infer --backends {backend}"
    assert main(flags.split()) == 1
    out, err = capsys.readouterr()
    assert err.count("Evaluating the float64 reference") == 1
    assert re.findall(r" infer +(pass|fail) ", out) == ["pass", "fail"]
