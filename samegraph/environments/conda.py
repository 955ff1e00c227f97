"""A script that makes a conda-forge environment without conda: `conda.py PREFIX SPEC...`.

A spec after `--alone` is added without its dependencies, and is for x86-64 Linux. The mirror,
proxy and certificates are those of the user's conda settings.
"""

import asyncio
import os
import sys
from pathlib import Path
from typing import Any

import yaml
from rattler import Client, Config, Gateway, VirtualPackage, install, solve

_CHANNEL = "conda-forge"


def _conda_settings() -> dict[str, Any]:
    """The user's settings, from where conda and mamba look. A later file overrides an earlier."""
    home = Path.home()
    folders = ["/etc/conda", "/var/lib/conda", os.environ.get("CONDA_ROOT")]
    if conda := os.environ.get("CONDA_EXE"):
        folders.append(str(Path(conda).parent.parent))
    folders.append(f"{os.environ.get('XDG_CONFIG_HOME') or home / '.config'}/conda")
    folders += [str(home / ".conda"), str(home), os.environ.get("CONDA_PREFIX")]
    files = []
    for folder in map(Path, filter(None, folders)):
        files += [folder / ".condarc", folder / "condarc", folder / ".mambarc"]
        files += sorted(folder.glob("condarc.d/*.y*ml"))
    files += [Path(os.environ[name]) for name in ("CONDARC", "MAMBARC") if os.environ.get(name)]
    settings: dict[str, Any] = {}
    for file in filter(Path.is_file, files):
        try:
            settings |= yaml.safe_load(os.path.expandvars(file.read_bytes())) or {}
        except (yaml.YAMLError, TypeError, ValueError):  # not shown: it may quote a password
            sys.exit(f"cannot read conda's settings in {file}")
    for name in ("channel_alias", "ssl_verify"):
        if value := os.environ.get(f"CONDA_{name.upper()}"):
            settings[name] = value
    return settings


def _channel(settings: dict[str, Any]) -> str:
    """conda-forge, at its mirror if the settings name one."""
    for key in ("mirrored_channels", "custom_multichannels"):
        if urls := (settings.get(key) or {}).get(_CHANNEL):
            return str(urls[0])
    for channel in map(str, settings.get("channels") or ()):
        if "://" in channel and _CHANNEL in channel.rstrip("/").rpartition("/")[2]:
            return channel
    server = (settings.get("custom_channels") or {}).get(_CHANNEL) or settings.get("channel_alias")
    return f"{server.rstrip('/')}/{_CHANNEL}" if server else _CHANNEL


def _client(settings: dict[str, Any]) -> Client:
    for scheme, proxy in (settings.get("proxy_servers") or {}).items():
        if scheme in ("http", "https") and proxy:
            os.environ[f"{scheme.upper()}_PROXY"] = proxy
    config = Config()
    verify = str(settings.get("ssl_verify", True))
    if verify.lower() in ("false", "no", "0"):
        config.set("tls-no-verify", "true")
    elif (certificates := Path(verify).expanduser()).is_file():
        os.environ["SSL_CERT_FILE"] = str(certificates)
    return Client.from_config(config)


async def _create(prefix: str, *words: str) -> None:
    settings = _conda_settings()
    channels = [_channel(settings)]
    client = _client(settings)
    gateway = Gateway(client=client)
    split = words.index("--alone") if "--alone" in words else len(words)
    system = VirtualPackage.detect()
    records = await solve(channels, words[:split], gateway, virtual_packages=system)
    for spec in words[split + 1 :]:
        (found,) = await gateway.query(channels, ["linux-64"], [spec], recursive=False)
        if not found:
            sys.exit(f"conda-forge has no {spec}")
        records.append(found[0])
    await install(records, prefix, show_progress=False, client=client)


if __name__ == "__main__":
    asyncio.run(_create(*sys.argv[1:]))
    # Exit without shutting the interpreter down, which rattler's remaining threads could crash.
    os._exit(0)
