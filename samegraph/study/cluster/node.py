"""The Ray actor that has one node to itself for as long as one config runs there.

If a config's replicas span several nodes, the first node leads: it runs the cells. The others
follow: they only host replicas for it. The driver, the user's own process, polls each for news.
"""

import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from queue import Empty, Queue
from threading import Event
from typing import Any, cast

import ray

from samegraph.config.identity import Identity
from samegraph.distributed.host import Host
from samegraph.distributed.resources import ClusterResources, survey
from samegraph.enums import Mode
from samegraph.errors import HostLost, ModelFailure, UsageError, summary
from samegraph.execution.gpu_warnings import warn_of_other_gpu_processes
from samegraph.files.cache import new_log_folder, scratch_folder
from samegraph.plugins import whole_code_digest
from samegraph.progress import Progress
from samegraph.results.records import Row, RunResults
from samegraph.run_config import RunConfig
from samegraph.study.run import Run
from samegraph.system.devices import find_device
from samegraph.system.machine import describe_machine

_REFERENCE = "reference_data"
_BOOT = Path("/proc/sys/kernel/random/boot_id")


@dataclass(frozen=True)
class NodeIdentity:
    """A node's IP address, the hash of its samegraph, and its boot id."""

    address: str
    code: str
    boot: str | None
    """Two nodes with the same boot id share a machine."""


@dataclass(frozen=True)
class Finished:
    """A finished cell, whose results hold its rows, warnings, errors and node description."""

    mode: Mode
    results: RunResults
    hashes: Identity
    """The hashes of the model and data that the node loaded."""


@dataclass(frozen=True)
class Ended:
    """The last message of a run, with the error that ended it, if any."""

    error: Exception | None


News = str | Finished | Ended
"""A message from a node to the driver. Text says what the node is doing."""


class _Relay(Progress):
    """Sends a node's progress messages to the driver."""

    def __init__(self, send: Callable[[News], None]) -> None:
        self._send = send

    def step(self, text: str) -> None:
        self._send(text)


class NodeActor:
    """Runs a config on its node. Each call gets a thread, so `news` answers during a run."""

    def __init__(self) -> None:
        self._news: Queue[News] = Queue()
        self._host: Host | Exception | None = None
        """On a following node, its `Host` once the model is prepared, or the error instead."""
        self._is_prepared = Event()
        self._results = RunResults(environment={})

    def identity(self) -> NodeIdentity:
        """Identify this node and its code."""
        boot = _BOOT.read_text() if _BOOT.exists() else None
        return NodeIdentity(ray.util.get_node_ip_address(), whole_code_digest(), boot)

    def survey(self) -> ClusterResources:
        """Find this node's devices and cores."""
        return survey()

    def news(self, seconds: float) -> News | None:
        """The next message for the driver, if one comes within this time."""
        with suppress(Empty):
            return self._news.get(timeout=seconds)
        return None

    def lead(self, config: RunConfig, modes: list[Mode], is_sweep: bool, others: list[Any]) -> None:
        """Run the config's cells, with the remaining replicas on the `others` actors."""
        try:
            run = self._new_run(config, is_sweep)
            names = config.host_names[1:]
            hosts = [cast(Host, _Remote(x, name)) for x, name in zip(others, names, strict=True)]
            with scratch_folder() as scratch:
                run.execute(modes, scratch / _REFERENCE, self._keep, self.identity().address, hosts)
        except Exception as error:
            self._news.put(Ended(_explained(error)))
        else:
            self._news.put(Ended(None))

    def _new_run(self, config: RunConfig, is_sweep: bool) -> Run:
        """Create a run on this node's own devices, which reports into `_results`."""
        device, *gpus = (find_device(str(each)) for each in (config.device, *config.gpus))
        config = replace(config, device=device, gpus=tuple(gpus))
        self._results = RunResults(environment=describe_machine(device, 0), is_sweep=is_sweep)
        return Run(config, self._results, _Relay(self._news.put), new_log_folder())

    def _keep(self, mode: Mode, rows: list[Row], hashes: Identity, is_complete: bool) -> None:
        """Send a complete cell to the driver. Errors are sent once, with their own cell."""
        if is_complete:
            cell = replace(self._results, rows=rows, warnings=[*self._results.warnings])
            self._news.put(Finished(mode, cell, hashes))
            self._results.errors = []

    def follow(self, config: RunConfig, modes: list[Mode]) -> None:
        """Prepare the model here too, and host replicas for the leading node until killed."""
        try:
            run = self._new_run(config, is_sweep=False)
            with scratch_folder() as scratch, run.prepared(modes, scratch / _REFERENCE) as ready:
                # Use the run's config, since the driver's has the GPU UUIDs of another node.
                warn_of_other_gpu_processes(self._results, ready.context.config.devices)
                self._host = Host(ready.context, self.identity().address)
                self._is_prepared.set()
                Event().wait()  # keep the prepared files until Ray kills this actor
        except Exception as error:
            self._host = _explained(error)
            self._is_prepared.set()

    def on_host(self, method: str, *arguments: Any) -> tuple[Any, Exception | None]:
        """Call a method of this node's `Host`. Returns its result, and its error if any."""
        self._is_prepared.wait()
        if isinstance(self._host, Exception):
            return None, self._host
        try:
            return getattr(self._host, method)(*arguments), None
        except Exception as error:
            return None, error

    def warnings(self) -> list[str]:
        """The warnings that came up while this node hosted replicas for the leading node."""
        return self._results.warnings


def _explained(error: Exception) -> Exception:
    """Return an expected error unchanged, and any other as a `ModelFailure` with its location."""
    if isinstance(error, UsageError | ModelFailure | HostLost):
        return error
    where = traceback.extract_tb(error.__traceback__)[-1]
    return ModelFailure(f"{summary(error)} ({Path(where.filename).name}:{where.lineno})")


class _Remote:
    """A proxy of another node's `Host`, without a timeout: the driver detects a hung node."""

    def __init__(self, actor: Any, name: str) -> None:
        self._actor, self._name = actor, name

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._call, method)

    def _call(self, method: str, *arguments: Any) -> Any:
        try:
            value, error = ray.get(self._actor.on_host.remote(method, *arguments))
        except ray.exceptions.RayError as cause:
            raise HostLost(f"the node {self._name} died") from cause
        if isinstance(error, UsageError | ModelFailure):
            raise type(error)(f"on {self._name}, {error}")
        if error:
            raise error
        return value
