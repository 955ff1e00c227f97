"""Finding and reading data sets, in every form, and saying which file is at fault."""

import hashlib
import os
import pickle
import re
import tarfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import numpy as np
import pytest

from samegraph.data import downloads
from samegraph.data.finding import open_dataset, with_test_split
from samegraph.errors import UsageError
from samegraph.files.ownership import MARK
from samegraph.progress import Progress
from tests.support.datasets import (
    encoded,
    random_images,
    write_cifar,
    write_files,
    write_idx,
    write_mnist,
)

DIGITS = random_images(30, (28, 28), 10), random_images(20, (28, 28), 10, seed=1)


def opened(name, path):
    return open_dataset(name, path, Progress())


def assert_holds(dataset, splits):
    assert list(dataset.splits) == ["train", "test"]
    for found, (samples, labels) in zip(dataset.splits.values(), splits, strict=True):
        assert np.array_equal(found["samples"].reshape(samples.shape), samples)
        assert found["labels"].tolist() == labels.tolist()


def save_as_keras(path):
    (x_train, y_train), (x_test, y_test) = DIGITS
    np.savez(path, x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test)


@pytest.mark.parametrize("joint", "-.")
@pytest.mark.parametrize(("ending", "is_packed"), [("", False), (".gz", True), (".gz", False)])
@pytest.mark.parametrize(
    ("name", "place"), [("mnist", "."), (None, "MNIST/raw"), ("fashion-mnist", "FashionMNIST/raw")]
)
def test_idx_files(tmp_path, name, place, joint, ending, is_packed):
    write_mnist(tmp_path / place, DIGITS, joint, ending, is_packed)
    assert_holds(opened(name, tmp_path), DIGITS)


@pytest.mark.parametrize("given", [".", "mnist.npz"])
def test_the_archive_of_keras(tmp_path, given):
    save_as_keras(tmp_path / "mnist.npz")
    assert_holds(opened("mnist", tmp_path / given), DIGITS)


def test_the_real_fashion_mnist(fashion):
    dataset = opened(None, fashion)
    assert dataset.name == "fashion-mnist"
    assert np.bincount(dataset.splits["train"]["labels"]).tolist() == [6000] * 10
    assert dataset.splits["test"]["samples"].shape == (10_000, 1, 28, 28)
    assert np.ravel(dataset.statistics()) == pytest.approx([0.286, 0.353], abs=0.005)
    with pytest.raises(UsageError, match="holds fashion-mnist, not mnist"):
        opened("mnist", fashion)


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("protocol", [None, 2, 4, 5])
@pytest.mark.parametrize("classes", [10, 100])
def test_cifar(tmp_path, classes, protocol, is_packed):
    splits = write_cifar(folder := tmp_path / f"files/cifar-{classes}-batches", classes, protocol)
    if is_packed:
        with tarfile.open(tmp_path / f"cifar-{classes}.tar.gz", "w:gz") as archive:
            archive.add(folder, folder.name)
    for name in (f"cifar{classes}", None):
        dataset = opened(name, tmp_path if is_packed else folder.parent)
        assert (dataset.name, dataset.classes) == (f"cifar{classes}", classes)
        assert_holds(dataset, splits)


def test_a_pickle_cannot_run_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    write_cifar(tmp_path / "cifar10", 10, 2)
    for data, words in ((MakesAFolder(), "only data is allowed"), (np.array([{}]), "type O")):
        (tmp_path / "cifar10/data_batch_3").write_bytes(pickle.dumps({b"data": data}))
        with pytest.raises(UsageError, match=f"data_batch_3: .*{words}"):
            opened("cifar10", tmp_path)
    np.savez(tmp_path / "own.npz", x=np.array([MakesAFolder()]), y=[0])
    with pytest.raises(UsageError, match=r"own\.npz"):
        opened(None, tmp_path / "own.npz")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("kept", [0, 7, 0.5])
