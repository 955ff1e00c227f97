"""Starts a JVM inside the worker, with samegraph's two Java classes compiled for it."""

import os
import platform
import shutil
import tempfile
from pathlib import Path

import jpype

from samegraph.errors import Unavailable
from samegraph.files.cache import cache_folder, fingerprint

_SOURCES = sorted(Path(__file__).parent.glob("*.java"))


def start_jvm() -> None:
    """Java is that of JAVA_HOME, and the jars are those of CLASSPATH."""
    if jpype.isJVMStarted():
        return
    is_x86_linux = (platform.system(), platform.machine()) == ("Linux", "x86_64")
    if is_x86_linux and "avx2" not in Path("/proc/cpuinfo").read_text().split():
        raise Unavailable("Deeplearning4j's build with oneDNN needs a processor with AVX2")
    cache, jars = cache_folder("java"), os.environ.get("CLASSPATH", "")
    classes = cache / fingerprint(jars, *(source.read_text() for source in _SOURCES))
    properties = {
        "org.bytedeco.javacpp.cachedir": cache / "native",
        # Tensors lie outside Java's heap, and by itself JavaCPP limits them to its size.
        "org.bytedeco.javacpp.maxbytes": 0,
        "org.bytedeco.javacpp.maxphysicalbytes": 0,
        "org.deeplearning4j.crash.reporting.enabled": "false",
    }
    options = [f"-D{name}={value}" for name, value in properties.items()]
    # A JVM that crashes would leave its report in the user's folder.
    jpype.startJVM(
        *options, "-XX:+ErrorFileToStderr", classpath=jars.split(os.pathsep), interrupt=False
    )
    if not classes.exists():
        _compile(classes)
    jpype.addClassPath(classes)


def _compile(classes: Path) -> None:
    compiler = jpype.JClass("javax.tools.ToolProvider").getSystemJavaCompiler()
    if compiler is None:
        raise Unavailable("this Java has no compiler; JAVA_HOME must be a JDK")
    draft = Path(tempfile.mkdtemp(dir=classes.parent))
    try:
        if compiler.run(None, None, None, "-proc:none", "-d", str(draft), *map(str, _SOURCES)):
            raise Unavailable("CLASSPATH lacks Deeplearning4j 1.0.0-M2.1 or its dependencies")
        if not classes.exists():  # another worker may have been quicker
            draft.rename(classes)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
