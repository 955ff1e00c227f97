"""Reads Keras's IMDB and Reuters files, and encodes their texts for a network.

Such a file is an npz of object arrays. Each text is a list of words, and each word is its rank by
frequency, from 1.
"""

import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from samegraph.errors import UsageError
from samegraph.graph.model import Array, Arrays, TensorType
from samegraph.graph.shapes import format_shape

from .npz import class_numbers, split_keys
from .pickles import read_object_array
from .sets import Dataset, entries, labelled, reading

_CLASSES = {"imdb": 2, "reuters": 46}
# Keras's tokens: 0 pads, 1 starts a text, 2 is an unknown word, and a word is its rank plus 3.
_START, _UNKNOWN, _WORD_OFFSET = 1, 2, 3
_MAX_RANK = 2**24
# How Keras splits Reuters, which is stored as one part.
_SPLIT_SEED, _TRAINING_SHARE = 113, 0.8


def find_texts(path: Path, name: str) -> Dataset | None:
    """Read the set called `name`, from this file or from `NAME.npz` in this folder."""
    file = path if path.is_file() else entries(path).get(f"{name}.npz")
    if not (found := file and read_texts(file)):
        return None
    if found.classes != _CLASSES[name]:
        raise UsageError(f"{file} has {found.classes} classes, and {name} has {_CLASSES[name]}")
    return replace(found, name=name)


def read_texts(path: Path) -> Dataset | None:
    """Read an npz file of texts. Returns None if its samples are not object arrays."""
    with reading(path):
        if not zipfile.is_zipfile(path):
            raise ValueError("it is not a complete npz archive")
        texts: list[Array] = []
        splits = {}
        with np.load(path, allow_pickle=False) as archive:
            for split, (x, y) in split_keys(archive.files).items():
                if (items := _objects(archive.zip, x)) is None:
                    return None
                numbers = np.arange(len(texts), len(texts) + len(items))
                splits[split] = labelled(numbers, class_numbers(archive[y]))
                texts += map(_ranks, items)
    if "all" in splits:
        splits = _split_as_keras(splits["all"])
    lengths = np.array([len(text) for text in texts])
    spans = np.column_stack([lengths.cumsum() - lengths, lengths.cumsum()])
    splits = {k: {"spans": spans[x["samples"]], "labels": x["labels"]} for k, x in splits.items()}
    classes = 1 + max(int(x["labels"].max()) for x in splits.values())
    return Dataset("texts", splits, classes, words=np.concatenate(texts))


def _objects(archive: zipfile.ZipFile, key: str) -> list[Any] | None:
    """The items of one of the archive's arrays, or None if it is not an object array."""
    with archive.open(f"{key}.npy" if f"{key}.npy" in archive.namelist() else key) as file:
        is_first_version = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        *_, dtype = read_header(file)
        return read_object_array(file.read()) if dtype.kind == "O" else None


def _ranks(text: Any) -> Array:
    is_list = isinstance(text, list) and all(isinstance(word, int) for word in text)
    if not (is_list or (isinstance(text, np.ndarray) and text.ndim == 1)):
        raise ValueError("each of its samples must be a list of whole numbers")
    if len(text) and not 0 <= min(text) <= max(text) < _MAX_RANK:
        raise ValueError(f"a text has words from {min(text)} to {max(text)}")
    return np.array(text, np.int32)


def _split_as_keras(arrays: Arrays) -> dict[str, Arrays]:
    """Shuffle as `keras.datasets.reuters` does, and keep the last fifth for testing."""
    order = np.random.RandomState(_SPLIT_SEED).permutation(len(arrays["labels"]))
    train, test = np.split(order, [int(len(order) * _TRAINING_SHARE)])
    parts = {"train": train, "test": test}
    return {
        k: {key: x[part] for key, x in arrays.items()} for k, part in parts.items() if len(part)
    }


def encoded(dataset: Dataset, given: TensorType, vocabulary: int | None, model: str) -> Dataset:
    """Turn the texts into samples for a model's input: tokens, or for floats a bag of words.

    `vocabulary` is the number of tokens that the model knows, or None if it shows no limit.
    """
    if len(given.shape) != 2:
        takes = f"{model} takes {given.dtype} of {format_shape(given.shape[1:])}"
        raise UsageError(f"{dataset.name} holds texts, and {takes}")
    assert dataset.words is not None
    width = given.shape[1]
    vocabulary = width if given.is_float else vocabulary
    if vocabulary and vocabulary <= _WORD_OFFSET + 1:
        raise UsageError(f"{dataset.name} holds texts, and {model} has room for none of its words")
    tokens = dataset.words + _WORD_OFFSET
    if vocabulary:
        tokens[tokens >= vocabulary] = _UNKNOWN
    encode = _bags_of_words if given.is_float else _padded
    splits = {}
    for name, arrays in dataset.splits.items():
        texts = [np.append(_START, tokens[start:end]) for start, end in arrays["spans"]]
        splits[name] = {"samples": encode(texts, width), "labels": arrays["labels"]}
    return replace(dataset, kind="arrays", splits=splits, words=None)


def _padded(texts: list[Array], length: int) -> Array:
    """The last `length` tokens of each text, with zeros before a shorter one."""
    samples = np.zeros((len(texts), length), np.int32)
    for sample, text in zip(samples, texts, strict=True):
        sample[-len(text) :] = text[-length:]
    return samples


def _bags_of_words(texts: list[Array], vocabulary: int) -> Array:
    """For each text, a 1 for each token that it contains."""
    samples = np.zeros((len(texts), vocabulary), np.float32)
    for sample, text in zip(samples, texts, strict=True):
        sample[text] = 1
    return samples
