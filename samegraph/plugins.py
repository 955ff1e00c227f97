"""Finds the plug-ins by name, so that the harness never imports one directly.

The plug-ins are the modules in `_PLUGIN_FOLDERS`, and backends from other packages. The harness is
the rest of samegraph.
"""

import hashlib
import os
import sys
from functools import cache
from importlib import import_module, util
from pathlib import Path
from typing import Any

_PLUGIN_FOLDERS = ("zoo", "converters", "runners", "data")


def load_plugin(reference: str) -> Any:
    """Import `folder.module` from within samegraph, or a Python file by its path."""
    if not reference.endswith(".py"):
        return import_module(f"samegraph.{reference}")
    # Name the module after its whole path, since two packages may each have a `worker.py`.
    name = f"samegraph_plugin_{hashlib.sha256(os.fsencode(reference)).hexdigest()[:12]}"
    if name in sys.modules:
        return sys.modules[name]
    spec = util.spec_from_file_location(name, reference)
    if spec is None or spec.loader is None:
        raise ImportError(f"cannot load {reference}")
    module = sys.modules[name] = util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


@cache
def code_digest(*references: str) -> str:
    """Hash the source of these subpackages or files, as a cache key for what they produce."""
    digest = hashlib.sha256()
    for reference in references:
        for file in _source_files(reference):
            digest.update(file.read_bytes())
    return digest.hexdigest()


def whole_code_digest(*references: str) -> str:
    """Hash the source of all of samegraph, and of those given plug-ins that lie outside it."""
    return code_digest("", *_PLUGIN_FOLDERS, *(r for r in references if r.endswith(".py")))


def _source_files(reference: str) -> list[Path]:
    if reference.endswith(".py"):
        file = Path(reference)
        return sorted(file.parent.rglob("*.py")) if file.name == "__init__.py" else [file]
    package = import_module(f"samegraph.{reference}".rstrip("."))
    folder = Path(package.__path__[0])
    return sorted([*folder.rglob("*.py"), *folder.rglob("*.java")])
