"""Keras's IMDB and Reuters files: reading them, and encoding their texts."""

import io
import os
import pickle
import zipfile

import numpy as np
import pytest

from samegraph.data.finding import open_dataset
from samegraph.data.sample_hashes import sample_hashes
from samegraph.data.texts import encoded
from samegraph.errors import UsageError
from samegraph.graph.model import TensorType
from samegraph.progress import Progress
from tests.support.datasets import object_array

TRAIN, TEST = [[1, 2, 3, 4, 5, 6], [7, 1], []], [[7, 1], [2]]


def opened(name, path):
    return open_dataset(name, path, Progress())


def texts_of(dataset, split):
    return [dataset.words[start:end].tolist() for start, end in dataset.splits[split]["spans"]]


@pytest.fixture
def imdb(tmp_path):
    texts = {"x_train": object_array(TRAIN), "x_test": object_array(TEST)}
    np.savez_compressed(tmp_path / "imdb.npz", **texts, y_train=[1, 0, 1], y_test=[0, 1])
    return tmp_path / "imdb.npz"


def test_imdb_is_found_by_name_or_by_its_contents(imdb):
    for name, path in (("imdb", imdb.parent), ("imdb", imdb), (None, imdb), ("npz", imdb)):
        dataset = opened(name, path)
        assert (texts_of(dataset, "train"), texts_of(dataset, "test")) == (TRAIN, TEST)
        assert (dataset.classes, dataset.splits["test"]["labels"].tolist()) == (2, [0, 1])
    with pytest.raises(UsageError, match="has 2 classes, and reuters has 46"):
        opened("reuters", imdb)
    with pytest.raises(UsageError, match=r"should hold Keras's reuters\.npz"):
        opened("reuters", imdb.parent)


@pytest.mark.parametrize("protocol", [2, 3, 5])
@pytest.mark.parametrize("as_text", [list, np.array, lambda x: list(np.array(x))])
def test_reuters_is_split_as_keras_splits_it(tmp_path, protocol, as_text):
    texts = object_array([as_text([n + 1, 1]) for n in range(50)])
    np.savez(tmp_path / "reuters.npz", y=np.arange(50) % 46)
    member = io.BytesIO()
    np.lib.format.write_array_header_1_0(member, np.lib.format.header_data_from_array_1_0(texts))
    with zipfile.ZipFile(tmp_path / "reuters.npz", "a") as archive:
        archive.writestr("x.npy", member.getvalue() + pickle.dumps(texts, protocol))
    dataset = opened("reuters", tmp_path)
    # Keras shuffles the indices in place with this generator and seed, and tests on the last fifth.
    np.random.RandomState(113).shuffle(indices := np.arange(50))
    tested = indices[40:].tolist()
    assert texts_of(dataset, "test") == [[n + 1, 1] for n in tested]
    assert dataset.splits["test"]["labels"].tolist() == [n % 46 for n in tested]
    assert dataset.count("train") == 40


def test_tokens_are_cut_and_padded_at_the_front(imdb):
    dataset = encoded(opened("imdb", imdb), TensorType((8, 4), "int64"), 9, "net")
    assert dataset.splits["train"]["samples"].tolist() == [[6, 7, 8, 2], [0, 1, 2, 4], [0, 0, 0, 1]]


def test_a_float_input_gets_a_bag_of_words(imdb):
    dataset = encoded(opened("imdb", imdb), TensorType((8, 6)), None, "net")
    assert dataset.splits["test"]["samples"].tolist() == [[0, 1, 1, 0, 1, 0], [0, 1, 0, 0, 0, 1]]


@pytest.mark.parametrize(
    ("shape", "words"),
    [((8, 1, 28, 28), "takes float32 of 1x28x28"), ((8, 2), "has room for none")],
)
def test_a_network_that_cannot_take_texts(imdb, shape, words):
    with pytest.raises(UsageError, match=f"imdb holds texts, and net {words}"):
        encoded(opened("imdb", imdb), TensorType(shape), None, "net")


def test_only_equal_texts_have_equal_hashes(imdb):
    train, test = (sample_hashes(opened("imdb", imdb), x, Progress()) for x in ("train", "test"))
    assert np.isin(test, train).tolist() == [True, False]


def test_anything_but_lists_of_words_is_refused(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    for text, words in [
        (MakesAFolder(), "only data is allowed"),
        ("a film", "must be a list of whole numbers"),
        ([[1, 2]], "must be a list of whole numbers"),
        ([1.5], "must be a list of whole numbers"),
        ([-1, 4], "words from -1 to 4"),
        ([2**70], "words from"),
    ]:
        np.savez(tmp_path / "imdb.npz", x=object_array([[1], text]), y=[0, 1])
        with pytest.raises(UsageError, match=rf"imdb\.npz: .*{words}"):
            opened("imdb", tmp_path)
    assert not (tmp_path / "made").exists()
    np.savez(tmp_path / "imdb.npz", x=object_array([[1], [2]]), y=[0, 1, 1])
    with pytest.raises(UsageError, match="3 labels for 2 samples"):
        opened("imdb", tmp_path)
