"""Removes the environments that a search installs, and their downloads."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from samegraph.backends.inventory import cached_environments, remove
from samegraph.environments.cached import Environment
from samegraph.errors import Unavailable
from samegraph.files.cache import scratch_folder
from samegraph.run_config import BackendSpec


@dataclass(frozen=True)
class TemporaryInstalls:
    """Cleans up after each release, since one of PyTorch's can take 5 GB."""

    downloads: Path
    """uv's cache, unless the user has named another."""

    @contextmanager
    def environment(self, backend: BackendSpec) -> Iterator[None]:
        """Remove the backend's environment after the block, unless it was there before."""
        frameworks = [spec.framework for spec in backend.definition.runners.values()]
        environments = [Environment(x) for framework in frameworks for x in framework.all_recipes]
        new = {each.folder for each in environments if not each.is_ready()}
        try:
            yield
        finally:
            for held in cached_environments():
                if held.folder in new:
                    with suppress(Unavailable):  # another run is using it
                        remove(held)
            shutil.rmtree(self.downloads, ignore_errors=True)


@contextmanager
def temporary_installs() -> Iterator[TemporaryInstalls]:
    """Set uv up for environments that are used once, unless the user has set it otherwise.

    Its usual cache would keep a copy of every release, and compiling all bytecode would take longer
    than the trial.
    """
    with scratch_folder() as scratch:
        installs = TemporaryInstalls(scratch / "uv")
        settings = {"UV_CACHE_DIR": str(installs.downloads), "UV_COMPILE_BYTECODE": "0"}
        added = {name: value for name, value in settings.items() if name not in os.environ}
        os.environ.update(added)
        try:
            yield installs
        finally:
            for name in added:
                del os.environ[name]
