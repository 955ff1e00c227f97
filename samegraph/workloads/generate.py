"""`generate`: a language model's prefill and decode, in tokens per second."""

from typing import TYPE_CHECKING

from samegraph.config.generation import GenerationOptions
from samegraph.config.option_groups import Options
from samegraph.enums import Mode, Precision
from samegraph.errors import UsageError
from samegraph.results.records import Row
from samegraph.run_config import RunConfig
from samegraph.tables.formatting import figure, percent
from samegraph.tables.grouping import Group
from samegraph.tables.table import Table, table_by_row
from samegraph.workloads.benchmark import TIMING_GROUPS, times_table
from samegraph.workloads.workload import Workload

if TYPE_CHECKING:
    from samegraph.workloads.cells.cell import Cell, PreparedRun

# The options of every workload that do not apply to a language model.
_NOT_FOR_GENERATION = ("shape", "input_size", "input", "expect")


class Generate(Workload):
    """The `generate` command."""

    name = "generate"
    summary = "time a language model's prefill and decode with a KV cache, in tokens per second"
    examples = (
        "generate --model hf:distilbert/distilgpt2 --backends pytorch,onnxruntime,openvino",
        "generate --model llama_small --prompt-tokens 128,1024 --new-tokens 32",
        "generate --model decoder.onnx --backends onnxruntime --inputs story.txt",
    )
    option_groups = (GenerationOptions, *TIMING_GROUPS)
    modes = (Mode.GENERATE,)
    takes_replicas = False

    def new_cell(self, run: "PreparedRun", mode: Mode) -> "Cell":
        from samegraph.workloads.cells.generate import GenerateCell

        return GenerateCell(run, mode)

    def default_batch_size(self, options: Options) -> int:
        return 1

    def check(self, config: RunConfig) -> None:
        super().check(config)
        for name in filter(config.options.values.get, _NOT_FOR_GENERATION):
            flag = f"--{name.replace('_', '-')}"
            raise UsageError(f"generate takes --prompt-tokens and --new-tokens, and no {flag}")
        if config.inputs and not config.has_text_inputs:
            raise UsageError("--inputs: generate takes its tokens from a .txt file")
        if config.settings.precision != Precision.FP32:
            raise UsageError(
                "generate runs a module in fp32, and an ONNX file in the precision that it has;"
                " drop --precision"
            )

    def tables(self, groups: list[Group]) -> list[Table]:
        own = [group for group in groups if group.mode == Mode.GENERATE]
        return [times_table(own, "Tokens/s"), _agreement(own), _bandwidth(own)]


def _agreement(groups: list[Group]) -> Table:
    def cells_of(row: Row) -> list[str] | None:
        if not (row.generation and (agreement := row.generation.agreement)):
            return None
        return [agreement.baseline, f"{agreement.top1:.1%}", f"{agreement.kl:.1e}"]

    legend = "Top-1 is how often both choose the same next token. KL is the mean, in nats."
    return table_by_row("Agreement", ("Baseline", "Top-1", "KL"), groups, cells_of, legend)


def _bandwidth(groups: list[Group]) -> Table:
    def cells_of(row: Row) -> list[str] | None:
        step, facts = (row.phases or {}).get("decode"), row.generation
        if not (row.is_ranked and step and facts and facts.peak_bytes_per_second):
            return None
        rate, peak = 1000 * facts.bytes_per_step / step.median_ms, facts.peak_bytes_per_second
        sizes = figure(facts.bytes_per_step, 1e6), figure(rate, 1e9), figure(peak, 1e9)
        return [*sizes, percent(rate / peak)]

    header = ("MB per step", "GB/s", "Peak GB/s", "% of peak")
    legend = "The peak is that of the fastest backend on one large matrix-vector product."
    return table_by_row("Decode bandwidth", header, groups, cells_of, legend)