@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("mnist", "plain/train-images-idx3-ubyte"),
        ("mnist", "plain/t10k-labels-idx1-ubyte"),
        ("mnist", "packed/t10k-images-idx3-ubyte.gz"),
        ("cifar10", "binary/data_batch_2.bin"),
        ("cifar100", "python/test"),
        ("npz", "own.npz"),
    ],
)
def test_a_file_that_was_cut_short_is_named(tmp_path, name, file, kept):
    write_mnist(tmp_path / "plain", DIGITS)
    write_mnist(tmp_path / "packed", DIGITS, ending=".gz", is_packed=True)
    write_cifar(tmp_path / "binary", 10, None)
    write_cifar(tmp_path / "python", 100, 2)
    save_as_keras(tmp_path / "own.npz")
    raw = (path := tmp_path / file).read_bytes()
    path.write_bytes(raw[: len(raw) // 2 + 1 if kept == 0.5 else kept])
    with pytest.raises(UsageError, match=f"cannot read {re.escape(str(path))}: "):
        opened(name, path.parent)


def test_labels_must_fit_their_images(tmp_path):
    write_mnist(tmp_path, DIGITS)
    labels = tmp_path / "t10k-labels-idx1-ubyte"
    for wrong, words in ((np.zeros(19), "19 labels for 20"), (np.full(20, 10), "from 10 to 10")):
        write_idx(labels, wrong)
        with pytest.raises(UsageError, match=f"{labels.name}: .*{words}"):
            opened("mnist", tmp_path)
    labels.unlink()
    with pytest.raises(UsageError, match="t10k-images-idx3-ubyte lacks its labels"):
        opened("mnist", tmp_path)


def test_a_plain_npz_may_be_channels_last_one_hot_and_unsplit(tmp_path):
    images, labels = random_images(50, (8, 6, 3), 4)
    np.savez(tmp_path / "own.npz", images=images, labels=np.eye(4)[labels])
    dataset = opened(None, tmp_path)
    assert dataset.classes == 4
    assert np.array_equal(dataset.samples, images.transpose(0, 3, 1, 2))
    assert dataset.splits["all"]["labels"].tolist() == labels.tolist()
    splits = with_test_split(dataset).splits
    train, test = ({x.tobytes() for x in splits[name]["samples"]} for name in ("train", "test"))
    assert (len(train), len(test), len(train | test)) == (45, 5, 50)


def test_class_folders_leave_out_stray_files(tmp_path):
    images = ["train/b/1.JPEG", "train/b/more/2.png", "train/a/é.jpg", "val/b/3.JPEG"]
    strays = ["train/a/._é.jpg", "train/a/Thumbs.db", "train/LICENSE", "train/.cache/4.png"]
    write_files(tmp_path, dict.fromkeys([*images, *strays, "train/c/notes.txt"], encoded("red")))
    dataset = opened("imagenet", tmp_path)
    found = {
        name.decode(): label
        for split in dataset.splits.values()
        for name, label in zip(split["names"], split["labels"], strict=True)
    }
    assert found == dict(zip(images, [1, 1, 0, 1], strict=True))
    write_files(tmp_path, {"val/z/5.png": b""})
    with pytest.raises(UsageError, match=r"val/z is a class that .*train lacks"):
        opened("folder", tmp_path)


@pytest.fixture
def mirror(tmp_path, empty_cache, monkeypatch):
    """A server of our own, with an mnist.npz whose checksum stands in for the real one's."""
    save_as_keras(path := tmp_path / "mnist.npz")
    checksum = f"sha256:{hashlib.sha256(path.read_bytes()).hexdigest()}"
    monkeypatch.setitem(downloads.SOURCES, "mnist", ("", {path.name: checksum}))
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("SAMEGRAPH_DATA_MIRROR", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield path
        server.shutdown()


def test_a_download_is_kept_and_fetched_again_if_damaged(mirror, empty_cache):
    assert_holds(opened("mnist", None), DIGITS)
    (empty_cache / "datasets/mnist/mnist.npz").write_bytes(b"damaged")
    assert_holds(opened("mnist", None), DIGITS)
    mirror.unlink()
    assert_holds(opened("mnist", None), DIGITS)


def test_a_wrong_or_failed_download_leaves_nothing(mirror, empty_cache):
    mirror.write_bytes(b"another file")
    with pytest.raises(UsageError, match="does not have the checksum"):
        opened("mnist", None)
    mirror.unlink()
    with pytest.raises(UsageError, match=r"cannot download .*; give --data-dir"):
        opened("mnist", None)
    assert {path.name for path in (empty_cache / "datasets/mnist").iterdir()} == {".lock", MARK}


def test_a_users_own_file_in_the_downloads_place_is_kept(mirror, empty_cache):
    write_files(empty_cache, {"datasets/mnist/mnist.npz": b"my own digits"})
    with pytest.raises(UsageError, match="is not the published file"):
        opened("mnist", None)
    assert (empty_cache / "datasets/mnist/mnist.npz").read_bytes() == b"my own digits"
