"""Guards a trace of a module, and finds the line of the module's code at which an export failed."""

import re
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from samegraph.errors import ExportFailure

# These turn a tensor's values into Python's, which a trace would record as constants.
_VALUE_READS = (
    *("__array__", "__bool__", "__contains__", "__float__", "__index__", "__int__"),
    *("allclose", "equal", "item", "numpy", "tolist"),
)
# In a trace these return tensors, but ones that depend only on a shape.
_SHAPE_READS = ("numel", "size", "_shape_as_tensor")
# The shapes of these functions' results depend on the data.
_SELECTIONS = ("argwhere", "masked_select", "nms", "nonzero", "unique", "unique_consecutive")
_NOT_THE_MODEL = re.compile(
    r"^<|/(torch|onnxscript|onnx_ir|sympy|numpy)/|/lib/python[\d.]+/\w+\.py$"
)


class RefusingValueReads(TorchFunctionMode):
    """Raises `ExportFailure` if Python code reads a value that was computed from the inputs.

    A trace would keep only the branch, or the number, that the example inputs gave.
    """

    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        super().__init__()
        # Hold the tensors, so that no id is used twice.
        self._computed = {id(tensor): tensor for tensor in inputs}
        self._of_varying_shape: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        read = [x for x in pytree.tree_leaves((args, kwargs)) if id(x) in self._computed]
        varies = any(id(x) in self._of_varying_shape for x in read)
        reads_values = (read and name in _VALUE_READS) or (varies and name == "__len__")
        if reads_values and not _is_in_batched_nms():
            raise ExportFailure(f"it calls {name} on a tensor")
        made = func(*args, **(kwargs or {}))
        is_shape = name in _SHAPE_READS or isinstance(made, torch.Size)
        if read and (varies or not is_shape):
            changed = args[0] if name == "__setitem__" else made
            leaves = changed if isinstance(changed, torch.Size) else pytree.tree_leaves(changed)
            results = {id(x): x for x in leaves if isinstance(x, torch.Tensor)}
            self._computed |= results
            if varies or _selects(name, args, read):
                self._of_varying_shape.update(results)
        return made


def _is_in_batched_nms() -> bool:
    """torchvision's `batched_nms` tests its number of boxes, but ignores the answer in a trace."""
    frames = traceback.extract_stack(limit=4)
    return any(x.name == "batched_nms" and "torchvision" in x.filename for x in frames)


def _selects(name: str, args: Any, read: list[torch.Tensor]) -> bool:
    """Whether the shape of a call's result depends on the values of the tensors that it `read`."""
    if name == "__getitem__":
        return any(x.dtype == torch.bool and x is not args[0] for x in read)
    return name in _SELECTIONS or (name == "where" and len(args) == 1)


def line_of_model(error: BaseException) -> str | None:
    """The innermost line of the model's own code in an exporter's error, such as `net.py:12`."""
    frames: list[tuple[str, int | None]] = []
    cause: BaseException | None = error
    while cause:
        frames += [(x.filename, x.lineno) for x in traceback.extract_tb(cause.__traceback__)]
        # An error in translating an operator quotes the stack from when it was recorded.
        frames += [(x, int(n)) for x, n in re.findall(r'File "(.+?)", line (\d+)', str(cause))]
        cause = cause.__cause__
    own_folder = Path(__file__).parent
    for file, line in reversed(frames):
        if not _NOT_THE_MODEL.search(file) and Path(file).parent != own_folder:
            return f"line {line} of {Path(file).name}"
    return None
