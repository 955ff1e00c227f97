"""Has Maven fetch jars, through whatever mirror the user's settings name.

Maven does not read the usual proxy variables, so they are written to a global settings file.
Proxies in the user's own settings.xml take precedence.
"""

from collections.abc import Sequence
from pathlib import Path
from urllib.parse import SplitResult, unquote, urlsplit
from urllib.request import getproxies
from xml.etree import ElementTree

_COPY = "org.apache.maven.plugins:maven-dependency-plugin:2.8:copy-dependencies"
# Maven gets the system's trust store, since conda-forge's Java lacks locally added authorities.
_SYSTEM_TRUST = ("/etc/ssl/certs/java/cacerts", "/etc/pki/java/cacerts")
_COORDINATES = ("groupId", "artifactId", "version", "classifier")
# Block plain HTTP repositories, as do Maven's default global settings, which ours replace.
_NO_PLAIN_HTTP = {
    "id": "maven-default-http-blocker",
    "mirrorOf": "external:http:*",
    "url": "http://0.0.0.0/",
    "blocked": "true",
}


def fetching_command(prefix: Path, jars: Sequence[str], destination: Path) -> list[str]:
    """Write a POM for the jars, and return the command that fetches them to `destination`.

    `prefix` is the conda environment that has Maven. A jar is GROUP:ARTIFACT:VERSION[:CLASSIFIER].
    """
    project = ElementTree.Element("project")
    own = {"modelVersion": "4.0.0", "groupId": "samegraph", "artifactId": "jars", "version": "1"}
    _add_fields(project, own)
    dependencies = ElementTree.SubElement(project, "dependencies")
    for jar in jars:
        coordinates = dict(zip(_COORDINATES, jar.split(":"), strict=False))
        _add_fields(ElementTree.SubElement(dependencies, "dependency"), coordinates)
    ElementTree.ElementTree(project).write(pom := destination.with_name("pom.xml"))
    trust = [f"-Djavax.net.ssl.trustStore={x}" for x in _SYSTEM_TRUST if Path(x).exists()][:1]
    maven = [str(prefix / "bin" / "mvn"), "--batch-mode", "--no-transfer-progress", *trust]
    if _proxies():
        _write_settings(settings := destination.with_name("settings.xml"))
        maven += ["--global-settings", str(settings)]
    return [*maven, "--file", str(pom), _COPY, f"-DoutputDirectory={destination}"]


def proxy_credentials() -> dict[str, str]:
    """The proxies' credentials as environment variables, so that no file holds a password."""
    variables = {}
    for scheme, url in _proxies().items():
        variables[f"{scheme.upper()}_PROXY_USER"] = unquote(url.username or "")
        variables[f"{scheme.upper()}_PROXY_PASSWORD"] = unquote(url.password or "")
    return variables


def _proxies() -> dict[str, SplitResult]:
    found = {name: url for name, url in getproxies().items() if name in ("http", "https")}
    return {name: urlsplit(url if "://" in url else f"//{url}") for name, url in found.items()}


def _write_settings(path: Path) -> None:
    settings = ElementTree.Element("settings")
    proxies = ElementTree.SubElement(settings, "proxies")
    direct = [name.strip().lstrip("*.") for name in getproxies().get("no", "").split(",")]
    for scheme, url in _proxies().items():
        fields = {
            "id": f"samegraph-{scheme}",
            "protocol": scheme,
            "host": url.hostname or "",
            "port": str(url.port or 80),
            "nonProxyHosts": "|".join(f"{name}|*.{name}" for name in direct if name),
        }
        if url.username:
            fields["username"] = f"${{env.{scheme.upper()}_PROXY_USER}}"
            fields["password"] = f"${{env.{scheme.upper()}_PROXY_PASSWORD}}"
        _add_fields(ElementTree.SubElement(proxies, "proxy"), fields)
    mirrors = ElementTree.SubElement(settings, "mirrors")
    _add_fields(ElementTree.SubElement(mirrors, "mirror"), _NO_PLAIN_HTTP)
    ElementTree.ElementTree(settings).write(path)


def _add_fields(parent: ElementTree.Element, fields: dict[str, str]) -> None:
    for tag, text in fields.items():
        ElementTree.SubElement(parent, tag).text = text
