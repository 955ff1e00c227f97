"""Runs one machine's share of a cell's replicas. Other machines are reached through Ray."""

import socket
from contextlib import ExitStack
from dataclasses import replace
from itertools import count
from typing import Any

import psutil

from samegraph.config.replication import ProcessRank
from samegraph.enums import Mode, Precision
from samegraph.errors import Unavailable
from samegraph.execution.context import RunContext, runner_for
from samegraph.ipc.messages import Request
from samegraph.ipc.model_ref import ModelRef
from samegraph.ipc.process import Worker
from samegraph.ipc.protocol import REPLICA_SERVICE, Details, ReplicaService
from samegraph.monitoring.energy_meter import metered
from samegraph.monitoring.nvml import open_gpu
from samegraph.results.measures import Power
from samegraph.run_config import BackendSpec

LOOPBACK = "127.0.0.1"


class Host:
    """Runs the replicas' workers on one machine, and knows them by number.

    Its methods take and return only what can be pickled, since Ray may carry the calls.
    """

    def __init__(self, context: RunContext, address: str = LOOPBACK) -> None:
        self._context, self._address = context, address
        self._workers: dict[int, Worker[ReplicaService]] = {}
        self._numbers = count()
        self._metering = ExitStack()

    def graph_digest(self) -> str:
        """The hash of the graph that this host has made of the model."""
        return self._context.prepared.digest

    def interface(self) -> str:
        """The name of the network interface that has the host's address."""
        interfaces = psutil.net_if_addrs().items()
        owners = [name for name, own in interfaces if self._address in (x.address for x in own)]
        if not owners and not self._address.startswith("127."):
            raise Unavailable(f"no network interface has the node's address {self._address}")
        return owners[0] if owners else min(socket.if_nameindex())[1]  # the first is loopback

    def free_addresses(self, wanted: int) -> list[str]:
        """Find this many free ports on the host's address, each as HOST:PORT."""
        address = self._address
        with ExitStack() as held:  # hold all ports open at once, so that they differ
            free = [held.enter_context(socket.create_server((address, 0))) for _ in range(wanted)]
            return [f"{address}:{x.getsockname()[1]}" for x in free]

    def start(self, backend: BackendSpec, mode: Mode, rank: ProcessRank) -> tuple[int, Details]:
        """Start the worker of this rank. Returns its number here, and its framework's details.

        A worker may hold several replicas, whose ranks are `rank.ranks`.
        """
        config = self._context.config
        target = replace(config.target, engine_options=backend.engine_options(mode, config.device))
        runner = runner_for(backend, mode, config.device)
        own = [config.gpus[x % len(config.gpus)] for x in rank.ranks] if config.gpus else []
        # Make the other replicas' GPUs visible too, so that NCCL can copy between GPUs directly.
        others = [x for x in config.gpus if x not in own and rank.replication.all_reduces]
        device, *beside = own + others or [config.device]
        converter, strategy = backend.definition.converter, runner.distributed.plugin

        def start(service: ReplicaService) -> Details:
            return service.start_replicas(converter, runner.plugin, target, strategy, rank)

        log_name = f"{backend.label}.{rank.replication.update}.{rank.ranks[0]}"
        tf32 = target.precision == Precision.TF32
        started = self._context.launcher.start(
            runner.framework, device, REPLICA_SERVICE, start, log_name, config.timeout, tf32, beside
        )
        number = next(self._numbers)
        self._workers[number] = started.worker
        return number, started.details

    def model_files(self, mode: Mode) -> tuple[str, ModelRef]:
        """The path of this host's copy of the graph, and where the model's other files are."""
        prepared = self._context.prepared.for_mode(mode)
        return str(prepared.path), prepared.ref

    def reference_data(self, mode: Mode) -> str:
        """The folder with this host's reference data, which is generated on first use."""
        return str(self._context.reference_data(mode))

    def call(self, number: int, request: Request) -> Any:
        """Pass a request to a worker, without suspending it afterwards.

        Workers are normally suspended after each call, since their idle threads would slow the
        backend that is timed next. `ReplicaGroup` calls `suspend` once all replicas have replied.
        """
        return self._workers[number].call_and_keep_running(request)

    def suspend(self, number: int) -> None:
        """Pause a worker until its next call."""
        self._workers[number].suspend()

    def kill(self, number: int) -> None:
        """End a worker at once, from any thread."""
        self._workers[number].kill()

    def close(self, number: int) -> None:
        """End a worker, and forget its number."""
        self._workers.pop(number).close()

    def gpu_bytes(self, numbers: list[int]) -> list[int | None]:
        """The bytes that these workers hold on each GPU."""
        pids = [self._workers[number].pids[0] for number in numbers]
        held = []
        for device in self._context.config.gpus:
            with open_gpu(device) as gpu:
                users = gpu.processes() if gpu else {}
            held.append(sum(users.get(pid) or 0 for pid in pids) or None)
        return held

    def start_metering(self) -> bool:
        """Start reading power. Returns whether there is any meter."""
        self._meter = self._metering.enter_context(metered(*self._context.config.gpus))
        self._counting = self._metering.enter_context(ExitStack())
        self._counting.enter_context(self._meter.counting(is_brief=True))
        return self._meter.has_meters

    def stop_metering(self, samples: int) -> dict[str, Power]:
        """Stop reading power, and return it by device. `samples` is one replica's sample count."""
        with self._metering:
            self._counting.close()
            return self._meter.powers(samples)
