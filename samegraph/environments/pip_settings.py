"""Gives uv the index, proxy and certificates of the user's pip settings, which uv does not read.

Standard library only.
"""

import configparser
import os
import sys
from pathlib import Path
from urllib.parse import urlsplit

from samegraph.environments.checkout import users_python
from samegraph.errors import UsageError

# For each of pip's options, the environment variables that give it to uv.
_UV_NAMES = {
    "index-url": ("UV_DEFAULT_INDEX",),
    "extra-index-url": ("UV_INDEX",),
    "trusted-host": ("UV_INSECURE_HOST",),
    "client-cert": ("SSL_CLIENT_CERT",),
    "cert": ("SSL_CERT_FILE",),
    "proxy": ("HTTPS_PROXY", "HTTP_PROXY"),
}
_UV_INDEXES = {"UV_DEFAULT_INDEX", "UV_INDEX", "UV_INDEX_URL", "UV_EXTRA_INDEX_URL"}


def uv_variables() -> dict[str, str]:
    """The environment variables for uv. An index that the user set for uv overrides pip's."""
    variables = dict(os.environ)
    settings = _pip_settings()
    if _has_own_index():
        settings.pop("index-url", None)
        settings.pop("extra-index-url", None)
    for option, names in _UV_NAMES.items():
        if value := settings.get(option):
            variables |= dict.fromkeys(names, " ".join(value.split()))
    if "extra-index-url" in settings:  # as pip does, try the next index if one lacks the version
        variables.setdefault("UV_INDEX_STRATEGY", "unsafe-first-match")
    return variables


def uv_flags() -> list[str]:
    """The flags for `uv pip` that install from a folder of wheels."""
    settings = _pip_settings()
    flags = []
    for link in settings.get("find-links", "").split():
        folder = Path(link).expanduser().absolute()
        if urlsplit(link).scheme:
            flags.append(f"--find-links={link}")
        elif folder.exists():  # skip a missing folder, as pip does
            flags.append(f"--find-links={folder}")
    if settings.get("no-index", "").lower() in ("1", "true", "yes", "on"):
        flags.append("--no-index")
    return flags


def _config_home() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")


def _has_own_index() -> bool:
    """Whether the user has set an index for uv itself."""
    files = [Path("/etc/uv/uv.toml"), _config_home() / "uv/uv.toml"]
    files.append(Path(os.environ.get("UV_CONFIG_FILE", os.devnull)))
    in_a_file = any(file.is_file() and b"index" in file.read_bytes() for file in files)
    return in_a_file or any(os.environ.get(name) for name in _UV_INDEXES)


def _pip_settings() -> dict[str, str]:
    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read(_pip_files(), encoding="utf-8-sig")
    except (configparser.Error, UnicodeError) as error:
        raise UsageError(f"cannot read pip's settings: {error}") from error
    pairs = [pair for x in ("global", "install") if x in parser for pair in parser.items(x)]
    pairs += [(name[4:], x) for name, x in os.environ.items() if name.startswith("PIP_")]
    return {name.lower().replace("_", "-"): value for name, value in pairs if value}


def _pip_files() -> list[Path]:
    """pip's configuration files, in its order: a later one overrides an earlier."""
    chosen = os.environ.get("PIP_CONFIG_FILE")
    if chosen == os.devnull:
        return []
    shared = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)
    folders = [*(Path(folder, "pip") for folder in shared), Path("/etc")]
    # As pip does, skip the per-user files if PIP_CONFIG_FILE names a file that exists.
    if not (chosen and Path(chosen).exists()):
        folders += [Path.home() / ".pip", _config_home() / "pip"]
        if sys.platform == "darwin":
            folders.append(Path.home() / "Library/Application Support/pip")
    folders.append(Path(users_python()).parent.parent)
    return [folder / "pip.conf" for folder in folders] + ([Path(chosen)] if chosen else [])
