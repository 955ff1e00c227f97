"""DistributedDataParallel, with a process for each replica."""

import os
import socket
from collections.abc import Callable
from datetime import timedelta
from functools import partial

import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from samegraph.backends import replicas
from samegraph.backends.contracts import Program
from samegraph.errors import Unavailable

from .runner import PyTorchRunner

_TIMEOUT = timedelta(days=20)  # the parent enforces the real one


class DistributedStrategy(replicas.DistributedStrategy):
    def join(self) -> None:
        rank = self.process_rank
        if not rank.has_peers:
            return
        library = "nccl" if self.target.device == "cuda" else "gloo"
        if not (distributed.is_available() and distributed.is_backend_available(library)):
            raise Unavailable(f"PyTorch {torch.__version__} was built without {library}")
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            is_chosen = rank.replication.hosts > 1 and name in os.environ
            os.environ[name] = os.environ[name] if is_chosen else rank.interface
        os.environ["TORCH_NCCL_ENABLE_MONITORING"] = "0"  # it takes a suspended worker for hung
        # By itself the store would listen on every interface.
        listener = None if rank.process else socket.create_server(rank.endpoint(0)).detach()
        new_store = partial(
            distributed.TCPStore,
            *rank.endpoint(0),
            rank.processes,
            is_master=not rank.process,
            timeout=_TIMEOUT,
            master_listen_fd=listener,
        )
        try:
            store = new_store()
        except NotImplementedError:  # in older releases, only the former server takes a socket
            store = new_store(use_libuv=False)
        distributed.init_process_group(
            library, store=store, rank=rank.process, world_size=rank.processes, timeout=_TIMEOUT
        )

    def create(self, convert: Callable[[], Program]) -> replicas.DataParallelRunner:
        runner = self.plain.create(convert(), self.target)
        assert isinstance(runner, PyTorchRunner)
        torch.manual_seed(self.target.seed)  # building a module sets the run's own
        group = replicas.IndependentReplicas([runner])
        if self.process_rank.has_peers:
            group.bucket_mb = self.process_rank.replication.bucket_mb
            group.engine = f"DistributedDataParallel on {distributed.get_backend()}"
            runner.wrap_module(partial(self._distributed, runner.program))
        return group

    def _distributed(self, program: Program, module: torch.nn.Module) -> torch.nn.Module:
        # It would wait for the gradient of a weight that the loss does not depend on.
        trained = {id(program.handles[name]) for name in program.graph.parameters}
        for weight in module.parameters():
            weight.requires_grad_(id(weight) in trained)
        return DistributedDataParallel(
            module,
            broadcast_buffers=False,
            bucket_cap_mb=self.process_rank.replication.bucket_mb,
            gradient_as_bucket_view=True,
        )
