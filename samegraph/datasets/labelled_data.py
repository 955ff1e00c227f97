"""A run's data set, made to agree with its weights: splits, labels and preprocessing.

A data set has the splits "train" and "test", or a single one, "all". Samples are hashed so that no
weights are tested on a sample that they were trained on. A model's head is its last layer, with one
output for each class.
"""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from samegraph.config.identity import hash_of
from samegraph.datasets.compatibility import check_head_is_trained, count_classes, with_classes_of
from samegraph.errors import UsageError
from samegraph.files.cache import fingerprint
from samegraph.graph.model import Array
from samegraph.graph.store import index_of
from samegraph.models.prepared_model import PreparedModel
from samegraph.models.reference_client import ReferenceClient
from samegraph.plugins import load_plugin
from samegraph.run_config import RunConfig
from samegraph.training.checkpoint_manager import earlier_checkpoints
from samegraph.training.checkpoints import Checkpoint
from samegraph.training.classifier import Classifier
from samegraph.training.labels import check_order_is_certain, outputs_by_name, outputs_by_order

if TYPE_CHECKING:
    from samegraph.training.exporting import ExportedMetadata

_IMAGENET_CLASSES = 1000
# With at most this many distinct samples, a data set counts as discrete: see `_identifying`.
_FEW_VALUES = 64


