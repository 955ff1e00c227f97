"""A row of the results, before anything has been measured."""

from pathlib import Path

from samegraph.backends.releases import split_release
from samegraph.config.run_config import Plan
from samegraph.graph.flops import flops, layer_count
from samegraph.graph.loss import describe_loss
from samegraph.models.prepared_model import Subject
from samegraph.results.records import Parity, Row

_STATUS_OF_VERDICT = {"fail": "mismatch", "inconclusive": "inconclusive"}


def new_row(plan: Plan, subject: Subject, backend: str, label: str, mode: str) -> Row:
    name, _, variant = split_release(backend)[0].partition("+")
    trains, target, graph = mode == "train", plan.target, subject.graph
    latency = plan.timing.latency if plan.timing else None
    loss = describe_loss(graph) if trains else None
    return Row(
        model=plan.origin.name,
        graph=subject.digest,
        parameters=graph.parameter_count,
        layers=None if graph.opaque else layer_count(graph),
        flops={} if graph.opaque else flops(graph, mode),
        backend=name,
        variant=variant or None,
        label=label,
        mode=mode,
        device=str(plan.device),
        batch_size=subject.batch_size,
        shapes=subject.shapes,
        input_values=subject.input_values,
        recorded_inputs=_short(plan.inputs) if plan.inputs else None,
        precision=target.precision,
        stored_precision=subject.stored_precision,
        revision=subject.revision,
        threads=target.threads,
        hosts=list(plan.host_names),
        optimizer=target.optimizer.name if trains else None,
        weight_decay=target.optimizer.weight_decay if trains else None,
        clip_norm=(trains and target.optimizer.clip_norm) or None,
        loss=loss and (loss.partition(" against")[0] if subject.dataset else loss),
        classes=plan.origin.classes,
        pretrained=plan.origin.pretrained,
        dataset=subject.dataset,
        seed=target.seed,
        transfers=bool(latency and latency.transfers),
    )


def _short(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def settle(row: Row, parity: Parity) -> None:
    row.parity = parity
    if parity.verdict in _STATUS_OF_VERDICT:
        row.status, row.reason = _STATUS_OF_VERDICT[parity.verdict], parity.detail
