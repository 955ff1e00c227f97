"""Creates a backend's row of the results, and applies the parity gate's verdict to it."""

from pathlib import Path

from samegraph.backends.releases import split_release
from samegraph.config.settings import values_for
from samegraph.enums import Mode, Status, Verdict
from samegraph.graph.flops import flops, layer_count
from samegraph.graph.loss import describe_loss
from samegraph.models.prepared_model import PreparedModel
from samegraph.results.records import Parity, Row
from samegraph.run_config import RunConfig

_STATUS_OF_VERDICT = {Verdict.FAIL: Status.MISMATCH, Verdict.INCONCLUSIVE: Status.INCONCLUSIVE}


def new_row(
    config: RunConfig, prepared: PreparedModel, backend: str, label: str, mode: Mode
) -> Row:
    """A row that describes the model and the settings."""
    name, _, variant = split_release(backend)[0].partition("+")
    graph = prepared.graph
    has_graph = not graph.unsupported_reason
    loss = describe_loss(graph) if mode == Mode.TRAIN else None
    settings = values_for(Row, config.settings.in_mode(mode))
    # Leave the layout unset until it is chosen. A replicated session sets `replicas` itself.
    settings |= {"batch_size": prepared.batch_size, "data_format": None, "replicas": 1}
    # A norm of 0 means no clipping, which a row stores as None.
    settings["clip_norm"] = settings.get("clip_norm") or None
    return Row(
        model=config.model.name,
        revision=prepared.revision,
        graph=prepared.digest,
        parameters=graph.parameter_count,
        layers=layer_count(graph) if has_graph else None,
        flops=flops(graph, mode) if has_graph and mode != Mode.GENERATE else {},
        backend=name,
        variant=variant or None,
        label=label,
        mode=mode,
        shapes=prepared.shapes,
        input_values=prepared.input_values,
        recorded_inputs=_short(config.inputs) if config.inputs else None,
        stored_precision=prepared.stored_precision,
        hosts=list(config.host_names),
        # With a data set the labels are real, so drop the words about what the loss is against.
        loss=loss.partition(" against")[0] if loss and prepared.dataset else loss,
        classes=config.model.classes,
        dataset=prepared.dataset,
        **settings,
    )


def _short(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def apply_verdict(row: Row, parity: Parity) -> None:
    """Store the verdict in the row. A failed or inconclusive one also sets the row's status."""
    row.parity = parity
    if parity.verdict in _STATUS_OF_VERDICT:
        row.status, row.reason = _STATUS_OF_VERDICT[parity.verdict], parity.detail