class LabelledData:
    """Opens the data set, chooses its test samples, and maps its labels to the model's outputs.

    Create it before the network is built, since it may set the number of classes.
    """

    def __init__(self, config: RunConfig, reference: ReferenceClient) -> None:
        assert config.data is not None
        self.config = config
        self._progress = reference.progress
        self._finding = load_plugin("data.finding")
        self._trains = config.hyperparameters is not None
        self._evaluates = config.streams_data and not self._trains
        name, path = config.data.name, config.data.path
        self.dataset = self._finding.open_dataset(name, path, self._progress)
        self.checkpoint = Checkpoint(config.checkpoint) if config.checkpoint else None
        """The opened file of `--checkpoint`, if that was given."""
        self.known = self._known_classifier(config, reference)
        """What is known of the starting weights: their classes and their preprocessing."""
        if self._evaluates and not self.checkpoint:
            check_head_is_trained(config.model, self.known)
        else:
            self.config = with_classes_of(self.dataset, config)
        self.class_names: list[str] = []
        """The class name of each of the model's outputs. Empty if they have no names."""
        self.trained_samples = self._earlier_samples()
        """The hashes of the samples that the weights have learnt from, or will."""
        self.digest = ""
        """The hash of the splits as they were found; for image files, of their names only."""
        self.samples_hash: str | None = None
        """The hash of every sample that is read, and of its label."""
        if self._trains:
            self._split_for_training()
        elif self._evaluates:
            self._split_for_evaluation()

    @cached_property
    def _exported(self) -> "ExportedMetadata":
        from samegraph.training.exporting import ExportedMetadata  # slow to import

        return ExportedMetadata(Path(self.config.model.location))

    def _known_classifier(self, config: RunConfig, reference: ReferenceClient) -> Classifier:
        """Ask the checkpoints, then an ONNX file's metadata, and then the model's library."""
        spec = config.model
        for checkpoint in [*earlier_checkpoints(config), *filter(None, [self.checkpoint])]:
            if found := checkpoint.classifier():
                return found
        if spec.kind == "onnx":
            return self._exported.classifier()
        if not (spec.has_trained_weights or spec.kind == "hub"):
            return Classifier()
        known = reference.rpc(f"Reading the preprocessing of {spec.name}").classifier(spec)
        if spec.kind == "hf" and self.dataset.samples is None and not known.mean:
            raise UsageError(f"{spec.name} has no preprocessor_config.json to prepare images by")
        if self.checkpoint:  # a state dict, whose head is not the library's
            return Classifier(mean=known.mean, deviation=known.deviation, crop=known.crop)
        return known

    def _earlier_samples(self) -> Array:
        """The hashes of the samples that the starting weights were trained on, if recorded."""
        if self.checkpoint:
            return self.checkpoint.trained_samples
        if self.config.model.kind == "onnx":
            return self._exported.trained_samples()
        return np.empty(0, "<u8")

    def _split_for_training(self) -> None:
        if set(self.dataset.splits) == {"test"}:
            raise UsageError(f"{self.dataset.name} has only test samples, and none to train on")
        self.dataset = self._finding.with_test_split(self.dataset)
        train, test = self._hashes("train"), self._hashes("test")
        # A test split that only copies training samples is replaced by a held-out one.
        if np.isin(test, _identifying(train, self.dataset)).all():
            without = replace(self.dataset, splits={"train": self.dataset.splits["train"]})
            self.dataset = self._finding.with_test_split(without)
            train, test = self._hashes("train"), self._hashes("test")
        self.digest = _digest(self.dataset)
        self.samples_hash = hash_of(self.digest, index_of({"train": train, "test": test}))
        self.trained_samples = np.union1d(self.trained_samples, _identifying(train, self.dataset))
        if self.config.eval_samples != 0:
            self._leave_out_trained("test", test)

    def _split_for_evaluation(self) -> None:
        held_out = self._finding.with_test_split(self.dataset)
        # If the weights were trained on this data set, test on the samples that were held out.
        if self.known.trained_on and self.known.trained_on == _digest(held_out):
            self.dataset = held_out
        elif set(self.dataset.splits) == {"train"}:
            raise UsageError(f"{self.dataset.name} has only training samples, and none to test on")
        split = "test" if "test" in self.dataset.splits else "all"
        if split == "all" and self.known.trained_on and not self.trained_samples.size:
            new = f"all of {self.dataset.name} is taken to be new to them"
            self._warn(f"The weights do not list their training samples, and {new}.")
        hashes = self._hashes(split)
        self.samples_hash = hash_of(_digest(self.dataset), index_of({split: hashes}))
        self._leave_out_trained(split, hashes)

    def _hashes(self, split: str) -> Any:
        return load_plugin("data.sample_hashes").sample_hashes(self.dataset, split, self._progress)

    def _leave_out_trained(self, split: str, hashes: Array) -> None:
        dataset = self.dataset
        is_new = ~np.isin(hashes, self.trained_samples)
        if not is_new.any():
            raise UsageError(f"the weights were trained on every test sample of {dataset.name}")
        if not is_new.all():
            kept = {key: array[is_new] for key, array in dataset.splits[split].items()}
            self.dataset = replace(dataset, splits=dataset.splits | {split: kept})
            self._warn(
                f"{(~is_new).sum():,} of the {len(is_new):,} test samples in {dataset.name} are"
                " also training samples, and are left out of the test."
            )

    def _warn(self, warning: str) -> None:
        self.dataset = replace(self.dataset, warnings=[*self.dataset.warnings, warning])

    def map_labels(self, prepared: PreparedModel) -> None:
        """Relabel each class with the index of the model's output for it, or raise if unknown."""
        model = self.config.model.name
        outputs = count_classes(prepared.graph, model)
        if self._evaluates and not self.checkpoint and (random := prepared.info.untrained):
            raise UsageError(f"{model} has no trained weights for {random[0]}; `train` makes them")
        # If the model has a new head, forget the trained weights' classes.
        if self.known.classes not in (None, outputs):
            self.known = replace(self.known, classes=None, class_names=[], class_ids=[])
        if self.dataset.class_names:
            self._map_names(outputs)
        elif self._evaluates:
            self._check_numbers(outputs)
        if self._evaluates and outputs == _IMAGENET_CLASSES + 1 and not self.known.trained_on:
            self._allow_for_background()

    def _map_names(self, outputs: int) -> None:
        dataset, known, names = self.dataset, self.known, self.dataset.class_names
        numbers = outputs_by_name(names, known, outputs)
        if numbers is not None:
            self.class_names = known.class_names
        else:
            is_own_data = known.trained_on and known.trained_on == _digest(dataset)
            if self._evaluates and not is_own_data:
                check_order_is_certain(names, known, outputs, self.config.model.name)
            numbers = outputs_by_order(names, known, outputs)
            if sorted(numbers) == list(range(len(names))):
                self.class_names = [name for _, name in sorted(zip(numbers, names, strict=True))]
        table = np.array(numbers, np.int64)
        splits = {k: x | {"labels": table[x["labels"]]} for k, x in dataset.splits.items()}
        self.dataset = replace(dataset, splits=splits, classes=1 + max(numbers))

    def _check_numbers(self, outputs: int) -> None:
        """Refuse numeric labels for a library's classifier that has another number of classes."""
        dataset = self.dataset
        # Trust a number that the user gave. TFRecord labels are checked later, as they are read.
        is_trusted = self.config.keeps_classes or dataset.kind == "records"
        if self.known.classes and dataset.classes != outputs and not is_trusted:
            raise UsageError(
                f"the trained {self.config.model.name} knows {outputs:,} classes, and"
                f" {dataset.name} has {dataset.classes:,}; `train` teaches it new ones"
            )

    def _allow_for_background(self) -> None:
        """Shift or refuse labels for 1,001 outputs, whose first is mostly a background class."""
        dataset = self.dataset
        # The loader subtracts `first_label` from each label. With 0, labels 1 to 1,000 stay as they
        # are, and so skip the background's output.
        if dataset.kind == "records" and dataset.first_label == 1:
            self.dataset = replace(dataset, first_label=0)
        elif dataset.classes == _IMAGENET_CLASSES and not self.known.class_names:
            raise UsageError(
                f"{self.config.model.name} has 1,001 classes, and {dataset.name} 1,000; if its"
                " first is a background, number the classes from 1"
            )


def _digest(dataset: Any) -> str:
    return fingerprint({name: index_of(arrays) for name, arrays in dataset.splits.items()})


def _identifying(hashes: Array, dataset: Any) -> Array:
    """The hashes by which a training sample can be recognised in the test split.

    In discrete data, such as tokens, different samples can be equal, so repeated hashes are left
    out.
    """
    values, counts = np.unique(hashes, return_counts=True)
    samples = dataset.samples
    are_tokens = samples is not None and samples.ndim == 2 and samples.dtype.kind != "f"
    is_discrete = are_tokens or len(values) <= _FEW_VALUES
    return np.asarray(values[counts == 1] if is_discrete else values)
