"""Pickles a module that the Python API was given, for the workers."""

import copy
import json
import sys
import sysconfig
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from samegraph.errors import UsageError, summary


def packed(module: Any, example_inputs: Any) -> bytes:
    """Pickle a module and its inputs on the CPU, after a line with the caller's `sys.path`."""
    import torch

    try:
        examples = torch.utils._pytree.tree_map_only(
            torch.Tensor, lambda tensor: tensor.detach().cpu(), example_inputs
        )
        is_on_cpu = all(x.device.type == "cpu" for x in (*module.parameters(), *module.buffers()))
        pickled = _pickled(module if is_on_cpu else copy.deepcopy(module).cpu(), examples)
    except Exception as error:
        raise UsageError(f"the module cannot be sent to a worker: {summary(error)}") from error
    folders = [str(Path(folder).absolute()) for folder in sys.path]
    return f"{json.dumps(folders)}\n".encode() + pickled


def _pickled(module: Any, examples: Any) -> bytes:
    """Pickle the caller's own classes by value, since their files may have changed since import."""
    import cloudpickle

    names = {kind.__module__ for layer in module.modules() for kind in type(layer).__mro__}
    with suppress(Exception), ExitStack() as registered:
        for name in names - cloudpickle.cloudpickle.list_registry_pickle_by_value():
            if _is_callers_own(found := sys.modules.get(name)):
                cloudpickle.register_pickle_by_value(found)
                registered.callback(cloudpickle.unregister_pickle_by_value, found)
        return bytes(cloudpickle.dumps((module, examples)))
    # Pickling by value failed, as when a class's globals cannot be pickled: pickle by reference.
    return bytes(cloudpickle.dumps((module, examples)))


def _is_callers_own(python_module: Any) -> bool:
    """Whether a Python module is the user's code, rather than a library's or PyTorch's."""
    file = Path(getattr(python_module, "__file__", None) or sysconfig.get_path("stdlib"))
    is_installed = {"site-packages", "dist-packages"} & set(file.parts)
    is_library = is_installed or file.is_relative_to(sysconfig.get_path("stdlib"))
    return not is_library and python_module.__name__.partition(".")[0] != "torch"
