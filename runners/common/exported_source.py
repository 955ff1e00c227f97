"""Imports the `model.py` of an exported model."""

from pathlib import Path
from types import ModuleType


def import_model(folder: Path) -> ModuleType:
    """Run `model.py` as a module. Unlike `import`, it leaves no `__pycache__` in the folder."""
    module = ModuleType("model")
    module.__file__ = str(folder / "model.py")
    exec(compile((folder / "model.py").read_bytes(), module.__file__, "exec"), vars(module))
    return module
