"""A study: all the cells that one command runs.

A cell is one model, batch size and mode, on all the chosen backends.
"""

from dataclasses import dataclass, field
from pathlib import Path

from samegraph.config.identity import Identity, files_hash, hash_of, key_of
from samegraph.config.option_groups import flag_of
from samegraph.config.settings import Use
from samegraph.enums import Mode
from samegraph.models.files_read import files_read
from samegraph.privacy import without_home
from samegraph.run_config import RunConfig
from samegraph.study.cluster.connection import Cluster


@dataclass(frozen=True)
class Study:
    """The configs of one command, and the files that it writes."""

    configs: list[RunConfig]
    outputs: dict[str, Path] = field(default_factory=dict)
    """The files to write, by the option that names them."""
    resume: bool = False
    """Whether to keep the finished cells of the existing `--json` file."""
    cluster: Cluster | None = None
    warnings: list[str] = field(default_factory=list)
    """The warnings from planning, which are copied into the results."""

    def cells(self) -> dict[str, tuple[RunConfig, Mode]]:
        """Each cell's config and mode, by the cell's key. A cell asked for twice appears once."""
        cells: dict[str, tuple[RunConfig, Mode]] = {}
        for config in self.configs:
            for mode in config.modes:
                # Only a --json file can be resumed, so only then are the files worth hashing.
                identity = cell_identity(config, mode, reads_files="json" in self.outputs)
                cells.setdefault(key_of(identity), (config, mode))
        return cells


def cell_identity(config: RunConfig, mode: Mode, reads_files: bool = True) -> Identity:
    """Identify a cell by its options and file hashes, for `--resume` to compare. Loads no model.

    With `reads_files` off, paths are hashed instead of file contents, which is enough to tell
    cells apart within one run.
    """
    model, backends = config.model, config.backends_for(mode)
    identity: Identity = {
        "command": config.command,
        "--model": without_home(model.name),
        "--mode": mode,
        # Backends that came from `all` or `installed` are listed separately, because a run may
        # leave those out as unsupported and still succeed.
        "--backends": [backend.label for backend in backends if backend.named],
        "backends from a group": [backend.label for backend in backends if not backend.named],
        "--python": {name: without_home(path) for name, path in config.pythons.items()} or None,
        "--shape": [f"{name}={'x'.join(map(str, x))}" for name, x in sorted(config.shapes.items())],
        "--input": config.input_values or None,
        "--num-classes": model.classes,
        "--input-size": list(model.size),
        "--dataset": config.data and (config.data.name or "a folder or file"),
        # The remaining flags declare for themselves whether they enter the resume key.
        **config.settings.key(Use.RESUME_KEY, mode),
        **config.options.resume_key(),
    }
    # Data sets without a name share the label above, so add the path to tell them apart.
    if config.data and config.data.path:
        identity["--data-dir"] = without_home(str(config.data.path))
    if replication := config.replication:
        identity["--hosts"] = replication.hosts
        identity["--variable-update"] = replication.update
        identity["--bucket-mb"] = replication.bucket_mb
        identity["--local-parameter-device"] = replication.parameter_device
        identity["GPUs"] = [str(gpu) for gpu in config.gpus]
    if config.hyperparameters:
        identity |= {flag_of(name): x for name, x in vars(config.hyperparameters).items()}
    # `name` is the files' role, such as `--inputs` or "the model's file".
    for name, files in files_read(config, with_external_data=reads_files).items():
        if files:
            identity[name] = files_hash(files) if reads_files else hash_of(*map(str, files))
        else:
            identity[name] = None
    return identity
