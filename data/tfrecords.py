"""ImageNet as TFRecord shards, read without TensorFlow."""

import re
import struct
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from samegraph.errors import UsageError
from samegraph.graph.model import Array

from .folders import split_folders
from .sets import Dataset, entries, reading

_SHARD = re.compile(r".*(-\d+-of-\d+|\.tfrecords?)")
_SPLITS = {"train": "train", "test": "val|test"}
_HEADER, _FOOTER = struct.Struct("<QI"), struct.Struct("<I")
_IMAGENET_CLASSES = 1000
_RECORDS_TO_LOOK_AT = 10_000
# The parts of tf.train.Example that hold bytes and integers: message, field, number, type.
_FIELDS = (
    ("Example", "features", 1, "Features"),
    ("Features", "feature", 1, "Entry"),
    ("Entry", "key", 1, "bytes"),
    ("Entry", "value", 2, "Feature"),
    ("Feature", "bytes_list", 1, "Bytes"),
    ("Feature", "int64_list", 3, "Integers"),
    ("Bytes", "value", 1, "bytes"),
    ("Integers", "value", 1, "int64"),
)


def read_shards(root: Path) -> Dataset | None:
    shards = _shards(root)
    if not (files := [path for paths in shards.values() for path in paths]):
        return None
    offsets = {path: _offsets(path) for path in files}
    splits = {
        split: {
            "shards": np.repeat([files.index(x) for x in paths], [len(offsets[x]) for x in paths]),
            "offsets": np.concatenate([offsets[path] for path in paths]),
        }
        for split, paths in shards.items()
        if any(len(offsets[path]) for path in paths)
    }
    if not splits:
        raise UsageError(f"the shards in {root} are empty")
    names, first = [str(path) for path in files], _first_label(offsets)
    return Dataset("records", splits, _IMAGENET_CLASSES, files=names, first_label=first)


def _shards(root: Path) -> dict[str, list[Path]]:
    def within(folder: Path) -> list[Path]:
        return [x for name, x in entries(folder).items() if _SHARD.fullmatch(name) and x.is_file()]

    loose, folders, found = within(root), split_folders(root), {}
    for split, words in _SPLITS.items():
        named = [path for path in loose if re.search(words, path.name.lower())]
        if paths := named or (within(folders[split]) if split in folders else []):
            found[split] = paths
    return found or ({"all": loose} if loose else {})


def _offsets(path: Path) -> Array:
    offsets, place = [], 0
    with reading(path), path.open("rb", buffering=0) as file:
        size = file.seek(0, 2)
        while place + _HEADER.size <= size:
            offsets.append(file.seek(place))
            place += _HEADER.size + _HEADER.unpack(file.read(_HEADER.size))[0] + _FOOTER.size
        if place != size:
            raise ValueError("it is cut short, compressed, or no TFRecord file")
    return np.array(offsets, np.int64)


def _first_label(offsets: dict[Path, Array]) -> int:
    """The usual scripts count from 1, and keep 0 for a background that no image shows."""
    left = _RECORDS_TO_LOOK_AT
    for path, places in offsets.items():
        with reading(path), path.open("rb") as file:
            if any(parsed(record_at(file, int(place))[0])[1] == 0 for place in places[:left]):
                return 0
        if (left := left - len(places)) <= 0:
            break
    return 1


def record_at(file: BinaryIO, offset: int) -> tuple[bytes, int]:
    """The record, and its CRC-32C as the file gives it."""
    file.seek(offset)
    record = file.read(_HEADER.unpack(file.read(_HEADER.size))[0])
    turned = (_FOOTER.unpack(file.read(_FOOTER.size))[0] - 0xA282EAD8) % 2**32
    return record, (turned << 15 | turned >> 17) % 2**32


def parsed(record: bytes) -> tuple[bytes, int]:
    """The encoded image, and its label."""
    try:
        example = _example_class().FromString(record)
    except message.DecodeError as error:
        raise ValueError("a record is no tf.train.Example") from error
    held = {x.key: x.value[0] for part in example.features for x in part.feature if x.value}
    try:
        return (
            held[b"image/encoded"].bytes_list[0].value[0],
            held[b"image/class/label"].int64_list[0].value[0],
        )
    except (KeyError, IndexError) as error:
        raise ValueError("a record lacks image/encoded or image/class/label") from error


@cache
def _example_class() -> Any:
    """Every field is repeated, which reads the same bytes as a single one."""
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    messages = {name: file.message_type.add(name=name) for name in {x[0]: 0 for x in _FIELDS}}
    for owner, name, number, kind in _FIELDS:
        field = messages[owner].field.add(name=name, number=number)
        field.label = field.LABEL_OPTIONAL if name == "key" else field.LABEL_REPEATED
        if kind in messages:
            field.type, field.type_name = field.TYPE_MESSAGE, f".{kind}"
        else:
            field.type = getattr(field, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
