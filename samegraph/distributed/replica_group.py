"""The workers that hold one program's replicas, on one host or several, called as one."""

from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from samegraph.config.replication import ProcessRank, Replication
from samegraph.config.run_config import BackendSpec
from samegraph.distributed.host import Host
from samegraph.errors import Died, Failure, HostLost, OutOfMemory, Timeout, Unsupported
from samegraph.execution.context import RunContext
from samegraph.ipc.replies import merged

_GRACE_SECONDS = 1.0  # for the first cause to be heard, after the others' broken connections
_SECONDS_AFTER_A_VERDICT = 15.0


@dataclass
class _Member:
    host: Host
    place: ProcessRank
    name: str
    number: int | None = None


def hosts_of(context: RunContext) -> Sequence[Host]:
    return context.hosts or [Host(context)]


def lacking_update(backend: BackendSpec, mode: str, replication: Replication) -> str | None:
    is_across, update = replication.hosts > 1, replication.update
    engine = backend.definition.runners.get(mode)
    if engine is None or update in (offered := engine.distributed.updates(is_across)):
        return None
    where = " across hosts" * (update in engine.distributed.on_one_host)
    return f"it has no {update} updates{where}, only {' and '.join(offered)}"


class ReplicaGroup:
    def __init__(
        self, context: RunContext, backend: BackendSpec, mode: str, replication: Replication
    ) -> None:
        self._context, self._backend, self._mode = context, backend, mode
        self.hosts, is_across = hosts_of(context), replication.hosts > 1
        engine = backend.definition.runners[mode].distributed
        # Across hosts, the engines take the processors of one for a single device.
        is_each = engine.has_process_each or (is_across and not context.config.gpus)
        self._per_host = replication.per_host if is_each else 1
        self._may_suspend = not (engine.has_heartbeats and is_across and replication.exchanges)
        self._members = self._laid_out(replication)
        self.is_closed = False

    def _laid_out(self, replication: Replication) -> list[_Member]:
        doors = [(host, door) for host in self.hosts for door in host.doors(self._per_host)]
        addresses, members = [door.address for _, door in doors], []
        for process, (host, door) in enumerate(doors):
            place = ProcessRank(replication, process, addresses, door.interface)
            first, last = place.ranks[0], place.ranks[-1]
            name = f"replica {first}" if first == last else f"replicas {first} to {last}"
            if replication.hosts > 1:
                name += f" on {self._context.config.host_names[process // self._per_host]}"
            members.append(_Member(host, place, name))
        return members

    def start(self, data_format: str) -> list[dict[str, Any]]:
        """Tells what each worker says of its framework."""
        digests = {host.graph_digest() for host in self.hosts}
        if len(digests) > 1:
            raise Failure("the hosts made different graphs of the model: are their files the same?")

        def start(member: _Member) -> dict[str, Any]:
            member.number, details = member.host.start(self._backend, self._mode, member.place)
            return details

        details = self._together(start)
        if len(versions := {each["version"] for each in details}) > 1:
            raise Failure(f"the hosts have different releases: {' and '.join(sorted(versions))}")
        self.each("join")
        self.each("load", mode=self._mode, preferred=data_format)
        return details

    def call(self, method: str, expected_seconds: float = 0, /, **arguments: Any) -> Any:
        """The replies, made into one like that of a single worker."""
        return merged(method, arguments, self.each(method, expected_seconds, **arguments))

    def each(self, method: str, expected_seconds: float = 0, /, **arguments: Any) -> list[Any]:
        return self._asked(method, expected_seconds, arguments, lambda _: False)

    def check(self) -> list[Any]:
        """A replica that leaves the exchange finds itself wrong, while the rest wait for it.

        Then only some replies come, and the team is closed.
        """
        with ThreadPoolExecutor(len(self.hosts)) as pool:
            list(pool.map(lambda host: host.generate_reference_data(self._mode), self.hosts))
        seconds = self._context.prepared.tracing_seconds * len(self._members[0].place.ranks)
        arguments = {"reference_data": self._mode}
        return self._asked("check", seconds, arguments, lambda x: x["parity"]["verdict"] == "fail")

    def _asked(
        self, method: str, seconds: float, given: dict[str, Any], is_final: Callable[[Any], bool]
    ) -> list[Any]:
        if self.is_closed:
            raise Failure("the other replicas were left waiting for it")
        replies = self._together(lambda x: x.host.ask(_number(x), method, seconds, given), is_final)
        # Only now: a worker that has answered may still have data that another is fetching.
        for member in self._members if self._may_suspend and not self.is_closed else ():
            member.host.suspend(_number(member))
        return replies

    def _together(
        self, act: Callable[[_Member], Any], is_final: Callable[[Any], bool] = lambda _: False
    ) -> list[Any]:
        with ThreadPoolExecutor(len(self._members)) as pool:
            calls = [pool.submit(act, member) for member in self._members]
            try:
                done = _settled(calls, is_final)
            except BaseException:
                self.kill()
                raise
            if len(done) < len(calls):
                self.kill()
        pairs = zip(self._members, calls, strict=True)
        errors = [(x, call.exception()) for x, call in pairs if call in done]
        if len(done) < len(calls) or any(error for _, error in errors):
            self.close()
        if failed := [(member, error) for member, error in errors if error]:
            raise self._first_cause(failed)
        return [call.result() for call in calls if call in done]

    def _first_cause(self, failed: list[tuple[_Member, BaseException]]) -> BaseException:
        for host in self.hosts:
            host.graph_digest()  # which raises for one that is lost
        member, error = min(failed, key=lambda pair: _remoteness(pair[1]))
        is_named = isinstance(error, Failure) and not isinstance(error, Unsupported)
        return type(error)(f"{member.name}: {error}") if is_named else error

    def card_bytes(self) -> list[int | None]:
        return [
            held
            for host in self.hosts
            for held in host.card_bytes([_number(x) for x in self._members if x.host is host])
        ]

    def kill(self) -> None:
        self._end(lambda member: partial(member.host.kill, _number(member)))

    def close(self) -> None:
        self._end(lambda member: partial(member.host.close, _number(member)))
        self.is_closed = True
        for member in self._members:
            member.number = None

    def _end(self, ending: Callable[[_Member], Callable[[], None]]) -> None:
        for member in (member for member in self._members if member.number is not None):
            with suppress(HostLost):
                ending(member)()


def _number(member: _Member) -> int:
    assert member.number is not None
    return member.number


def _settled(calls: list[Future[Any]], is_final: Callable[[Any], bool]) -> set[Future[Any]]:
    """All of them, unless one ends in a way that may leave the others waiting for ever."""
    waiting = set(calls)
    while waiting:
        done, waiting = wait(waiting, return_when=FIRST_COMPLETED)
        if any(call.exception() for call in done):
            return wait(calls, _GRACE_SECONDS).done
        if any(is_final(call.result()) for call in done):
            return wait(calls, _SECONDS_AFTER_A_VERDICT).done
    return set(calls)


def _remoteness(error: BaseException) -> int:
    """From the cause: the workers that outlive another complain only of their connections."""
    if not isinstance(error, Failure):
        return 0
    kinds = OutOfMemory, Died, Unsupported, Timeout
    return next((n for n, kind in enumerate(kinds, 1) if isinstance(error, kind)), 1 + len(kinds))
