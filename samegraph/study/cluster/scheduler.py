"""Gives each plan of a study to nodes of its own, and to others if those are lost."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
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


class ClusterScheduler:
    def __init__(
        self,
        cluster: Cluster,
        results: RunResults,
        progress: Progress,
        keep: Callable[[RunConfig, Mode, list[Row], Identity, list[str]], None],
        fail: Callable[[RunConfig, Exception], None],
    ) -> None:
        """`keep` takes a finished cell with its errors, and `fail` what ended a plan."""
        self._cluster, self._results, self._progress = cluster, results, progress
        self._keep, self._fail, self._lock = keep, fail, Lock()
        self._machines: dict[str, str] = {}

    def run(self, jobs: list[tuple[RunConfig, list[Mode]]]) -> None:
        cluster = self._cluster
        self._progress.step("Joining Ray")
        nodes = cluster.nodes()
        self._results.host_names = cluster.host_names()
        if cluster.left_out:
            self._warn(f"Nodes unlike the others were left out: {', '.join(cluster.left_out)}.")
        with ThreadPoolExecutor(max(1, len(nodes))) as pool:
            try:
                for job in as_completed([pool.submit(self._carry_out, *job) for job in jobs]):
                    job.result()
            except BaseException:
                cluster.is_closing.set()
                raise

    def _carry_out(self, config: RunConfig, modes: list[Mode]) -> None:
        """`modes` shrinks as they are finished, so that none is run twice."""
        hosts, losses = config.replication.hosts if config.replication else 1, list[str]()
        while not self._cluster.is_closing.is_set():
            has_nodes = False
            try:
                with self._cluster.claimed(hosts, self._progress.step) as claims:
                    has_nodes = True
                    if losses:
                        self._warn(f"{config} was run again, because {losses[-1]}.")
                    self._attend(config, modes, claims)
                return
            except HostLost as error:
                losses.append(str(error))
                self._progress.step(f"{config}: {error}")
                if not modes:
                    return
                if len(losses) < _ATTEMPTS and (has_nodes or len(self._cluster.nodes()) >= hosts):
                    continue
                failure: Exception = ModelFailure("; then ".join(losses))
            except (UsageError, ModelFailure) as error:
                failure = error
            with self._lock:
                if not self._cluster.is_closing.is_set():
                    self._fail(config, failure)
            return

    def _attend(self, config: RunConfig, modes: list[Mode], claims: list[Claim]) -> None:
        from samegraph.study.cluster.node import Ended

        cluster, (leader, *others) = self._cluster, claims
        placed = replace(config, host_names=tuple(claim.name for claim in claims))
        for claim in claims:
            first = self._machines.setdefault(claim.boot or claim.node, claim.name)
            if first != claim.name:
                pair = " and ".join(sorted((first, claim.name)))
                self._warn(f"The nodes {pair} are one machine, and slow each other.")
        for other in others:
            other.actor.follow.remote(placed, modes)
        leader.actor.lead.remote(placed, modes, self._results.is_sweep, [x.actor for x in others])
        wait = min(_POLL_SECONDS, config.timeout / 4)
        while not cluster.is_closing.is_set():
            news = cluster.answer(leader, leader.actor.news.remote(wait))
            if isinstance(news, Ended):
                if news.error:
                    raise news.error
                return
            if isinstance(news, str):
                self._progress.step(f"{leader.name}: {news}")
            elif news:
                for other in others:
                    news.results.warnings += cluster.answer(other, other.actor.warnings.remote())
                modes.remove(news.mode)
                self._accept(config, leader, news)
            for other in others:
                if said := cluster.answer(other, other.actor.news.remote(0)):
                    self._progress.step(f"{other.name}: {said}")

    def _accept(self, config: RunConfig, leader: Claim, cell: "Finished") -> None:
        theirs, ours = cell.results, self._results.environment
        if differences := machine_differences(ours, theirs.environment):
            self._warn(f"The node {leader.name} is unlike the first ({differences[0]}).")
        for warning in theirs.warnings:
            self._warn(warning)
        for row in theirs.rows:
            if len(row.hosts) == 1 and "; see " in (row.reason or ""):
                row.reason = f"{row.reason} on {leader.name}"
        for name, details in theirs.environment["frameworks"].items():
            known = ours.setdefault("frameworks", {}).setdefault(name, details)
            if known["version"] != details["version"]:
                self._warn(f"The node {leader.name} has {name} {details['version']}.")
        with self._lock:
            self._keep(config, cell.mode, theirs.rows, cell.contents, theirs.errors)

    def _warn(self, warning: str) -> None:
        with self._lock:
            self._results.warn(warning)
