"""The driver's connection to a cluster: which nodes it uses, and how it claims them from Ray.

The driver is Ray's word for the process that submits the work: here, the user's command.
"""

import logging
import os
import socket
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from threading import Event
from typing import Any

from samegraph.distributed.resources import ClusterResources, survey
from samegraph.environments.checkout import ROOT
from samegraph.errors import HostLost, UsageError, summary
from samegraph.files.cache import new_log_folder
from samegraph.plugins import whole_code_digest
from samegraph.study.cluster.head import local_head, local_variables

LOCAL = "local"
# The label that Ray gives each node, by which a placement group selects nodes.
_NODE_ID = "ray.io/node-id"
_NAME_KEYS = ("NodeManagerHostname", "NodeManagerAddress")
_THREADS_OF_AN_ACTOR = 1100  # one for each replica, and a few more
_SECONDS_TO_CONNECT, _SECONDS_TO_START = 10, 60


@dataclass(frozen=True)
class Claim:
    """A node that is reserved whole, with samegraph's Ray actor running on it."""

    actor: Any
    node: str
    """Ray's id of the node."""
    name: str
    """The node's name in reports."""
    boot: str | None
    """The boot id. Two nodes with the same one share a machine."""


class Cluster:
    """A Ray cluster, which is joined only once it is needed."""

    def __init__(self, address: str, prefers_gpus: bool, timeout: float) -> None:
        self._address, self._prefers_gpus, self._timeout = address.strip(), prefers_gpus, timeout
        self._is_local = self._address.lower() == LOCAL
        self._exit_stack = ExitStack()
        self.is_closing = Event()
        """Set when the run is ending, to stop the threads that wait for nodes or for messages."""
        self.silent: set[str] = set()
        """The ids of the nodes that have timed out, though Ray may still list them as alive."""
        self.left_out: list[str] = []
        """The names of the nodes that are unused, because their CPUs or GPUs differ in number."""

    @cached_property
    def ray(self) -> Any:
        """The `ray` module, connected to the cluster. A local cluster is started first."""
        variables = {"RAY_USAGE_STATS_ENABLED": "0"} | (local_variables() if self._is_local else {})
        self._exit_stack.enter_context(_with_variables(variables))
        try:
            import ray
        except ImportError:
            raise UsageError("--cluster takes Ray: install samegraph's `cluster` extra") from None
        if ray.is_initialized():
            raise UsageError("--cluster joins Ray by itself, and this process has already done so")
        address = self._address
        on_nodes = {}
        if self._is_local:
            address = self._exit_stack.enter_context(local_head(new_log_folder() / "ray.log"))
            on_nodes["HOME"] = str(Path.home())
        elif address != "auto":
            _check_reachable(address)
        if (ROOT / "bench.py").exists():
            on_nodes["PYTHONPATH"] = str(ROOT)  # a checkout, which no Python has installed
        self._exit_stack.callback(ray.shutdown)
        quietly = {"log_to_driver": False, "logging_level": logging.ERROR}
        try:
            ray.init(address, runtime_env={"env_vars": on_nodes}, **quietly)
        except (ConnectionError, RuntimeError, ValueError) as error:
            raise UsageError(f"--cluster: cannot join {address} ({summary(error)})") from error
        return ray

    @cached_property
    def resources(self) -> ClusterResources:
        """The devices and cores of one node, and the number of usable nodes."""
        if self._is_local:
            return survey()
        try:
            with self.claimed(1, lambda _: None) as (claim,):
                found: ClusterResources = self.answer(claim, claim.actor.survey.remote())
        except HostLost as error:
            raise UsageError(f"--cluster: {error}") from error
        return replace(found, nodes=len(self.nodes()))

    @cached_property
    def _kind(self) -> tuple[float, float]:
        """The commonest (CPUs, GPUs) among the nodes. Only such nodes run, so times compare."""
        kinds = defaultdict(list)
        for node in (x for x in self.ray.nodes() if x["Alive"] and _kind_of(x)[0]):
            kinds[_kind_of(node)].append(node)
        if not kinds:
            raise UsageError("--cluster: none of its nodes offers a CPU")
        # Prefer nodes with GPUs if GPUs are wanted, then the commonest kind, then the largest.
        kind = max(kinds, key=lambda x: (self._prefers_gpus and x[1] > 0, len(kinds[x]), x))
        unlike = (node for other in kinds if other != kind for node in kinds[other])
        self.left_out = sorted(self._name(node["NodeID"]) for node in unlike)
        return kind

    def nodes(self) -> list[str]:
        """The ids of the usable nodes: alive, responsive and of the commonest kind."""
        alike = (x["NodeID"] for x in self.ray.nodes() if x["Alive"] and _kind_of(x) == self._kind)
        return sorted(set(alike) - self.silent)

    def host_names(self) -> list[str]:
        """Every name and address that its nodes go by.

        `results/sharing.py` removes these from results that are shared.
        """
        nodes = self.ray.nodes()
        names = [self._name(node["NodeID"]) for node in nodes]
        return names + [node[key] for node in nodes for key in _NAME_KEYS]

    def _name(self, node: str) -> str:
        """A node's name for reports: its host name or its address, whichever is unique."""
        known = {each["NodeID"]: each for each in self.ray.nodes()}
        for key in _NAME_KEYS:
            if len({each[key] for each in known.values()}) == len(known):
                return str(known[node][key])
        return f"{known[node]['NodeManagerHostname']}-{node[:6]}"

    @contextmanager
    def claimed(self, count: int, say: Callable[[str], None]) -> Iterator[list[Claim]]:
        """Reserve this many whole nodes until the `with` ends, and start an actor on each.

        `say` shows a progress message if the wait for free nodes is long.
        """
        from samegraph.study.cluster.node import NodeActor

        ray = self.ray
        cpus, gpus = self._kind
        within = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy
        needs = {"num_cpus": cpus, "num_gpus": gpus, "max_concurrency": _THREADS_OF_AN_ACTOR}
        with self._group(count, say) as group:
            nodes = ray.util.placement_group_table(group)["bundles_to_node_id"]
            claims = []
            for n in range(count):
                actor = ray.remote(NodeActor).options(scheduling_strategy=within(group, n), **needs)
                claims.append(Claim(actor.remote(), nodes[n], self._name(nodes[n]), None))
            yield [self._identified(claim) for claim in claims]

    def _identified(self, claim: Claim) -> Claim:
        """Add the node's boot id to the claim, and refuse a node with different samegraph code."""
        identity = self.answer(claim, claim.actor.identity.remote(), _SECONDS_TO_START)
        if identity.code != whole_code_digest():
            raise UsageError(f"--cluster: the node {claim.name} has another samegraph than this")
        return replace(claim, boot=identity.boot)

    @contextmanager
    def _group(self, count: int, say: Callable[[str], None]) -> Iterator[Any]:
        """Wait for a placement group of whole nodes. It is requested anew if the nodes change."""
        util = self.ray.util
        cpus, gpus = self._kind
        bundle = {"CPU": cpus} | ({"GPU": gpus} if gpus else {})
        waited = 0
        while not self.is_closing.is_set():
            if len(nodes := self.nodes()) < count:
                raise HostLost(f"it takes {count} of the nodes, and {len(nodes)} are left")
            selectors = [{_NODE_ID: f"in({','.join(nodes)})"}] * count
            group = util.placement_group(
                [bundle] * count, "STRICT_SPREAD", bundle_label_selector=selectors
            )
            try:
                while nodes == self.nodes() and not self.is_closing.is_set():
                    if group.wait(1):
                        yield group
                        return
                    if (waited := waited + 1) == _SECONDS_TO_CONNECT:
                        say(f"waiting for {count} free node{'s' if count > 1 else ''}")
            finally:
                util.remove_placement_group(group)
        raise HostLost("the run has ended")

    def answer(self, claim: Claim, pending: Any, least_seconds: float = 0) -> Any:
        """Wait for an actor's reply. Raises `HostLost` if its node dies, or passes the timeout.

        `pending` is Ray's future for the call. The timeout is raised to at least `least_seconds`.
        """
        seconds = max(self._timeout, least_seconds)
        try:
            return self.ray.get(pending, timeout=seconds)
        except self.ray.exceptions.GetTimeoutError:
            self.silent.add(claim.node)
            raise HostLost(f"the node {claim.name} gave no answer within {seconds:g} s") from None
        except self.ray.exceptions.RayError as error:
            if lacking := str(error).partition("No module named ")[2].partition("\n")[0]:
                problem = f"Ray's Python on {claim.name} lacks {lacking}"
                raise UsageError(f"--cluster: {problem}") from None
            raise HostLost(f"the node {claim.name} died, or our process on it") from error

    def close(self) -> None:
        """Leave the cluster, and stop it if it is local."""
        self._exit_stack.close()


@contextmanager
def _with_variables(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


def _kind_of(node: dict[str, Any]) -> tuple[float, float]:
    """A node's numbers of CPUs and GPUs."""
    return node["Resources"].get("CPU", 0), node["Resources"].get("GPU", 0)


def _check_reachable(address: str) -> None:
    """Refuse an address at which nothing listens, since Ray itself would try for minutes."""
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 2**16) or "/" in host:
        raise UsageError(f"--cluster takes local, auto or the head's HOST:PORT, not {address!r}")
    try:
        socket.create_connection((host, int(port)), _SECONDS_TO_CONNECT).close()
    except (OSError, ValueError) as error:
        raise UsageError(f"--cluster: nothing answers at {address} ({error})") from error
