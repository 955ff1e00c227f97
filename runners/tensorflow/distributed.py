"""`tf.distribute`'s strategies, around one converted program for each device."""

import math
from collections.abc import Callable
from itertools import cycle
from typing import Any, cast

import tensorflow as tf

from samegraph.backends import replicas
from samegraph.backends.contracts import Program
from samegraph.config.replication import PARAMETER_SERVER, REPLICATED, Replication

from .kernels import explained
from .optimizers import Learning
from .runner import TensorFlowRunner

_MEAN = tf.distribute.ReduceOp.MEAN


class DistributedStrategy(replicas.DistributedStrategy):
    def configure(self) -> dict[str, Any]:
        details = super().configure()
        count = len(self.process_rank.ranks)
        kind = "CPU" if self.target.device == "cpu" else "GPU"
        self._devices = [f"{kind}:{index}" for index in range(count)]
        self._home = (
            "CPU:0" if self.process_rank.replication.parameter_device == "cpu" else f"{kind}:0"
        )
        if kind == "CPU":
            parts = [tf.config.LogicalDeviceConfiguration()] * count
            tf.config.set_logical_device_configuration(
                tf.config.list_physical_devices(kind)[0], parts
            )
        # The devices share both pools.
        tf.config.threading.set_intra_op_parallelism_threads(count * self.target.threads)
        tf.config.threading.set_inter_op_parallelism_threads(count)
        return details

    def join(self) -> None:
        """Make the one strategy of all programs. Two would give their all-reduces the same keys."""
        rank = self.process_rank
        options = tf.distribute.experimental
        if rank.has_peers:
            on_cuda = self.target.device == "cuda"
            cluster = tf.distribute.cluster_resolver.SimpleClusterResolver(
                tf.train.ClusterSpec({"worker": rank.addresses}),
                task_type="worker",
                task_id=rank.process,
                num_accelerators={"GPU": len(self._devices) if on_cuda else 0},
                rpc_layer="grpc",
            )
            library = options.CommunicationImplementation["NCCL" if on_cuda else "RING"]
            self._strategy = tf.distribute.MultiWorkerMirroredStrategy(
                cluster, options.CommunicationOptions(implementation=library)
            )
        elif rank.replication.update == PARAMETER_SERVER:
            self._strategy = options.CentralStorageStrategy(self._devices, self._home)
        else:
            self._strategy = tf.distribute.MirroredStrategy(self._devices)

    def create(self, convert: Callable[[], Program]) -> replicas.DataParallelRunner:
        replication = self.process_rank.replication
        runner = cast(Any, self.plain).RUNNER
        is_central = replication.update == PARAMETER_SERVER
        programs = self._programs(convert, is_central)
        shared = None
        if is_central:
            with tf.device(self._home):
                shared = Learning(programs[0], self.target)
        runners = [
            runner(program, self.target, device, shared)
            for program, device in zip(programs, self._devices, strict=True)
        ]
        return _Distributed(runners, self._strategy, replication, self._home)

    def _programs(self, convert: Callable[[], Program], is_central: bool) -> list[Program]:
        """A program for each device. Under a parameter server, all share the first's parameters."""
        central: list[tf.Variable] = []

        def making(create: Callable[..., tf.Variable], **settings: Any) -> tf.Variable:
            if not (is_central and settings["trainable"]):
                return create(**settings)
            if programs:
                return next(again)
            with tf.device(self._home):
                central.append(create(**settings))
            return central[-1]

        programs: list[Program] = []
        again = cycle(central)
        for device in self._devices:
            with tf.device(device), tf.variable_creator_scope(making):
                programs.append(convert())
        return programs


class _Distributed(replicas.IndependentReplicas):
    def __init__(
        self,
        runners: list[TensorFlowRunner],
        strategy: tf.distribute.Strategy,
        replication: Replication,
        home: str,
    ) -> None:
        super().__init__(runners)
        self._runners, self._strategy, self._home = runners, strategy, home
        self._replication = replication
        self.engine = type(strategy).__name__.replace("CollectiveAllReduce", "MultiWorkerMirrored")
        self.bucket_mb = replication.bucket_mb if replication.update == REPLICATED else None
        self._step = explained(tf.function(self._traced_step, autograph=False))

    def iteration(self) -> None:
        made = self._step([runner.inputs for runner in self._runners])
        for runner, outputs in zip(self._runners, made, strict=True):
            runner.made = outputs

    inference = iteration

    def _traced_step(self, inputs: list[list[tf.Tensor]]) -> list[list[tf.Tensor]]:
        strategy = self._strategy
        is_central = self._replication.update == PARAMETER_SERVER
        made: dict[int, list[tf.Tensor]] = {}

        def replica_step() -> Any:
            context = tf.distribute.get_replica_context()
            index = int(tf.get_static_value(context.replica_id_in_sync_group)) % self.count
            runner = self._runners[index]
            made[index], gradients = runner.traced_passes(inputs[index])
            if not self.graph.training or is_central:
                return gradients
            if self._replication.all_reduces:
                size = math.ceil((self.bucket_mb or 0) * 2**20)
                packs = tf.distribute.experimental.CommunicationOptions(bytes_per_pack=size)
                gradients = context.all_reduce(_MEAN, gradients, packs)
            runner.learning.apply(gradients)
            return []

        if gradients := strategy.run(replica_step):
            means = strategy.extended.batch_reduce_to(_MEAN, [(x, self._home) for x in gradients])
            with tf.device(self._home):
                own = [strategy.experimental_local_results(mean)[0] for mean in means]
                self._runners[0].learning.apply(own)
        return [made[index] for index in range(self.count)]
