"""What the folder of environments holds, and its removal."""

import os
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from samegraph.backends.registry import known_frameworks
from samegraph.backends.releases import framework_at
from samegraph.environments.cached import MARKER, Environment, claimed
from samegraph.environments.recipes import Recipe
from samegraph.errors import Unavailable, UsageError
from samegraph.files.cache import environments_root
from samegraph.files.ownership import is_own
from samegraph.names import choose

_NAME = re.compile(r"(.+)-[0-9a-f]{16}(\.partial)?")


@dataclass(frozen=True)
class CachedEnvironment:
    name: str
    folder: Path
    state: str
    """ready; unfinished; or outdated, if it was made from other pins than today's."""

    def size(self) -> int:
        """In bytes. Those that it shares with uv's or conda's cache count too."""
        files: dict[int, int] = {}
        for parent, _, names in os.walk(self.folder):
            for name in names:
                with suppress(OSError):
                    status = Path(parent, name).lstat()
                    files[status.st_ino] = status.st_size
        return sum(files.values())


def cached_environments() -> list[CachedEnvironment]:
    held = []
    for folder in sorted(environments_root().glob("*")):
        if (found := _NAME.fullmatch(folder.name)) and folder.is_dir():
            name, is_whole = found[1], _is_whole(folder)
            current = [Environment(x).folder for x in _recipes_named(name)]
            # The parent may be the user's. A name with the hash of our pins is a mark too.
            if not (is_own(folder) or folder in current):
                continue
            is_outdated = current and folder not in current
            state = "unfinished" if not is_whole else "outdated" if is_outdated else "ready"
            held.append(CachedEnvironment(name, folder, state))
    return held


def _recipes_named(name: str) -> list[Recipe]:
    frameworks = list(known_frameworks().values())
    if release := re.match(r"(\w+)@([\d.]+)", name):
        with suppress(UsageError):
            frameworks.append(framework_at(*release.groups()))
    return [x for framework in frameworks for x in framework.all_recipes if x.name == name]


def _is_whole(folder: Path) -> bool:
    """An add-on has no marker: it gets its name only once it is whole."""
    is_addon = any(folder.glob("*.dist-info")) and folder.suffix != ".partial"
    return is_addon or (folder / MARKER).exists()


def chosen_environments(words: list[str]) -> list[CachedEnvironment]:
    """A word is an environment's name, `outdated`, which takes in the unfinished, or `all`."""
    held = cached_environments()
    known = [*dict.fromkeys(each.name for each in held), "outdated", "all"]
    names = {choose("environment", word, known) for word in words}
    return [x for x in held if names & {"all", x.name, "outdated" * (x.state != "ready")}]


def remove(held: CachedEnvironment) -> None:
    def refuse() -> None:
        raise Unavailable(f"another run is installing {held.name}")

    with claimed(held.folder.with_name(held.folder.name.removesuffix(".partial")), refuse):
        if users := _users(held.folder):
            raise Unavailable(f"{held.name} is in use, by process {users[0]}")
        # First, so that a removal that is cut short leaves nothing that counts as ready.
        (held.folder / MARKER).unlink(missing_ok=True)
        if held.folder.is_symlink():
            held.folder.unlink()
        else:
            shutil.rmtree(held.folder)


def _users(folder: Path) -> list[int]:
    """Each run may reach it by another path. Its Python is a link to one outside it."""
    processes, real = psutil.process_iter(["cmdline"]), folder.resolve()
    programs = {x.pid: Path(x.info["cmdline"][0]) for x in processes if x.info["cmdline"]}
    return [
        pid
        for pid, program in programs.items()
        if folder.name in program.parts and program.parent.resolve().is_relative_to(real)
    ]
