"""The workers that hold one program's replicas, on one host or several, called as one.

Workers are suspended between calls, so that they use no CPU while another backend is timed. The
next call resumes them.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar, cast

from samegraph.config.replication import ProcessRank, Replication
from samegraph.distributed.host import Host
from samegraph.enums import Mode, Verdict
from samegraph.errors import Failure, HostLost, OutOfMemory, Timeout, Unsupported, WorkerDied
from samegraph.execution.session import BackendSession
from samegraph.ipc.messages import Proxy, Request
from samegraph.ipc.protocol import ReplicaService
from samegraph.ipc.replies import ReplicaCheckReply, merged
from samegraph.run_config import BackendSpec

# After one call fails, wait this long for the rest: the first error may be only a lost connection.
_GRACE_SECONDS = 1.0
# After one replica fails the parity gate, wait this long for the other replies.
_SECONDS_AFTER_A_FAILED_CHECK = 15.0
_T = TypeVar("_T")


@dataclass
class _Process:
    host: Host
    rank: ProcessRank
    """Its position in the group. `rank.ranks` are the ranks of the replicas that it holds."""
    name: str
    worker_id: int | None = None
    """The host's handle for the worker, or None when it is not running."""


def why_update_unsupported(
    backend: BackendSpec, mode: Mode, replication: Replication
) -> str | None:
    """Why the backend cannot run this `--variable-update`, or None if it can."""
    update = replication.update
    runner = backend.definition.runners.get(mode)
    if runner is None or update in (offered := runner.distributed.updates(replication.hosts > 1)):
        return None
    where = " across hosts" if update in runner.distributed.on_one_host else ""
    return f"it has no {update} updates{where}, only {' and '.join(offered)}"


