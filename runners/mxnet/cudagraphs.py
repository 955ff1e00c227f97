"""MXNet's inference with CUDA graphs. Its executor captures them itself, in the second call."""

import mmap
from pathlib import Path
from typing import Any

from samegraph.backends.contracts import Program, Runner
from samegraph.config.settings import Target
from samegraph.errors import Unavailable
from samegraph.graph.shapes import GATES

from . import runner as plain

_SWITCH = "MXNET_ENABLE_CUDA_GRAPHS"


def configure(target: Target) -> dict[str, Any]:
    details = plain.configure(target)
    if not _reads_switch():
        raise Unavailable(f"this build of MXNet {details['version']} has no CUDA graphs")
    return details


def _reads_switch() -> bool:
    """Whether the library has CUDA graphs. Its list of features does not say, so search it."""
    from mxnet.libinfo import find_lib_path

    with (
        Path(find_lib_path()[0]).open("rb") as library,
        mmap.mmap(library.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        return content.find(_SWITCH.encode()) >= 0


def create(program: Program, target: Target) -> Runner:
    return _CapturingRunner(program, target)


class _CapturingRunner(plain.MXNetRunner):
    def __init__(self, program: Program, target: Target) -> None:
        with plain.variable_set(_SWITCH, "1"):  # binding reads it
            super().__init__(program, target)
        self._is_captured = False
        if any(node.op in GATES for node in self.graph.nodes):
            self.caveat = "MXNet leaves recurrent layers out of its CUDA graphs"

    def inference(self) -> None:
        if not self._is_captured:  # so that the gate, too, sees a replay
            super().inference()
            self._is_captured = True
        super().inference()
