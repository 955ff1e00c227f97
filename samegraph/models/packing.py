"""Packs a module that the Python API was given, for the workers."""

import copy
import json
import sys
import sysconfig
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from samegraph.errors import UsageError, summary


def packed(module: Any, example_inputs: Any) -> bytes:
    """A copy on the CPU, after a line that tells where the caller's packages are."""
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
    """The caller's own classes go as they are in memory, which their files may no longer be."""
    import cloudpickle

    homes = {kind.__module__ for layer in module.modules() for kind in type(layer).__mro__}
    with suppress(Exception), ExitStack() as registered:
        for name in homes - cloudpickle.cloudpickle.list_registry_pickle_by_value():
            if _is_callers_own(home := sys.modules.get(name)):
                cloudpickle.register_pickle_by_value(home)
                registered.callback(cloudpickle.unregister_pickle_by_value, home)
        return bytes(cloudpickle.dumps((module, examples)))
    return bytes(cloudpickle.dumps((module, examples)))  # their globals hold what cannot be sent


def _is_callers_own(home: Any) -> bool:
    file = Path(getattr(home, "__file__", None) or sysconfig.get_path("stdlib"))
    is_installed = {"site-packages", "dist-packages"} & set(file.parts)
    is_library = is_installed or file.is_relative_to(sysconfig.get_path("stdlib"))
    return not is_library and home.__name__.partition(".")[0] != "torch"