class ReplicaGroup:
    """Calls all its workers at once, and merges their replies. One failure closes them all."""

    def __init__(
        self, session: BackendSession, replication: Replication, hosts: Sequence[Host]
    ) -> None:
        self._context, self._backend = session.context, session.backend
        self._mode = session.row.mode
        self.hosts = hosts or [Host(session.context)]
        is_across = replication.hosts > 1
        support = self._backend.definition.runners[self._mode].distributed
        # Across hosts, give each CPU replica a process: frameworks see a host's CPUs as one device.
        is_per_replica = support.one_process_per_replica or (is_across and not session.config.gpus)
        self._per_host = replication.per_host if is_per_replica else 1
        """The number of processes on each host. One process may hold several replicas."""
        # Do not suspend workers that exchange heartbeats across hosts, or they would seem dead.
        self._may_suspend = not (support.has_heartbeats and is_across and replication.all_reduces)
        self._processes = self._plan_processes(replication)
        self.is_closed = False

    def _plan_processes(self, replication: Replication) -> list[_Process]:
        interfaces = [host.interface() for host in self.hosts]
        addresses = [x for host in self.hosts for x in host.free_addresses(self._per_host)]
        processes = []
        for index in range(len(addresses)):
            host_index = index // self._per_host
            rank = ProcessRank(replication, index, addresses, interfaces[host_index])
            first, last = rank.ranks[0], rank.ranks[-1]
            name = f"replica {first}" if first == last else f"replicas {first} to {last}"
            if replication.hosts > 1:
                name += f" on {self._context.config.host_names[host_index]}"
            processes.append(_Process(self.hosts[host_index], rank, name))
        return processes

    def start(self, layout: str) -> list[dict[str, Any]]:
        """Start and connect the workers, and load the model. Returns their frameworks' details."""
        digests = {host.graph_digest() for host in self.hosts}
        if len(digests) > 1:
            raise Failure("the hosts made different graphs of the model: are their files the same?")

        def start(process: _Process) -> dict[str, Any]:
            process.worker_id, details = process.host.start(self._backend, self._mode, process.rank)
            return details

        details = self._in_parallel(start)
        if len(versions := {each["version"] for each in details}) > 1:
            raise Failure(f"the hosts have different releases: {' and '.join(sorted(versions))}")
        self.each(lambda service: service.join())  # joins the process group
        self._call_each(lambda x, host: x.load(*host.model_files(self._mode), self._mode, layout))
        return details

    def rpc(self, expected_seconds: float = 0) -> ReplicaService:
        """The service of all workers together, whose replies are `merged` into one."""

        def send(request: Request) -> Any:
            return merged(self._call_each(lambda x, _: request.apply_to(x), expected_seconds))

        return cast(ReplicaService, Proxy(send))

    def each(self, call: Callable[[ReplicaService], _T]) -> list[_T]:
        """Make a call on every worker, and return each one's reply."""
        return self._call_each(lambda service, _: call(service))

    def check(self) -> list[ReplicaCheckReply]:
        """Run the parity gate on all workers.

        If a faulty replica never joins the all-reduce, it reports its failure at once while the
        others block. Then only some replies come, and the group is closed.
        """
        # Have all hosts generate their reference data first, in parallel.
        with ThreadPoolExecutor(len(self.hosts)) as pool:
            list(pool.map(lambda host: host.reference_data(self._mode), self.hosts))
        return self._call_each(
            lambda service, host: service.check_replicas(host.reference_data(self._mode)),
            # Extend the timeout by the time to trace the graph once for each replica in a process.
            self._context.prepared.tracing_seconds * len(self._processes[0].rank.ranks),
            is_final=lambda reply: reply.parity.verdict == Verdict.FAIL,
        )

    def _call_each(
        self,
        call: Callable[[ReplicaService, Host], _T],
        expected_seconds: float = 0,
        is_final: Callable[[_T], bool] = lambda _: False,
    ) -> list[_T]:
        """Make a call on every worker. A reply that `is_final` ends the wait for the others."""
        if self.is_closed:
            raise Failure("the replicas were shut down after one of them failed")

        def call_one(process: _Process) -> _T:
            service = Proxy(partial(process.host.call, _worker_id(process)), expected_seconds)
            return call(cast(ReplicaService, service), process.host)

        replies = self._in_parallel(call_one, is_final)
        # Suspend only after all have replied: one worker may still be fetching another's data.
        if self._may_suspend and not self.is_closed:
            for process in self._processes:
                process.host.suspend(_worker_id(process))
        return replies

    def _in_parallel(
        self, act: Callable[[_Process], Any], is_final: Callable[[Any], bool] = lambda _: False
    ) -> list[Any]:
        """Run `act` for all processes at once. If any fails or is left waiting, close them all."""
        with ThreadPoolExecutor(len(self._processes)) as pool:
            calls = [pool.submit(act, process) for process in self._processes]
            try:
                done = _wait_for(calls, is_final)
            except BaseException:
                self.kill()
                raise
            if len(done) < len(calls):
                self.kill()
        pairs = zip(self._processes, calls, strict=True)
        errors = [(x, call.exception()) for x, call in pairs if call in done]
        if len(done) < len(calls) or any(error for _, error in errors):
            self.close()
        if failed := [(process, error) for process, error in errors if error]:
            raise self._first_cause(failed)
        return [call.result() for call in calls if call in done]

    def _first_cause(self, failed: list[tuple[_Process, BaseException]]) -> BaseException:
        """Pick the error that most likely caused the others, and name its replica in it."""
        for host in self.hosts:
            host.graph_digest()  # called only to raise `HostLost` for a host that is gone
        process, error = min(failed, key=lambda pair: _distance_from_cause(pair[1]))
        should_name_replica = isinstance(error, Failure) and not isinstance(error, Unsupported)
        return type(error)(f"{process.name}: {error}") if should_name_replica else error

    def gpu_bytes(self) -> list[int | None]:
        """The bytes that the workers hold on each GPU, host by host."""
        held = []
        for host in self.hosts:
            held += host.gpu_bytes([_worker_id(x) for x in self._processes if x.host is host])
        return held

    def kill(self) -> None:
        """Kill all workers, from any thread, to unblock pending calls. `close` must follow."""
        for process in self._processes:
            with suppress(HostLost):
                if process.worker_id is not None:
                    process.host.kill(process.worker_id)

    def close(self) -> None:
        """End all workers and release their resources. Later calls fail."""
        for process in self._processes:
            with suppress(HostLost):
                if process.worker_id is not None:
                    process.host.close(process.worker_id)
            process.worker_id = None
        self.is_closed = True


def _worker_id(process: _Process) -> int:
    assert process.worker_id is not None
    return process.worker_id


def _wait_for(calls: list[Future[Any]], is_final: Callable[[Any], bool]) -> set[Future[Any]]:
    """Wait for all calls, unless one ends in a way that may leave the others waiting for ever."""
    waiting = set(calls)
    while waiting:
        done, waiting = wait(waiting, return_when=FIRST_COMPLETED)
        if any(call.exception() for call in done):
            return wait(calls, _GRACE_SECONDS).done
        if any(is_final(call.result()) for call in done):
            return wait(calls, _SECONDS_AFTER_A_FAILED_CHECK).done
    return set(calls)


def _distance_from_cause(error: BaseException) -> int:
    """Rank an error, root causes first: the surviving workers report only lost connections."""
    if not isinstance(error, Failure):
        return 0
    kinds = OutOfMemory, WorkerDied, Unsupported, Timeout
    return next((n for n, kind in enumerate(kinds, 1) if isinstance(error, kind)), 1 + len(kinds))
