"""Cached environments, made from a recipe's pins."""

import ctypes
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from samegraph.environments.maven import fetching_command, proxy_credentials
from samegraph.environments.pip_settings import uv_flags, uv_variables
from samegraph.environments.recipes import Recipe
from samegraph.errors import NotInstalled, Unavailable
from samegraph.files.cache import cache_folder, environments_root, fingerprint, locked
from samegraph.files.ownership import make_own
from samegraph.privacy import without_credentials
from samegraph.progress import Progress
from samegraph.system.process_guard import guarded_process, how_it_ended

MARKER = "complete"
"""The name of the file that is written into an environment's folder once it is installed."""
_PYTHON_PATHS = ("PYTHONPATH", "PYTHONHOME")


class Environment:
    """The cached environment of a recipe.

    It is built in place under a lock, and counts as absent until its marker file is written.
    """

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        pins = recipe.packages + recipe.conda + recipe.conda_alone + recipe.jars
        key = fingerprint(pins, sys.platform, platform.machine())
        self.folder = environments_root() / f"{recipe.name}-{key}"
        kind = "conda" if recipe.has_own_python else "venv"
        self.python = self.folder / kind / "bin" / "python"
        self._marker = self.folder / MARKER

    def is_ready(self) -> bool:
        """Whether it is completely installed."""
        return self._marker.exists() and self.python.exists()

    def variables(self, usual: dict[str, str]) -> dict[str, str]:
        """Environment variables under which it finds only its own packages and libraries."""
        variables = {name: x for name, x in usual.items() if name not in _PYTHON_PATHS}
        # The libraries of NVIDIA's wheels, and those that `_Installation._link` has linked.
        patterns = ("venv/lib/*/site-packages/nvidia/*/lib", "system")
        own = sorted(str(folder) for pattern in patterns for folder in self.folder.glob(pattern))
        if path := os.pathsep.join(filter(None, [*own, usual.get("LD_LIBRARY_PATH")])):
            variables["LD_LIBRARY_PATH"] = path
        if self.recipe.has_own_python:
            variables["PYTHONNOUSERSITE"] = "1"
        if self.recipe.jars:
            variables["JAVA_HOME"] = str(self.folder / "conda" / "lib" / "jvm")
            variables["CLASSPATH"] = str(self.folder / "jars" / "*")
        return variables

    def install(self, progress: Progress, log: Path) -> None:
        """Install it, unless another run does so first. Raises `Unavailable` on failure."""
        uv = find_uv()
        waiting = f"Waiting for another run to install {self.recipe.name}"
        with claimed(self.folder, lambda: progress.step(waiting)):
            if self.is_ready():
                return
            progress.step(f"Installing {self.recipe.name} (once)")
            self._marker.unlink(missing_ok=True)
            shutil.rmtree(self.folder, ignore_errors=True)
            try:
                make_own(self.folder)
                _Installation(self, progress, log).run(uv)
                self._marker.touch()
            except OSError as error:
                raise Unavailable(f"could not install {self.recipe.name}: {error}") from error
            finally:
                if not self._marker.exists():
                    shutil.rmtree(self.folder, ignore_errors=True)


@contextmanager
def claimed(folder: Path, on_wait: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Hold the lock that a run needs to install or remove this environment."""
    with ExitStack() as held:
        try:
            lock = cache_folder("environments") / f"{folder.name}.lock"
            held.enter_context(locked(lock, on_wait))
        except OSError as error:
            raise Unavailable(f"cannot change {folder}: {error.strerror}") from error
        yield


class _Installation:
    """The steps that fill one environment's folder. Their output goes to the log."""

    def __init__(self, environment: Environment, progress: Progress, log: Path) -> None:
        self._environment, self._progress, self._log = environment, progress, log
        self._recipe, self._folder = environment.recipe, environment.folder

    def run(self, uv: str) -> None:
        recipe = self._recipe
        python = str(self._environment.python)
        if recipe.conda:
            prefix = self._from_conda_forge("conda", *recipe.conda, "--alone", *recipe.conda_alone)
            self._link(prefix, recipe.links)
            if recipe.jars:
                maven = fetching_command(prefix, recipe.jars, self._folder / "jars")
                self._call(maven, self._environment.variables(os.environ | proxy_credentials()))
        if not recipe.has_own_python:
            self._make_venv(uv)
            # Compile bytecode now: where Python writes none, each import is several times slower.
            install = [uv, "pip", "install", "-p", python, *uv_flags()]
            self._call([*install, *recipe.packages], {"UV_COMPILE_BYTECODE": "1"} | uv_variables())
        elif recipe.packages:  # use pip, since this Python is too old for uv
            install = [python, "-m", "pip", "install", "--no-deps", *recipe.packages]
            self._call(install, self._environment.variables(dict(os.environ)))
        needed = recipe.system_libraries if sys.platform == "linux" else ()
        if missing := [name for name in needed if not _loads(name)]:
            prefix = self._from_conda_forge("libraries", "libgcc", "libgomp")
            self._link(prefix, [(name, name) for name in missing])

    def _link(self, prefix: Path, links: Sequence[tuple[str, str]]) -> None:
        """Link each (name, file) in the folder `system` to a library of the conda `prefix`."""
        for name, file in links:
            (self._folder / "system").mkdir(exist_ok=True)
            (self._folder / "system" / name).symlink_to(Path("..", prefix.name, "lib", file))

    def _make_venv(self, uv: str) -> None:
        create = [uv, "venv", "--no-project", "venv", "--python"]
        if sys.version_info.minor <= self._recipe.newest_python:
            self._call([*create, sys.executable])
            return
        version = f"3.{self._recipe.newest_python}"
        # Use a Python that is already installed, or else conda-forge's. uv would download one from
        # a site that the user's mirrors do not cover.
        try:
            self._call([*create, version, "--no-python-downloads"])
        except Unavailable:
            prefix = self._from_conda_forge("python", f"python={version}")
            self._call([*create, str(prefix / "bin" / "python")])

    def _from_conda_forge(self, name: str, *specs: str) -> Path:
        """Make a conda environment in the subfolder `name`, and return its path."""
        self._progress.detail(f"fetching {specs[0]} and what goes with it from conda-forge")
        script = Path(__file__).with_name("conda.py")
        self._call([sys.executable, "-P", str(script), str(self._folder / name), *specs])
        return self._folder / name

    def _call(self, command: Sequence[str], variables: dict[str, str] | None = None) -> None:
        lines = []
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        started = guarded_process(command, cwd=self._folder, env=variables, **streams)
        with started as process, self._log.open("a", encoding="utf-8") as log:
            for line in process.stdout or ():
                lines.append(without_credentials(line.decode(errors="replace").strip()))
                log.write(f"{lines[-1]}\n")
                self._progress.detail(lines[-1])
            if code := process.wait():
                cause = installers_failure(code, " ".join(lines[-4:]))
                name = self._recipe.name
                raise Unavailable(f"could not install {name}: {cause}; see {self._log}")


def installers_failure(code: int, output: str) -> str:
    """Why an installer failed: the end of its output, or else its exit code or signal."""
    words = " ".join(without_credentials(output).split())[-300:]
    return words if words and code > 0 else f"the installer {how_it_ended(code)}"


def find_uv() -> str:
    """The path of the uv program. Raises `NotInstalled` if there is none."""
    try:
        import uv

        return uv.find_uv_bin()
    except (ImportError, FileNotFoundError):
        if on_path := shutil.which("uv"):
            return on_path
        raise NotInstalled("installing a framework takes uv: `pip install uv`") from None


def _loads(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True
