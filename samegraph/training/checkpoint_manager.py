"""Where one backend's checkpoint is kept, and whether an earlier one there is of the same run."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from samegraph.config.identity import Identity, content_hash, differences
from samegraph.errors import UsageError
from samegraph.files.cache import cache_root, locked, remove_drafts
from samegraph.files.paths import check_replaceable
from samegraph.graph.model import Array, Arrays
from samegraph.results.measures import Training
from samegraph.run_config import RunConfig
from samegraph.training.checkpoints import Checkpoint, CheckpointMetadata, write_checkpoint

_BARE_HASHES = ("network", "data", "starting weights")
_ADVICE = "give another --checkpoint-dir, and start from its weights with --checkpoint"


@contextmanager
def claimed(folder: Path | None) -> Iterator[None]:
    """Hold `--checkpoint-dir`, if there is one, against other runs."""

    def refuse() -> None:
        raise UsageError(f"--checkpoint-dir: another run is using {folder}")

    if folder is None:
        yield
        return
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder / ".lock", refuse):
        remove_drafts(folder)
        yield


def _weights_home() -> Path:
    """In the working folder, or in the cache if that is read-only."""
    home = Path.cwd() / "samegraph-checkpoints"
    nearest = home if home.exists() else home.parent
    is_usable = nearest.is_dir() and os.access(nearest, os.W_OK)
    return home if is_usable else cache_root() / "checkpoints"


def new_weights_folder(model: str) -> Path:
    """A name that no other run has. The folder is made with its first checkpoint."""
    name = re.sub(r"[^\w.+-]+", "-", Path(model).name)[:60]
    return _weights_home() / f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"


def earlier_checkpoints(config: RunConfig) -> list[Checkpoint]:
    """Those in `--checkpoint-dir` that this plan would resume."""
    folder = config.checkpoint_dir
    paths = (
        [folder / f"{backend.label}.safetensors" for backend in config.backends] if folder else []
    )
    return [Checkpoint(path) for path in paths if path.exists()]


class CheckpointManager:
    def __init__(
        self, folder: Path, label: str, notes: CheckpointMetadata, trained_samples: Array
    ) -> None:
        self.path, self._trained_samples = folder / f"{label}.safetensors", trained_samples
        self._notes = replace(notes, settings=dict(notes.settings))
        check_replaceable(self.path, ())
        self.require({"backend": label})

    def earlier(self) -> Checkpoint | None:
        return Checkpoint(self.path) if self.path.exists() else None

    def require(self, settings: Identity) -> None:
        """Add to what makes this run itself, and refuse the checkpoint of any other."""
        self._notes.settings |= settings
        if not (earlier := self.earlier()):
            return
        found = earlier.notes
        if not (found and found.settings and found.training and found.training.milestones):
            raise UsageError(f"{self.path} is not of a run that can be resumed; {_ADVICE}")
        if changes := differences(_worded(found.settings), _worded(self._notes.settings)):
            self.refuse("; ".join(changes))

    def refuse(self, difference: str) -> NoReturn:
        raise UsageError(f"{self.path} is of a run with {difference}; {_ADVICE}")

    def write(self, training: Training, tensors: Arrays) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        notes = replace(self._notes, training=replace(training, checkpoint=None))
        write_checkpoint(self.path, notes, tensors, self._trained_samples)


def _worded(settings: Identity) -> Identity:
    hashes = [name for name in _BARE_HASHES if name in settings]
    others = {name: x for name, x in settings.items() if name not in hashes}
    return others | {f"the {name}": content_hash(settings[name]) for name in hashes}
