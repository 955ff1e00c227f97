"""Runs each config of a study on nodes of its own, and retries on other nodes if one is lost."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field, replace
from threading import Lock
from typing import TYPE_CHECKING

from samegraph.config.identity import Identity, machine_differences
from samegraph.enums import Mode
from samegraph.errors import HostLost, ModelFailure, UsageError
from samegraph.progress import Progress
from samegraph.results.records import Row, RunResults
from samegraph.run_config import RunConfig
from samegraph.study.cluster.connection import Claim, Cluster

if TYPE_CHECKING:
    from samegraph.study.cluster.node import Finished

_ATTEMPTS = 3  # so that a cell which kills its nodes cannot take a whole cluster down
_POLL_SECONDS = 2.0


@dataclass
class ClusterScheduler:
    """Runs configs on a cluster, as many at a time as it has nodes."""

    cluster: Cluster
    results: RunResults
    progress: Progress
    keep: Callable[[RunConfig, Mode, list[Row], Identity, list[str]], None]
    """Stores a finished cell: `keep(config, mode, rows, hashes of model and data, errors)`."""
    fail: Callable[[RunConfig, Exception], None]
    """Records the error that ended a config."""
    _lock: Lock = field(default_factory=Lock)
    _machines: dict[str, str] = field(default_factory=dict)
    """The name of the first node seen on each machine, by boot id."""

    def run(self, jobs: list[tuple[RunConfig, list[Mode]]]) -> None:
        """Run each config in its modes, and return when all have ended."""
        cluster = self.cluster
        self.progress.step("Joining Ray")
        nodes = cluster.nodes()
        self.results.host_names = cluster.host_names()
        if cluster.left_out:
            self._warn(f"Nodes unlike the others were left out: {', '.join(cluster.left_out)}.")
        with ThreadPoolExecutor(max(1, len(nodes))) as pool:
            try:
                for job in as_completed([pool.submit(self._run_job, *job) for job in jobs]):
                    job.result()
            except BaseException:
                cluster.is_closing.set()
                raise

    def _run_job(self, config: RunConfig, modes: list[Mode]) -> None:
        """Run a config, again if its nodes are lost. Finished modes are removed from `modes`."""
        hosts = config.replication.hosts if config.replication else 1
        losses: list[str] = []
        while not self.cluster.is_closing.is_set():
            has_nodes = False
            try:
                with self.cluster.claimed(hosts, self.progress.step) as claims:
                    has_nodes = True
                    if losses:
                        self._warn(f"{config} was run again, because {losses[-1]}.")
                    self._run_on(config, modes, claims)
                return
            except HostLost as error:
                losses.append(str(error))
                self.progress.step(f"{config}: {error}")
                # Every cell had finished before the node was lost.
                if not modes:
                    return
                # Retry, unless the claim itself failed because too few nodes are left.
                if len(losses) < _ATTEMPTS and (has_nodes or len(self.cluster.nodes()) >= hosts):
                    continue
                failure: Exception = ModelFailure("; then ".join(losses))
            except (UsageError, ModelFailure) as error:
                failure = error
            with self._lock:
                if not self.cluster.is_closing.is_set():
                    self.fail(config, failure)
            return

    def _run_on(self, config: RunConfig, modes: list[Mode], claims: list[Claim]) -> None:
        """Run the config on the claimed nodes, and relay their messages until it ends.

        The first node leads: it runs the cells. The others only host replicas for it.
        """
        from samegraph.study.cluster.node import Ended

        cluster = self.cluster
        leader, *others = claims
        placed = replace(config, host_names=tuple(claim.name for claim in claims))
        for claim in claims:
            first = self._machines.setdefault(claim.boot or claim.node, claim.name)
            if first != claim.name:
                pair = " and ".join(sorted((first, claim.name)))
                self._warn(f"The nodes {pair} are one machine, and slow each other.")
        for other in others:
            other.actor.follow.remote(placed, modes)
        leader.actor.lead.remote(placed, modes, self.results.is_sweep, [x.actor for x in others])
        wait = min(_POLL_SECONDS, config.timeout / 4)
        while not cluster.is_closing.is_set():
            news = cluster.answer(leader, leader.actor.news.remote(wait))
            if isinstance(news, Ended):
                if news.error:
                    raise news.error
                return
            if isinstance(news, str):
                self.progress.step(f"{leader.name}: {news}")
            elif news:
                for other in others:
                    news.results.warnings += cluster.answer(other, other.actor.warnings.remote())
                modes.remove(news.mode)
                self._accept(config, leader, news)
            for other in others:
                if doing := cluster.answer(other, other.actor.news.remote(0)):
                    self.progress.step(f"{other.name}: {doing}")

    def _accept(self, config: RunConfig, leader: Claim, cell: "Finished") -> None:
        """Store a cell from a node, and warn if that node differs from the others."""
        theirs, ours = cell.results, self.results.environment
        if differences := machine_differences(ours, theirs.environment):
            self._warn(f"The node {leader.name} is unlike the first ({differences[0]}).")
        for warning in theirs.warnings:
            self._warn(warning)
        for row in theirs.rows:
            # The reason ends in the path of a log, so say which node has that file.
            if len(row.hosts) == 1 and "; see " in (row.reason or ""):
                row.reason = f"{row.reason} on {leader.name}"
        for name, details in theirs.environment["frameworks"].items():
            known = ours.setdefault("frameworks", {}).setdefault(name, details)
            if known["version"] != details["version"]:
                self._warn(f"The node {leader.name} has {name} {details['version']}.")
        with self._lock:
            self.keep(config, cell.mode, theirs.rows, cell.hashes, theirs.errors)

    def _warn(self, warning: str) -> None:
        with self._lock:
            self.results.warn(warning)
