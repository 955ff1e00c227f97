"""A row of the results, before anything has been measured."""

from pathlib import Path

from samegraph.backends.releases import split_release
from samegraph.config.run_config import RunConfig
from samegraph.graph.flops import flops, layer_count
from samegraph.graph.loss import describe_loss
from samegraph.models.prepared_model import PreparedModel
from samegraph.results.records import Parity, Row

_STATUS_OF_VERDICT = {"fail": "mismatch", "inconclusive": "inconclusive"}


def new_row(config: RunConfig, prepared: PreparedModel, backend: str, label: str, mode: str) -> Row:
    name, _, variant = split_release(backend)[0].partition("+")
    trains, target, graph = mode == "train", config.target, prepared.graph
    latency = config.timing.latency if config.timing else None
    loss = describe_loss(graph) if trains else None
    return Row(
        model=config.model.name,
        graph=prepared.digest,
        parameters=graph.parameter_count,
        layers=None if graph.unsupported_reason else layer_count(graph),
        flops={} if graph.unsupported_reason else flops(graph, mode),
        backend=name,
        variant=variant or None,
        label=label,
        mode=mode,
        device=str(config.device),
        batch_size=prepared.batch_size,
        shapes=prepared.shapes,
        input_values=prepared.input_values,
        recorded_inputs=_short(config.inputs) if config.inputs else None,
        precision=target.precision,
        stored_precision=prepared.stored_precision,
        revision=prepared.revision,
        threads=target.threads,
        hosts=list(config.host_names),
        optimizer=target.optimizer.name if trains else None,
        weight_decay=target.optimizer.weight_decay if trains else None,
        clip_norm=(trains and target.optimizer.clip_norm) or None,
        loss=loss and (loss.partition(" against")[0] if prepared.dataset else loss),
        classes=config.model.classes,
        pretrained=config.model.pretrained,
        dataset=prepared.dataset,
        seed=target.seed,
        transfers=bool(latency and latency.transfers),
    )


def _short(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def apply_verdict(row: Row, parity: Parity) -> None:
    row.parity = parity
    if parity.verdict in _STATUS_OF_VERDICT:
        row.status, row.reason = _STATUS_OF_VERDICT[parity.verdict], parity.detail
