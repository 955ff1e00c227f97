"""`train` and `evaluate`: each backend goes through the same batches of a real data set."""

from typing import TYPE_CHECKING

from samegraph.config import options as opts
from samegraph.config.option_groups import OptionGroups
from samegraph.config.training import CheckpointOptions, EvaluationOptions, TrainOptions
from samegraph.enums import Mode
from samegraph.errors import UsageError
from samegraph.run_config import RunConfig
from samegraph.tables.grouping import Group
from samegraph.tables.table import Table
from samegraph.workloads.training_tables import accuracy_table, duration_table
from samegraph.workloads.workload import Workload

if TYPE_CHECKING:
    from samegraph.workloads.cells.cell import Cell, PreparedRun


class Evaluate(Workload):
    """The `evaluate` command."""

    name = "evaluate"
    summary = "measure the accuracy of trained weights on each backend"
    examples = ("evaluate --model torchvision:resnet18 --pretrained --data-dir imagenet",)
    option_groups = (opts.DataOptions, EvaluationOptions, opts.WarmUpOptions, opts.GateOptions)
    modes = (Mode.INFER,)
    takes_replicas = False

    def new_cell(self, run: "PreparedRun", mode: Mode) -> "Cell":
        from samegraph.workloads.cells.evaluation import EvaluationCell

        return EvaluationCell(run, mode)

    def check(self, config: RunConfig) -> None:
        _require_data(config)
        if config.eval_samples == 0:
            raise UsageError("--eval-samples must be above 0 for `evaluate`")


class Train(Workload):
    """The `train` command."""

    name = "train"
    summary = "train on a data set with each backend, and compare loss and accuracy"
    examples = ("train --model lenet --dataset mnist --epochs 2 --checkpoint-dir runs",)
    option_groups: OptionGroups = (opts.DataOptions, TrainOptions, opts.OptimizerOptions)
    option_groups += (EvaluationOptions, CheckpointOptions)
    option_groups += (opts.WarmUpOptions, opts.GateOptions, opts.ReplicaOptions)
    modes = (Mode.TRAIN,)

    def new_cell(self, run: "PreparedRun", mode: Mode) -> "Cell":
        from samegraph.workloads.cells.training import TrainingCell

        return TrainingCell(run, mode)

    def check(self, config: RunConfig) -> None:
        _require_data(config)
        if config.options[TrainOptions].target_accuracy and config.eval_samples == 0:
            raise UsageError("--target-accuracy needs the tests that --eval-samples 0 leaves out")
        # Replicas that skip the all-reduce do not share gradients, so their weights diverge.
        if config.replication and not config.replication.all_reduces:
            raise UsageError(
                "independent replicas would each learn another network; `run` times them"
            )

    def tables(self, groups: list[Group]) -> list[Table]:
        return [accuracy_table(groups), duration_table(groups)]


def _require_data(config: RunConfig) -> None:
    if config.data is None:
        raise UsageError("--dataset or --data-dir is missing; `run` times random batches")
