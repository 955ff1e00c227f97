"""One machine's share of a cell's replicas. On a cluster, the others are reached through Ray."""

import socket
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from itertools import count
from typing import Any

import psutil

from samegraph.config.replication import ProcessRank
from samegraph.config.run_config import BackendSpec
from samegraph.errors import Unavailable
from samegraph.execution.context import RunContext, start_backend
from samegraph.ipc.process import Worker
from samegraph.monitoring.energy_meter import metered
from samegraph.monitoring.nvml import open_gpu
from samegraph.results.measures import Power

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
        self._workers: dict[int, Worker] = {}
        self._numbers, self._metering = count(), ExitStack()

    def graph_digest(self) -> str:
        return self._context.prepared.digest

    def doors(self, wanted: int) -> list[Endpoint]:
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

    def start(
        self, backend: BackendSpec, mode: str, place: ProcessRank
    ) -> tuple[int, dict[str, Any]]:
        context, config = self._context, self._context.config
        engine = backend.definition.runners[mode].distributed
        own = [config.gpus[rank % len(config.gpus)] for rank in place.ranks] if config.gpus else []
        # NCCL goes from card to card directly only if it sees them.
        others = [x for x in config.gpus if x not in own and place.replication.exchanges]
        device, *beside = own + others or [config.device]
        started = start_backend(
            context.launcher,
            backend,
            mode,
            device,
            config.target,
            config.timeout,
            "worker.replica_service",
            log_name=f"{backend.label}.{place.replication.update}.{place.ranks[0]}",
            beside=beside,
            replicator=engine.plugin,
            place=asdict(place),
        )
        self._workers[number := next(self._numbers)] = started.worker
        return number, started.details

    def generate_reference_data(self, mode: str) -> None:
        self._context.reference_data(mode)

    def ask(self, number: int, method: str, seconds: float, arguments: dict[str, Any]) -> Any:
        """Each host has its own files of the model and of the evidence."""
        if method == "load":
            arguments = arguments | self._context.prepared.for_mode(arguments["mode"]).for_worker
        if method == "check":
            arguments = arguments | {
                "reference_data": str(self._context.reference_data(arguments["reference_data"]))
            }
        return self._workers[number].ask(method, seconds, **arguments)

    def suspend(self, number: int) -> None:
        self._workers[number].suspend()

    def kill(self, number: int) -> None:
        self._workers[number].kill()

    def close(self, number: int) -> None:
        self._workers.pop(number).close()

    def card_bytes(self, numbers: list[int]) -> list[int | None]:
        """What those workers hold on each card."""
        pids, held = [self._workers[number].pid for number in numbers], []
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
