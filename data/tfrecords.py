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
_NUMBERED = re.compile(r"(.*)-(\d+)-of-(\d+)(.*)")
_SPLITS = {
    "train": ("train", "training", "trainval"),
    "test": ("val", "validation", "valid", "eval", "test", "testing"),
}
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
    for split in _SPLITS:
        named = [path for path in loose if _split_of(path) == split]
        if paths := named or (within(folders[split]) if split in folders else []):
            found[split] = paths
    if "test" in found:  # as with folders, validation comes first
        found["test"] = [x for x in found["test"] if "test" not in _words(x)] or found["test"]
    if found and (unclear := [path for path in loose if _split_of(path) is None]):
        raise UsageError(f"the name of {unclear[0]} does not say whether it is for train or test")
    found = found or ({"all": loose} if loose else {})
    for paths in found.values():
        _check_complete(paths)
    return found


def _words(shard: Path) -> list[str]:
    return re.findall(r"[a-z]+", shard.name.lower())


def _split_of(shard: Path) -> str | None:
    """The split that a shard's name mentions last."""
    named = [split for word in _words(shard) for split, own in _SPLITS.items() if word in own]
    return named[-1] if named else None


def _check_complete(shards: list[Path]) -> None:
    series: dict[tuple[str, str, str], set[int]] = {}
    for path in shards:
        if found := _NUMBERED.fullmatch(path.name):
            series.setdefault((found[1], found[3], found[4]), set()).add(int(found[2]))
    for (stem, count, ending), numbers in series.items():
        first = 1 if int(count) in numbers else 0
        if len(numbers) < int(count):
            missing = next(n for n in range(first, first + int(count)) if n not in numbers)
            raise UsageError(
                f"{shards[0].parent} has {len(numbers):,} of {int(count):,} shards:"
                f" {stem}-{missing:0{len(count)}}-of-{count}{ending} is missing"
            )


def _offsets(path: Path) -> Array:
    offsets, offset = [], 0
    with reading(path), path.open("rb", buffering=0) as file:
        size = file.seek(0, 2)
        while offset + _HEADER.size <= size:
            offsets.append(file.seek(offset))
            offset += _HEADER.size + _HEADER.unpack(file.read(_HEADER.size))[0] + _FOOTER.size
        if offset != size:
            raise ValueError("it is cut short, compressed, or not a TFRecord file")
    return np.array(offsets, np.int64)


def _first_label(offsets: dict[Path, Array]) -> int:
    """Whether labels start at 0 or 1. The usual scripts keep 0 for an unused background class."""
    left = _RECORDS_TO_LOOK_AT
    for path, starts in offsets.items():
        with reading(path), path.open("rb") as file:
            if any(parsed(record_at(file, int(offset))[0])[1] == 0 for offset in starts[:left]):
                return 0
        if (left := left - len(starts)) <= 0:
            break
    return 1


def record_at(file: BinaryIO, offset: int) -> tuple[bytes, int]:
    """The record, and its CRC-32C as the file gives it."""
    file.seek(offset)
    record = file.read(_HEADER.unpack(file.read(_HEADER.size))[0])
    rotated = (_FOOTER.unpack(file.read(_FOOTER.size))[0] - 0xA282EAD8) % 2**32
    return record, (rotated << 15 | rotated >> 17) % 2**32


def record_key(file: BinaryIO, offset: int) -> bytes:
    """The record's length and checksum, which identify it without reading it."""
    file.seek(offset)
    length = _HEADER.unpack(file.read(_HEADER.size))[0]
    file.seek(length, 1)
    return b"%d " % length + file.read(_FOOTER.size)


def parsed(record: bytes) -> tuple[bytes, int]:
    """The encoded image, and its label."""
    try:
        example = _example_class().FromString(record)
    except message.DecodeError as error:
        raise ValueError("a record is not a tf.train.Example") from error
    features = {x.key: x.value[0] for part in example.features for x in part.feature if x.value}
    try:
        return (
            features[b"image/encoded"].bytes_list[0].value[0],
            features[b"image/class/label"].int64_list[0].value[0],
        )
    except (KeyError, IndexError) as error:
        raise ValueError("a record lacks image/encoded or image/class/label") from error


@cache
def _example_class() -> Any:
    """Build tf.train.Example's class. Its fields are repeated, which parses the same bytes."""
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
