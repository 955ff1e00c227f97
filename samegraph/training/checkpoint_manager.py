"""Saves each backend's checkpoint, and checks that an existing one is from the same run."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from samegraph.config.identity import Identity, differences, hash_of
from samegraph.errors import UsageError
from samegraph.files.cache import cache_root, locked, remove_drafts
from samegraph.files.paths import check_replaceable
from samegraph.graph.model import Array, Arrays
from samegraph.names import file_stem
from samegraph.results.measures import Training
from samegraph.run_config import RunConfig
from samegraph.training.checkpoints import Checkpoint, CheckpointMetadata, write_checkpoint

# The settings whose values a checkpoint stores as hashes without the `sha256:` prefix.
_BARE_HASHES = ("network", "data", "starting weights")
_ADVICE = "give another --checkpoint-dir, and start from its weights with --checkpoint"


@contextmanager
def claimed(folder: Path | None) -> Iterator[None]:
    """Lock `--checkpoint-dir`, if there is one, against other runs."""

    def refuse() -> None:
        raise UsageError(f"--checkpoint-dir: another run is using {folder}")

    if folder is None:
        yield
        return
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder / ".lock", refuse):
        remove_drafts(folder)
        yield


def weights_home() -> Path:
    """The default place for weights: the working folder, or the cache if that is read-only."""
    root = Path.cwd() / "samegraph-checkpoints"
    nearest = root if root.exists() else root.parent
    is_usable = nearest.is_dir() and os.access(nearest, os.W_OK)
    return root if is_usable else cache_root() / "checkpoints"


def new_weights_folder(home: Path, model: str) -> Path:
    """A unique path for this run's weights. The folder is created with its first checkpoint."""
    name = re.sub(r"[^\w.+-]+", "-", Path(model).name)[:60]
    return home / f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"


def earlier_checkpoints(config: RunConfig) -> list[Checkpoint]:
    """The checkpoints in `--checkpoint-dir` that this run would resume from."""
    if not config.checkpoint_dir:
        return []
    paths = [_path_of(config.checkpoint_dir, x.label) for x in config.backends]
    return [Checkpoint(path) for path in paths if path.exists()]


class CheckpointManager:
    """Writes one backend's checkpoint, and refuses to resume from that of a different run."""

    def __init__(
        self, folder: Path, label: str, metadata: CheckpointMetadata, trained_samples: Array
    ) -> None:
        self.path = _path_of(folder, label)
        self._trained_samples = trained_samples
        self._metadata = replace(metadata, settings=dict(metadata.settings))
        check_replaceable(self.path, ())
        # This also refuses, at once, an existing checkpoint of a different run.
        self.require({"backend": label})

    def earlier(self) -> Checkpoint | None:
        """The checkpoint that is already at `path`, if any."""
        return Checkpoint(self.path) if self.path.exists() else None

    def require(self, settings: Identity) -> None:
        """Add settings to this run's identity, and refuse an existing checkpoint that differs."""
        self._metadata.settings |= settings
        if not (earlier := self.earlier()):
            return
        found = earlier.metadata
        # `milestones` are the scores at each evaluation: the history that a resumed run extends.
        if not (found and found.settings and found.training and found.training.milestones):
            raise UsageError(f"{self.path} is not of a run that can be resumed; {_ADVICE}")
        if changes := differences(_marked(found.settings), _marked(self._metadata.settings)):
            self.refuse("; ".join(changes))

    def refuse(self, difference: str) -> NoReturn:
        """Raise `UsageError`, because the existing checkpoint differs from this run in this way."""
        raise UsageError(f"{self.path} is of a run with {difference}; {_ADVICE}")

    def write(self, training: Training, tensors: Arrays) -> None:
        """Replace the checkpoint with these tensors and this training history."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        metadata = replace(self._metadata, training=replace(training, checkpoint=None))
        write_checkpoint(self.path, metadata, tensors, self._trained_samples)


def _path_of(folder: Path, label: str) -> Path:
    return folder / f"{file_stem(label)}.safetensors"


def _marked(settings: Identity) -> Identity:
    """Add the prefix to hashes stored without it, so that `differences` does not print them."""
    hashes = [name for name in _BARE_HASHES if name in settings]
    others = {name: x for name, x in settings.items() if name not in hashes}
    return others | {f"the {name}": hash_of(settings[name]) for name in hashes}
