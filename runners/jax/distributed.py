"""JAX's sharding. Every array has a first axis with one entry for each device of a mesh."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from samegraph.backends import replicas
from samegraph.backends.contracts import Program
from samegraph.config.replication import Replication
from samegraph.config.settings import Target
from samegraph.errors import Unsupported
from samegraph.graph.model import Arrays

from .runner import JaxInferrer, JaxRunner, JaxTrainer, Weights, apply_settings, described

_AXIS = "replica"
_BY_REPLICA = PartitionSpec(_AXIS)


class DistributedStrategy(replicas.DistributedStrategy):
    def configure(self) -> dict[str, Any]:
        if not hasattr(jax, "shard_map"):
            raise Unsupported(f"JAX {jax.__version__} is too old for replicas")
        target = self.target
        count = len(self.process_rank.ranks)
        self._bucket_mb = (
            self.process_rank.replication.bucket_mb if target.device == "cuda" else None
        )
        if self._bucket_mb:
            flag = f"--xla_gpu_all_reduce_combine_threshold_bytes={int(self._bucket_mb * 2**20)}"
            os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {flag}"
        if target.device == "cpu":
            jax.config.update("jax_num_cpu_devices", count)
        together = replace(target, threads=count * target.threads)
        if not self.process_rank.has_peers:
            return self.plain.configure(together)
        apply_settings(together)  # no device may be touched before the processes have met
        return described(target)

    def join(self) -> None:
        rank = self.process_rank
        if not rank.has_peers:
            return
        if self.target.device == "cpu":
            _bind_gloo_to(rank.interface)
        jax.distributed.initialize(
            rank.addresses[0],
            rank.processes,
            rank.process,
            cluster_detection_method="deactivate",
            coordinator_bind_address=rank.addresses[0],
        )
        jax.devices()

    def create(self, convert: Callable[[], Program]) -> replicas.DataParallelRunner:
        program = convert()
        replication = self.process_rank.replication
        kind = _Trainer if program.graph.training else _Inferrer
        made = kind(program, self.target, replication)
        made.bucket_mb = self._bucket_mb if replication.all_reduces else None
        return made


def _bind_gloo_to(interface: str) -> None:
    """Make Gloo use this interface. JAX has no setting for it, and often picks loopback.

    By itself it takes the address that the host's name resolves to.
    """
    from jax._src.lib import _jax

    _jax.make_gloo_tcp_collectives = partial(_jax.make_gloo_tcp_collectives, interface=interface)


class _Sharded(replicas.DataParallelRunner, JaxRunner):
    engine = "shard_map"

    def __init__(self, program: Program, target: Target, replication: Replication) -> None:
        self._devices = jax.local_devices()
        self._all_reduces = replication.all_reduces
        self._mesh = Mesh(np.array(jax.devices()), [_AXIS])
        self.count = len(self._devices)
        super().__init__(program, target)

    def _sharded(self, *parts: Any) -> Array:
        """One array over the mesh, from a part for each of this process's devices."""
        own = [np.array(part, order="C")[None] for part in parts]
        return jax.make_array_from_single_device_arrays(
            (self._mesh.size, *own[0].shape[1:]),
            NamedSharding(self._mesh, _BY_REPLICA),
            jax.device_put(own, self._devices),
        )

    def _put(self, tree: Any) -> Any:
        return jax.tree.map(lambda leaf: self._sharded(*[leaf] * self.count), tree)

    def _fetched(self, array: Array, replica: int = 0) -> np.ndarray:
        (part,) = (x for x in array.addressable_shards if x.device == self._devices[replica])
        return np.array(part.data)[0, ...]

    def _compiled(self, function: Callable[..., Any], *donated: int) -> Any:
        def on_one_device(*arguments: Any) -> Any:
            made = function(*jax.tree.map(lambda x: x[0], arguments))
            return jax.tree.map(lambda x: jax.numpy.expand_dims(x, 0), made)

        specs = {"in_specs": _BY_REPLICA, "out_specs": _BY_REPLICA}
        sharded = jax.shard_map(on_one_device, mesh=self._mesh, check_vma=False, **specs)
        return super()._compiled(sharded, *donated)

    def _first_key(self) -> Array:
        seeds = self._sharded(*(np.int64(self.target.seed + x) for x in range(self.count)))
        return self._compiled(jax.random.key)(seeds)

    def feed_each(self, batches: Sequence[Arrays]) -> None:
        self._inputs = [self._sharded(*(x[name] for x in batches)) for name in self.graph.inputs]
        self._awaited = self._inputs

    def outputs_each(self) -> list[Arrays]:
        named = dict(zip(self.graph.outputs, self._outputs, strict=True))
        return [{k: self._fetched(x, n) for k, x in named.items()} for n in range(self.count)]

    def state_of(self, replica: int) -> Arrays:
        return {name: self._fetched(array, replica) for name, array in self._state().items()}

    def allocator_peaks(self) -> list[int | None]:
        return [self.allocator_peak()] * self.count


class _Inferrer(_Sharded, JaxInferrer):
    pass


class _Trainer(_Sharded, JaxTrainer):
    def _pulled_back(self, pull_back: Any, scale: Array) -> Weights:
        gradients = super()._pulled_back(pull_back, scale)
        return jax.lax.pmean(gradients, _AXIS) if self._all_reduces else gradients
