"""`verify --against`: a file compared with the model, instead of backends with a reference."""

from dataclasses import asdict
from pathlib import Path

from samegraph.errors import UsageError
from samegraph.graph.shapes import spelt
from samegraph.harness.own_model import OwnModel
from samegraph.harness.plan import Plan
from samegraph.harness.reference import ReferenceWorker
from samegraph.harness.rows import new_row, settle
from samegraph.reading.file import open_onnx
from samegraph.reading.inputs import Request, declared_inputs, resolve
from samegraph.results import Parity, Row


def compare(plan: Plan, other_path: Path, reference: ReferenceWorker, scratch: Path) -> Row:
    other = open_onnx(other_path)
    declared = declared_inputs(other.model.graph)
    model = OwnModel(plan, reference, scratch, like=declared)
    subject = model.subject()
    ours = {name: subject.graph.types[name] for name in subject.graph.model_inputs}
    if set(declared) <= set(ours):
        renamed = {name: name for name in declared}
    elif len(declared) == len(ours):
        renamed = dict(zip(ours, declared, strict=True))
    else:
        raise UsageError(f"--against takes {', '.join(declared)}, and the model {', '.join(ours)}")
    try:
        theirs = resolve(
            declared, Request(None, {k: ours[own].shape for own, k in renamed.items()})
        )
    except UsageError as error:
        raise UsageError(f"--against: {error}") from error
    for own, name in renamed.items():
        if (kind := theirs.types[name]) != ours[own]:
            mine = f"{ours[own].dtype} {spelt(ours[own].shape)}"
            raise UsageError(f"--against takes {name} as {kind.dtype}, and the model as {mine}")
    row = new_row(plan, subject, "onnxruntime+against", other_path.name, "infer")
    arguments = {"graph": str(subject.path), "handle": asdict(subject.handle), "renamed": renamed}
    files = [str(model.file.path), str(other_path)]
    settle(
        row,
        Parity(**reference.call("Comparing the two models", "compare", files=files, **arguments)),
    )
    return row
