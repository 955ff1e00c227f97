"""Finds the nodes and the optimiser pass on which a release crashes or raises an error."""

from contextlib import closing
from pathlib import Path

from samegraph.bisection.groups import NodesAtFault, find_group, loaded_worker, whole_case
from samegraph.enums import Mode
from samegraph.errors import Failure, Inconclusive, OutOfMemory, Timeout, WorkerDied
from samegraph.execution.context import RunContext
from samegraph.ipc.protocol import BackendService
from samegraph.run_config import BackendSpec


def find_crashing_nodes(
    context: RunContext, mode: Mode, good: BackendSpec, bad: BackendSpec, folder: Path
) -> NodesAtFault:
    """Find a group of nodes that runs on `good`, and not on `bad`. Its case is stored in `folder`.

    Raises `Inconclusive` if there is none.
    """
    whole = whole_case(context, mode)
    with (
        closing(_Release(context, good, mode)) as old,
        closing(_Release(context, bad, mode)) as new,
    ):

        def shows_fault(case: Path) -> bool:
            return not new.runs(case) and old.runs(case)

        if not shows_fault(whole):
            raise Inconclusive("a run at the reference's batch size does not show it")
        names, case = find_group(context, whole, old.service.reads_the_file(), folder, shows_fault)
        passes = new.service.pass_names()
        at_fault = next((name for name in passes if new.runs(case, passes_off=(name,))), None)
    detail = f"these nodes alone run on {good.label}, and not on {bad.label}"
    return NodesAtFault(names, case, [at_fault] if at_fault else [], detail)


class _Release:
    """Runs cases on one release, in a worker that is started again whenever it dies."""

    def __init__(self, context: RunContext, backend: BackendSpec, mode: Mode) -> None:
        self._context, self._backend, self._mode = context, backend, mode
        self._worker = loaded_worker(context, backend, mode)

    @property
    def service(self) -> BackendService:
        return self._worker.rpc(self._context.prepared.tracing_seconds)

    def runs(self, case: Path, passes_off: tuple[str, ...] = ()) -> bool:
        """Whether the case runs without an error. Its results are not checked."""
        try:
            self.service.time_case(str(case), passes_off)
        except (OutOfMemory, Timeout):
            raise
        except WorkerDied:
            self._worker.close()
            self._worker = loaded_worker(self._context, self._backend, self._mode)
            return False
        except Failure:
            return False
        return True

    def close(self) -> None:
        self._worker.close()
