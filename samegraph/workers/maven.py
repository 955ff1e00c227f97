"""Has Maven fetch jars, through whatever mirror the user's settings name."""

from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

_COPY = "org.apache.maven.plugins:maven-dependency-plugin:2.8:copy-dependencies"
# conda-forge's Java knows nothing of an authority that was added to the system's.
_SYSTEM_TRUST = ("/etc/ssl/certs/java/cacerts", "/etc/pki/java/cacerts")
_COORDINATES = ("groupId", "artifactId", "version", "classifier")


def fetching_command(prefix: Path, jars: Sequence[str], destination: Path) -> list[str]:
    """`prefix` holds Maven. A jar is GROUP:ARTIFACT:VERSION[:CLASSIFIER]."""
    project = ElementTree.Element("project")
    own = {"modelVersion": "4.0.0", "groupId": "samegraph", "artifactId": "jars", "version": "1"}
    for tag, text in own.items():
        ElementTree.SubElement(project, tag).text = text
    dependencies = ElementTree.SubElement(project, "dependencies")
    for jar in jars:
        dependency = ElementTree.SubElement(dependencies, "dependency")
        for tag, text in zip(_COORDINATES, jar.split(":"), strict=False):
            ElementTree.SubElement(dependency, tag).text = text
    ElementTree.ElementTree(project).write(pom := destination.with_name("pom.xml"))
    trust = [f"-Djavax.net.ssl.trustStore={x}" for x in _SYSTEM_TRUST if Path(x).exists()][:1]
    maven = [str(prefix / "bin" / "mvn"), "--batch-mode", "--no-transfer-progress", *trust]
    return [*maven, "--file", str(pom), _COPY, f"-DoutputDirectory={destination}"]
