"""Files that cannot be trusted end with exit code 2 and their cause, before any worker starts."""

import io
import os
import pickle
import zipfile

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from samegraph.cli.main import main
from samegraph.ipc import launcher
from samegraph.onnx_io import file as onnx_file
from tests.support.models.networks import Network, every_kind
from tests.support.models.random_nodes import Sheet


@pytest.fixture
def refusal(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(launcher, "Worker", lambda *_: pytest.fail("a worker was started"))

    def run(*flags, model="model.onnx"):
        assert main(["verify", "--model", model, *flags]) == 2
        out, err = capsys.readouterr()
        assert not out
        assert err.splitlines()[-1].startswith("error: ")
        return err.splitlines()[-1]

    return run


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def zipped(name, content):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(name, content)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 9\n", "Git LFS"),
        (b"\n<!DOCTYPE html><html>404</html>", "a web page"),
        (zipped("archive/data.pkl", pickle.dumps(Trap())), "PyTorch checkpoint"),
        (pickle.dumps(Trap(), 2), "PyTorch checkpoint"),
        (b'\x10\0\0\0\0\0\0\0{"weight": {}}  ', "safetensors"),
        (b"hello, world\n", "not an ONNX model"),
        (b"\x08\x0a", "truncated"),
    ],
)
def test_impostors(refusal, tmp_path, content, cause):
    (tmp_path / "model.onnx").write_bytes(content)
    assert cause in refusal()
    assert not (tmp_path / "sprung").exists()


def test_a_file_cut_anywhere_is_truncated(refusal, tmp_path):
    whole = every_kind().save(tmp_path / "model.onnx").read_bytes()
    for length in [*range(1, len(whole), 397), len(whole) - 6, len(whole) - 1]:
        (tmp_path / "model.onnx").write_bytes(whole[:length])
        assert "truncated" in refusal()


def _cycle(model):
    model.graph.node[0].input[0] = model.graph.node[2].output[0]


def _set(place, **values):
    def change(model):
        for name, value in values.items():
            setattr(place(model), name, value)

    return change


def _dims(*dims):
    def change(model):
        model.graph.initializer[0].dims[:] = dims

    return change


def _input_dim(model):
    return model.graph.input[0].type.tensor_type.shape.dim[2]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (_cycle, "a cycle, through node first"),
        (_dims(2**40, 2**40), "above the limit"),
        (_dims(-8, 3), "impossible shape"),
        (_dims(2**30), "does not match its shape"),
        (_set(_input_dim, dim_value=2**50), "above the limit"),
        (_set(_input_dim, dim_value=12), "node Gemm9 (Gemm): its shapes do not fit"),
        (_set(lambda model: model.opset_import[0], version=0), "opset 0, which does not exist"),
        (_set(lambda model: model.graph.initializer[0], name="gone"), "w0, which nothing makes"),
        (_set(lambda model: model.graph.initializer[0], name="first:0"), "defined twice"),
        (lambda model: model.graph.ClearField("output"), "no outputs"),
        (lambda model: model.graph.node[0].input.__delitem__(slice(1, 3)), "is malformed"),
    ],
)
def test_a_graph_that_is_wrong(refusal, tmp_path, change, cause):
    model = onnx.load(every_kind().save(tmp_path / "model.onnx"))
    change(model)
    onnx.save(model, tmp_path / "model.onnx")
    assert cause in refusal()


@pytest.mark.parametrize(
    ("op", "operands"),
    [("ConstantOfShape", [[2**20, 2**20]]), ("Range", [0, 2**40, 1]), ("Tile", [[1], [2**40]])],
)
def test_a_small_file_cannot_ask_for_a_huge_tensor(refusal, tmp_path, op, operands):
    sheet = Sheet(0)
    sheet.add(op, *map(sheet.stored, operands))
    sheet.save(tmp_path / "model.onnx")
    assert "limit" in refusal()


