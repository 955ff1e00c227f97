"""How a program is replicated over devices, and which of the replicas one process holds."""

from dataclasses import dataclass

REPLICATED, PARAMETER_SERVER, INDEPENDENT = "replicated", "parameter_server", "independent"
VARIABLE_UPDATES = (REPLICATED, PARAMETER_SERVER, INDEPENDENT)


@dataclass(frozen=True)
class Replication:
    """The number of data-parallel replicas, their hosts, and how they share gradients."""

    count: int
    hosts: int = 1
    update: str = REPLICATED
    """How gradients are shared: by all-reduce, through a parameter server, or not at all."""
    bucket_mb: float | None = None
    """The MiB of gradients in one all-reduce. None leaves it to the framework."""
    parameter_device: str | None = None
    """Where a parameter server on one host keeps the weights: cpu or gpu."""

    @property
    def per_host(self) -> int:
        """The number of replicas on each host."""
        return self.count // self.hosts

    @property
    def all_reduces(self) -> bool:
        """Whether the replicas combine their gradients."""
        return self.update != INDEPENDENT


@dataclass(frozen=True)
class ProcessRank:
    """One process's rank in a replica group, and the addresses of its peers."""

    replication: Replication
    process: int
    """This process's index in `addresses`."""
    addresses: list[str]
    """The address of each process, as HOST:PORT. The port was free a moment ago."""
    interface: str
    """The network interface that has this process's address."""

    @property
    def processes(self) -> int:
        """The number of processes in the group."""
        return len(self.addresses)

    @property
    def ranks(self) -> range:
        """The ranks of the replicas in this process."""
        count = self.replication.count // self.processes
        return range(self.process * count, (self.process + 1) * count)

    @property
    def has_peers(self) -> bool:
        """Whether it shares gradients with other processes."""
        return self.replication.all_reduces and self.processes > 1

    def endpoint(self, process: int) -> tuple[str, int]:
        """The host and port of a process."""
        host, _, port = self.addresses[process].rpartition(":")
        return host, int(port)
