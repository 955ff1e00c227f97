"""The batches that the loader's real worker makes."""

from dataclasses import replace

import numpy as np
import pytest

from samegraph.data.finding import open_dataset
from samegraph.data.sets import Dataset
from samegraph.errors import BadSource, UsageError
from samegraph.graph.store import load_arrays
from samegraph.ipc.protocol import BatchRange
from samegraph.progress import Progress
from samegraph.training.batch_spec import BatchSpec
from tests.support.datasets import encoded, random_images, write_files

AS_BYTES = BatchSpec(8, (3, 8, 8), "float32", 1000, ((0.0,), (1 / 255,)), seed=0, augment=False)
NUMBERED = Dataset(
    "arrays",
    {"train": dict(zip(("samples", "labels"), random_images(20, (3, 8, 8), 20), strict=True))},
    20,
)


@pytest.fixture
def batch(lab, tmp_path):
    def made(dataset, number=0, is_training=True, processes=0, **batch_spec):
        split, spec = next(iter(dataset.splits)), replace(AS_BYTES, **batch_spec)
        batches = BatchRange(split, spec, is_training, range(number, number + 1), processes)
        index = lab.loader(dataset).rpc().store(batches, str(tmp_path / "batch"))
        arrays = load_arrays(index, tmp_path / "batch")
        return arrays["samples"], arrays["labels"].tolist()

    return made


def test_an_epoch_repeats_no_sample_and_a_test_skips_none(batch):
    epochs = [batch(NUMBERED, first)[1] + batch(NUMBERED, first + 1)[1] for first in (0, 2)]
    assert [len(set(epoch)) for epoch in epochs] == [16, 16]
    assert epochs[0] != epochs[1]
    tested = [label for n in range(3) for label in batch(NUMBERED, n, is_training=False)[1]]
    assert sorted(tested) == list(range(20))


def test_a_batch_depends_on_the_seed_and_not_on_who_makes_it(batch):
    plain, labels = batch(NUMBERED, 1)
    assert np.allclose(plain, NUMBERED.samples[labels])
    varied, again = (batch(NUMBERED, 1, processes=count, augment=True) for count in (0, 2))
    assert varied[1] == again[1] == labels != batch(NUMBERED, 1, seed=1)[1]
    assert np.array_equal(varied[0], again[0])
    assert not np.allclose(varied[0], plain)
    tested, labels = batch(NUMBERED, is_training=False, augment=True)
    assert np.allclose(tested, NUMBERED.samples[labels])


def test_images_are_standardised_and_fitted_to_the_network(batch):
    grey = {"samples": np.full((8, 1, 4, 4), 204, np.uint8), "labels": np.arange(8)}
    statistics = (0.2, 0.4, 0.6), (0.1, 0.2, 0.4)
    samples, _ = batch(Dataset("arrays", {"train": grey}, 8), statistics=statistics)
    assert samples.shape == (8, 3, 8, 8)
    assert np.allclose(samples.transpose(0, 2, 3, 1), [6, 2, 0.5])


def test_odd_images_come_out_in_their_colours(batch, tmp_path):
    images = {
        "a/grey.JPEG": (encoded((90, 90, 90), "L", "JPEG"), (90, 90, 90)),
        "b/cmyk.JPEG": (encoded((200, 30, 60), "CMYK", "JPEG"), (200, 30, 60)),
        "c/png.JPEG": (encoded((10, 220, 40), "RGBA", "PNG"), (10, 220, 40)),
        "d/palette.gif": (encoded((255, 0, 0), "P", "GIF", size=(1, 1)), (255, 0, 0)),
    }
    root = write_files(tmp_path / "photos", {name: raw for name, (raw, _) in images.items()})
    samples, labels = batch(open_dataset(None, root, Progress()), batch_size=4, augment=True)
    colours = np.array([colour for _, colour in images.values()])
    assert np.abs(samples - colours[labels][:, :, None, None]).max() <= 3


@pytest.mark.parametrize("raw", [b"", b"<html>", encoded("red", kind="JPEG", size=(99, 99))[:-40]])
def test_a_corrupt_image_is_named(batch, tmp_path, raw):
    root = write_files(tmp_path / "photos", {"a/1.jpg": encoded("red"), "b/2.jpg": raw})
    with pytest.raises(BadSource, match=r"cannot read \S*photos/b/2\.jpg"):
        batch(open_dataset(None, root, Progress()), batch_size=2, processes=1)


@pytest.mark.parametrize("first", [0, 1])
def test_shards_that_tensorflow_wrote(lab, batch, tmp_path, first):
    for number in range(2):
        shard, labels = tmp_path / f"train-0000{number}-of-00002", range(4 * number, 4 * number + 4)
        lab.worker("tensorflow", "infer").rpc().write_shard(
            path=str(shard),
            images=[encoded((10 * label, 0, 0)).hex() for label in labels],
            labels=[first + label for label in labels],
        )
    dataset = open_dataset("imagenet", tmp_path, Progress())
    samples, labels = batch(dataset)
    assert sorted(labels) == list(range(8))
    assert np.allclose(samples[:, 0, 0, 0], 10 * np.array(labels))
    raw = shard.read_bytes()
    shard.write_bytes(raw.replace(b"IEND", b"IENd"))
    with pytest.raises(BadSource, match=f"{shard.name} at byte .*checksum"):
        batch(dataset)
    shard.write_bytes(raw[:-3])
    with pytest.raises(UsageError, match=f"{shard.name}: it is cut short"):
        open_dataset("imagenet", tmp_path, Progress())
