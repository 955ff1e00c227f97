"""One machine's share of a cell's replicas. On a cluster, the others are reached through Ray."""

import socket
from contextlib import ExitStack
from dataclasses import dataclass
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


@dataclass(frozen=True)
class Endpoint:
    """Where a worker may listen."""

    address: str
    interface: str


class Host:
    """It takes and gives only what can be pickled, and knows its workers by number."""

    def __init__(self, context: RunContext, address: str = LOOPBACK) -> None:
        self._context, self._address = context, address
        self._workers: dict[int, Worker[ReplicaService]] = {}
        self._numbers, self._metering = count(), ExitStack()

    def graph_digest(self) -> str:
        return self._context.prepared.digest

    def endpoints(self, wanted: int) -> list[Endpoint]:
        interfaces = psutil.net_if_addrs().items()
        owners = [name for name, own in interfaces if self._address in (x.address for x in own)]
        if not owners and not self._address.startswith("127."):
            raise Unavailable(f"no network interface has the node's address {self._address}")
        interface = (owners or [min(socket.if_nameindex())[1]])[0]
        with ExitStack() as held:  # together, so that they differ
            free = [
                held.enter_context(socket.create_server((self._address, 0))) for _ in range(wanted)
            ]
            return [Endpoint(f"{self._address}:{x.getsockname()[1]}", interface) for x in free]

    def start(self, backend: BackendSpec, mode: Mode, rank: ProcessRank) -> tuple[int, Details]:
        """Start the worker of this rank. Returns its number here, and its framework's details."""
        config, target = self._context.config, self._context.config.target
        runner = runner_for(backend, mode, config.device)
        own = [config.gpus[x % len(config.gpus)] for x in rank.ranks] if config.gpus else []
        # NCCL goes from GPU to GPU directly only if it sees them.
        others = [x for x in config.gpus if x not in own and rank.replication.exchanges]
        device, *beside = own + others or [config.device]
        plugins = backend.definition.converter, runner.plugin
        started = self._context.launcher.start(
            runner.framework,
            device,
            REPLICA_SERVICE,
            lambda service: service.start_replicas(
                *plugins, target, runner.distributed.plugin, rank
            ),
            f"{backend.label}.{rank.replication.update}.{rank.ranks[0]}",
            config.timeout,
            target.precision == Precision.TF32,
            beside,
        )
        number = next(self._numbers)
        self._workers[number] = started.worker
        return number, started.details

    def model_files(self, mode: Mode) -> tuple[str, ModelRef]:
        """The path of this host's copy of the graph, and the reference to its other files."""
        prepared = self._context.prepared.for_mode(mode)
        return str(prepared.path), prepared.ref

    def reference_data(self, mode: Mode) -> str:
        """The folder with this host's reference data, which is generated on first use."""
        return str(self._context.reference_data(mode))

    def call(self, number: int, request: Request) -> Any:
        """Pass a request to a worker, and leave that running."""
        return self._workers[number].call_and_keep_running(request)

    def suspend(self, number: int) -> None:
        self._workers[number].suspend()

    def kill(self, number: int) -> None:
        self._workers[number].kill()

    def close(self, number: int) -> None:
        self._workers.pop(number).close()

    def gpu_bytes(self, numbers: list[int]) -> list[int | None]:
        """What those workers hold on each card."""
        pids, held = [self._workers[number].pids[0] for number in numbers], []
        for device in self._context.config.gpus:
            with open_gpu(device) as gpu:
                users = gpu.processes() if gpu else {}
            held.append(sum(users.get(pid) or 0 for pid in pids) or None)
        return held

    def start_metering(self) -> bool:
        """Tells whether there is any meter."""
        self._meter = self._metering.enter_context(metered(*self._context.config.gpus))
        self._counting = self._metering.enter_context(ExitStack())
        self._counting.enter_context(self._meter.counting(is_brief=True))
        return self._meter.has_meters

    def stop_metering(self, samples: int) -> dict[str, Power]:
        """By device. `samples` are those of one replica."""
        with self._metering:
            self._counting.close()
            return self._meter.powers(samples)
