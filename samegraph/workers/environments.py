"""Cached virtual environments, made with uv from a recipe's pins."""

import ctypes
import platform
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from samegraph.cache import cache_folder, cache_root, fingerprint, locked
from samegraph.errors import NotInstalled, Unavailable
from samegraph.progress import Progress
from samegraph.workers.frameworks import Recipe
from samegraph.workers.lifeline import tied_process


class Environment:
    """Built in place under a lock. Until its last file is written, it counts as absent."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        key = fingerprint(recipe.packages, sys.platform, platform.machine())
        self.folder = cache_root() / "environments" / f"{recipe.name}-{key}"
        self.python = self.folder / "venv" / "bin" / "python"
        self._marker = self.folder / "complete"

    def is_ready(self) -> bool:
        return self._marker.exists() and self.python.exists()

    def library_folders(self) -> list[Path]:
        """Where its shared libraries lie that the loader would not find by itself."""
        patterns = ("venv/lib/*/site-packages/nvidia/*/lib", "system")
        return sorted(folder for pattern in patterns for folder in self.folder.glob(pattern))

    def install(self, progress: Progress, log: Path) -> None:
        uv = find_uv()
        lock = cache_folder("environments") / f"{self.folder.name}.lock"
        waiting = f"Waiting for another run to install {self.recipe.name}"
        with locked(lock, lambda: progress.step(waiting)):
            if self.is_ready():
                return
            progress.step(f"Installing {self.recipe.name} (once)")
            self._marker.unlink(missing_ok=True)
            shutil.rmtree(self.folder, ignore_errors=True)
            try:
                self.folder.mkdir()
                _Installation(self, progress, log).run(uv)
                self._marker.touch()
            except OSError as error:
                raise Unavailable(f"could not install {self.recipe.name}: {error}") from error
            finally:
                if not self._marker.exists():
                    shutil.rmtree(self.folder, ignore_errors=True)


class _Installation:
    def __init__(self, environment: Environment, progress: Progress, log: Path) -> None:
        self._environment, self._progress, self._log = environment, progress, log
        self._recipe, self._folder = environment.recipe, environment.folder

    def run(self, uv: str) -> None:
        self._make_venv(uv)
        python = ("--python", str(self._environment.python))
        # Without bytecode, every import would take several times as long where none is written.
        self._call([uv, "pip", "install", *python, "--compile-bytecode", *self._recipe.packages])
        if missing := missing_libraries(self._recipe):
            prefix = self._from_conda_forge("libraries", "libgcc", "libgomp")
            (self._folder / "system").mkdir()
            for name in missing:
                (self._folder / "system" / name).symlink_to(prefix / "lib" / name)

    def _make_venv(self, uv: str) -> None:
        create = [uv, "venv", "--no-project", "venv", "--python"]
        if sys.version_info.minor <= self._recipe.newest_python:
            self._call([*create, sys.executable])
            return
        version = f"3.{self._recipe.newest_python}"
        try:
            self._call([*create, version])
        except Unavailable:
            prefix = self._from_conda_forge("python", f"python={version}")
            self._call([*create, str(prefix / "bin" / "python")])

    def _from_conda_forge(self, name: str, *specs: str) -> Path:
        self._progress.detail(f"fetching {', '.join(specs)} from conda-forge")
        script = Path(__file__).with_name("conda.py")
        self._call([sys.executable, "-P", str(script), str(self._folder / name), *specs])
        return self._folder / name

    def _call(self, command: Sequence[str]) -> None:
        lines = []
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with (
            tied_process(command, cwd=self._folder, **streams) as process,
            self._log.open("ab") as log,
        ):
            for line in process.stdout or ():
                log.write(line)
                lines.append(line.decode(errors="replace").strip())
                self._progress.detail(lines[-1])
            if process.wait():
                ending = " ".join(lines[-4:])[-300:]
                raise Unavailable(
                    f"could not install {self._recipe.name}: {ending}; see {self._log}"
                )


def find_uv() -> str:
    try:
        import uv

        return uv.find_uv_bin()
    except (ImportError, FileNotFoundError):
        if on_path := shutil.which("uv"):
            return on_path
        raise NotInstalled("installing a framework takes uv: `pip install uv`") from None


def missing_libraries(recipe: Recipe) -> list[str]:
    return [
        name for name in recipe.system_libraries if sys.platform == "linux" and not _loads(name)
    ]


def _loads(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True
