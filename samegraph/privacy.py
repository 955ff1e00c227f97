"""Keeps home paths, host names and credentials out of shared files. Standard library only."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

_URL = re.compile(r"\b[a-z][a-z0-9+]*://[^\s'\"`<>()]+", re.I)
_IN_A_URL = {
    re.compile(r"(?<=://)[^/\s]+(?=@)"): "****",  # the user and the password
    re.compile(r"(?<=/t/)[^/]+"): "****",  # conda's token
    re.compile(r"\?.*"): "",
}
_SECRET_NAME = re.compile(r"TOKEN(?!IZER)|SECRET|PASSWORD|PASSWD|CREDENTIAL|_KEY(_ID)?$", re.I)
_SHORTEST_SECRET = 8


def is_secret(variable: str) -> bool:
    """Whether an environment variable's name suggests that it holds a credential."""
    return bool(_SECRET_NAME.search(variable))


def without_credentials(text: str) -> str:
    """Hide the credentials in URLs, and the values of secret environment variables."""

    def hidden(found: re.Match[str]) -> str:
        url = found[0]
        for secret, stars in _IN_A_URL.items():
            url = secret.sub(stars, url)
        return url

    for name, value in os.environ.items():
        if len(value) >= _SHORTEST_SECRET and value in text and is_secret(name):
            text = text.replace(value, "****")
    return _URL.sub(hidden, text)


def without_home(text: str) -> str:
    """Write the user's home folder as `~`, and anyone else's in the usual places as `<home>`."""
    if "/" not in text:
        return text
    own = sorted({str(Path.home()), os.path.realpath(Path.home())} - {"/"}, key=len, reverse=True)
    homes = dict.fromkeys(map(re.escape, own), "~") | {r"/(?:home|Users)/[\w.@-]+": "<home>"}
    for home, placeholder in homes.items():
        text = re.sub(rf"(?<![\w.~>-]){home}(?![\w.-]*\w)", placeholder, text)
    return text


def own_host_names() -> list[tuple[str, str]]:
    """This machine's full and short name, each paired with its placeholder."""
    name = os.uname().nodename
    return [(each, "<host>") for each in (name, name.partition(".")[0]) if each]


def redacted(message: str, hosts: Iterable[tuple[str, str]] = ()) -> str:
    """Remove credentials, URLs, home folders and host names from a message.

    `hosts` pairs the names of other hosts with their placeholders.
    """
    message = _URL.sub("<url>", without_home(without_credentials(message)))
    for host, placeholder in sorted([*hosts, *own_host_names()], key=lambda pair: -len(pair[0])):
        message = re.sub(rf"(?<![^\W_]){re.escape(host)}(?![^\W_])", placeholder, message)
    return message