def test_too_many_nodes(refusal, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_file, "MAX_NODES", 5)
    every_kind().save(tmp_path / "model.onnx")
    assert "nodes, and the limit is 5" in refusal()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ("missing", "data.bin is missing"),
        ("short", "data.bin is truncated"),
        ("../data.bin", "outside the model's folder"),
        ("absolute", "outside the model's folder"),
        ("link", "outside the model's folder"),
    ],
)
def test_external_data(refusal, tmp_path, damage, cause):
    path, data = tmp_path / "inner" / "model.onnx", tmp_path / "inner" / "data.bin"
    path.parent.mkdir()
    onnx.save(
        onnx.load(every_kind().save(path)), path, save_as_external_data=True, location=data.name
    )
    elsewhere = data.rename(tmp_path / "data.bin")
    if damage == "short":
        data.write_bytes(elsewhere.read_bytes()[:-4])
    elif damage == "link":
        data.symlink_to(elsewhere)
    elif damage != "missing":
        model = onnx.load(path, load_external_data=False)
        for entry in (
            entry for tensor in model.graph.initializer for entry in tensor.external_data
        ):
            if entry.key == "location":
                entry.value = str(elsewhere) if damage == "absolute" else damage
        path.write_bytes(model.SerializeToString())
    assert cause in refusal(model="inner/model.onnx")


@pytest.mark.parametrize("shape", [[1, 12], [1, -1]])
@pytest.mark.parametrize("is_last", [False, True])
def test_a_batch_size_baked_into_a_reshape(refusal, tmp_path, shape, is_last):
    network = Network(3, 4)
    network.add("Reshape", network.stored(shape), name="squash")
    model = onnx.load(
        (network if is_last else network.add("Gemm", network.weight(12, 5))).save(tmp_path / "m")
    )
    model.graph.output[0].CopyFrom(
        helper.make_tensor_value_info(network.last, TensorProto.FLOAT, ["batch", "n"])
    )
    onnx.save(model, tmp_path / "model.onnx")
    assert "node squash (Reshape) has 1 baked into its shape" in refusal("--batch-size", "4")


def _npy(array, **settings):
    buffer = io.BytesIO()
    np.save(buffer, array, **settings)
    return buffer.getvalue()


IMAGES = np.zeros((2, 3, 8, 8), np.float32)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it is empty"),
        (pickle.dumps(Trap()), "not an npz, npy or pb file"),
        (_npy(np.array([Trap()]), allow_pickle=True), "no pickle is loaded"),
        (zipped("input.npy", _npy(np.array([Trap()]), allow_pickle=True)), "no pickle is loaded"),
        (zipped("archive/data.pkl", pickle.dumps(Trap())), "no pickle is loaded"),
        (_npy(IMAGES)[:-200], "truncated"),
        (zipped("input.npy", _npy(IMAGES))[:-30], "cannot read"),
        (zipped("image.npy", _npy(IMAGES)), "no input 'image'; its inputs are input"),
        (_npy(IMAGES[0]), "takes batchx3x8x8, not 3x8x8"),
    ],
)
def test_bad_inputs(refusal, tmp_path, content, cause):
    every_kind().save(tmp_path / "model.onnx")
    (tmp_path / "inputs").write_bytes(content)
    assert cause in refusal("--inputs", "inputs")
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--shape image=2x3x8x8", "no input 'image'"),
        ("--shape input=2x3x9x8", "takes batchx3x8x8"),
        ("--shape input=2x0", "--shape takes"),
        ("--shape input=2x3x8x8 --batch-size 3", "different batch sizes"),
        ("--inputs x.npy --batch-size 3", "different batch sizes"),
        ("--expect x.npy", "needs the inputs"),
        ("--inputs x.npy --expect x.npy", "is recorded as 2x3x8x8, and the model gives 2x5"),
        ("--inputs nowhere", "there is no file"),
        ("--json model.onnx", "one of the files to read"),
        ("--against model.onnx --backends mxnet", "no --backends"),
    ],
)
def test_flags_that_do_not_suit_the_model(refusal, tmp_path, flags, cause):
    every_kind().save(tmp_path / "model.onnx")
    np.save(tmp_path / "x.npy", IMAGES)
    assert cause in refusal(*flags.split())


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("absent.onnx", "there is no file absent.onnx"),
        ("./", "not a regular file"),
        ("net.py", "net.py:factory"),
        ("tim:resnet18", "did you mean 'timm'?"),
        ("hf:a/b/c", "OWNER/REPO/FILE.onnx"),
        ("hf:a/../c.onnx", "OWNER/REPO/FILE.onnx"),
    ],
)
def test_names_of_models(refusal, model, cause):
    assert cause in refusal(model=model)
