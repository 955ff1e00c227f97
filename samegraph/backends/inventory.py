"""Lists and removes the cached environments."""

import os
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from samegraph.backends.registry import find_series, known_frameworks
from samegraph.backends.releases import framework_at
from samegraph.environments.cached import MARKER, Environment, claimed
from samegraph.environments.recipes import Recipe
from samegraph.errors import Unavailable, UsageError
from samegraph.files.cache import environments_root
from samegraph.files.ownership import is_own
from samegraph.names import choose

# A folder is named NAME-HASH, after its pins. An add-on, which is a single package that is
# installed outside any environment, has the suffix .partial while it is being installed.
_NAME = re.compile(r"(.+)-[0-9a-f]{16}(\.partial)?")


@dataclass(frozen=True)
class CachedEnvironment:
    """A folder in the cache of environments."""

    name: str
    folder: Path
    state: str
    """ready; unfinished; or outdated, if it was made from other pins than today's."""

    def size(self) -> int:
        """Its size in bytes, including files that it shares with uv's or conda's cache."""
        files: dict[int, int] = {}
        for parent, _, names in os.walk(self.folder):
            for name in names:
                with suppress(OSError):
                    status = Path(parent, name).lstat()
                    files[status.st_ino] = status.st_size
        return sum(files.values())


def cached_environments() -> list[CachedEnvironment]:
    """The environments and add-ons that samegraph has installed, or begun to."""
    held = []
    for folder in sorted(environments_root().glob("*")):
        if (found := _NAME.fullmatch(folder.name)) and folder.is_dir():
            current = [Environment(x).folder for x in _recipes_named(found[1])]
            # Skip the user's own folders. Ours have the file that `make_own` leaves, or are named
            # after the current pins.
            if is_own(folder) or folder in current:
                state = "outdated" if current and folder not in current else "ready"
                state = state if _is_complete(folder) else "unfinished"
                held.append(CachedEnvironment(found[1], folder, state))
    return held


def _recipes_named(name: str) -> list[Recipe]:
    """The current recipes of this name, which may include a release, as in pytorch@2.9."""
    frameworks = list(known_frameworks().values())
    if release := re.match(r"(\w+)@([\d.]+)", name):
        with suppress(UsageError):
            frameworks.append(framework_at(find_series(release[1]), release[2]))
    return [x for framework in frameworks for x in framework.all_recipes if x.name == name]


def _is_complete(folder: Path) -> bool:
    """Whether the install finished. An add-on has no marker, and is renamed when complete."""
    is_addon = any(folder.glob("*.dist-info")) and folder.suffix != ".partial"
    return is_addon or (folder / MARKER).exists()


def chosen_environments(words: list[str]) -> list[CachedEnvironment]:
    """The environments that the words select: a name, `all`, or `outdated` (also unfinished)."""
    held = cached_environments()
    known = [*dict.fromkeys(each.name for each in held), "outdated", "all"]
    names = {choose("environment", word, known) for word in words}
    if "all" in names:
        return held
    return [x for x in held if x.name in names or ("outdated" in names and x.state != "ready")]


def remove(held: CachedEnvironment) -> None:
    """Delete an environment. Raises `Unavailable` if it is in use or being installed."""

    def refuse() -> None:
        raise Unavailable(f"another run is installing {held.name}")

    with claimed(held.folder.with_name(held.folder.name.removesuffix(".partial")), refuse):
        if users := _users(held.folder):
            raise Unavailable(f"{held.name} is in use, by process {users[0]}")
        # Delete the marker first, so that an interrupted removal leaves nothing that looks ready.
        (held.folder / MARKER).unlink(missing_ok=True)
        if held.folder.is_symlink():
            held.folder.unlink()
        else:
            shutil.rmtree(held.folder)


def _users(folder: Path) -> list[int]:
    """The ids of the processes that run a program in this folder.

    Each program's folder is resolved, since runs may reach it by different paths. The program
    itself is not, since an environment's Python is a link to one outside it.
    """
    commands = {x.pid: x.info["cmdline"] for x in psutil.process_iter(["cmdline"])}
    programs = {pid: Path(command[0]) for pid, command in commands.items() if command}
    candidates = {pid: path.parent for pid, path in programs.items() if folder.name in path.parts}
    return [pid for pid, x in candidates.items() if x.resolve().is_relative_to(folder.resolve())]
