"""What the searches for slow nodes and for nodes that raise an error have in common."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from samegraph.enums import Mode
from samegraph.errors import Inconclusive
from samegraph.execution.context import RunContext, start_configured
from samegraph.execution.group_search import smallest_group
from samegraph.ipc.process import Worker
from samegraph.ipc.protocol import BackendService
from samegraph.models.reference_client import ReferenceClient
from samegraph.parity.reference_data import ReferenceData
from samegraph.run_config import BackendSpec


@dataclass(frozen=True)
class NodesAtFault:
    """The smallest group of nodes that shows a release's fault."""

    names: list[str]
    case: Path
    """The stored case of these nodes alone."""
    passes: list[str]
    """The optimiser's pass without which the fault is gone, if there is one."""
    detail: str


def loaded_worker(context: RunContext, backend: BackendSpec, mode: Mode) -> Worker[BackendService]:
    """Start a release's worker, and give it the model. The caller closes it."""
    worker = start_configured(context.launcher, context.config, backend, mode).worker
    try:
        context.prepared.for_mode(mode).load_into(
            worker.rpc(context.prepared.tracing_seconds), mode
        )
    except BaseException:
        worker.close()
        raise
    return worker


def whole_case(context: RunContext, mode: Mode) -> Path:
    """The stored case of the whole model."""
    data = ReferenceData(context.reference_data(mode), context.config.target.precision)
    if not (paths := data.paths("program")):
        raise Inconclusive("the whole model has no reference")
    return paths[0]


def find_group(
    context: RunContext,
    whole: Path,
    from_file: bool,
    folder: Path,
    shows_fault: Callable[[Path], bool],
) -> tuple[list[str], Path]:
    """The smallest group of a case's nodes that shows a fault, and the group's case in `folder`.

    With `from_file`, the groups are cut from the model's ONNX file.
    """
    target = context.config.target
    with closing(ReferenceClient(target, context.launcher, context.progress)) as reference:
        service = reference.rpc("Looking for the nodes at fault")
        names = service.open_groups(str(whole), from_file, str(folder), target)
        if found := smallest_group(reference, names, shows_fault):
            return found
    raise Inconclusive("no group of nodes shows it alone")
