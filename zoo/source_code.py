"""Hashes the user's own code behind a module, which its export may not show in full."""

import sys
import sysconfig
from pathlib import Path
from types import CodeType, FunctionType

from torch import nn

from samegraph.config.identity import files_hash, hash_of

_PLAIN = (bool, int, float, str, type(None))


def imported_files_hash() -> str:
    """Hash every Python file that has been imported from outside samegraph and the libraries."""
    modules = [module for name, module in sorted(sys.modules.items()) if not _is_ours(name)]
    files = [getattr(module, "__dict__", {}).get("__file__") for module in modules]
    own = [Path(file) for file in files if isinstance(file, str) and _is_users(file)]
    return files_hash(dict.fromkeys(own))


def module_hash(network: nn.Module) -> str:
    """Hash each layer's class and settings, and the methods of the user's classes as in memory."""
    layers, methods = [], {}
    for name, layer in network.named_modules():
        settings = {k: repr(x) for k, x in vars(layer).items() if k != "training" and _is_plain(x)}
        layers.append((name, type(layer).__name__, settings))
        for kind in type(layer).__mro__:
            for method in vars(kind).values():
                if isinstance(method, FunctionType) and _is_users(method.__code__.co_filename):
                    methods[method.__qualname__] = _code(method.__code__)
    return hash_of(layers, methods)


def _is_plain(value: object) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, tuple) else isinstance(value, _PLAIN)


def _code(code: CodeType) -> list[object]:
    inner = [_code(x) for x in code.co_consts if isinstance(x, CodeType)]
    constants = [repr(x) for x in code.co_consts if _is_plain(x)]
    return [code.co_code.hex(), code.co_names, constants, inner]


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] in ("samegraph", "__main__", "__mp_main__")


def _is_users(file: str) -> bool:
    path = Path(file)
    is_installed = {"site-packages", "dist-packages"} & set(path.parts)
    is_generated = path.name.startswith("_remote_module")  # by PyTorch, in a temporary folder
    return not (is_installed or is_generated or path.is_relative_to(sysconfig.get_path("stdlib")))
