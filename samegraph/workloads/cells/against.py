"""`verify --against`: compares the model with another ONNX file. No backend is checked."""

from pathlib import Path

from samegraph.enums import Mode
from samegraph.errors import UsageError
from samegraph.execution.rows import apply_verdict, new_row
from samegraph.graph.shapes import format_shape
from samegraph.models.prepared_model import PreparedModel
from samegraph.models.reference_client import ReferenceClient
from samegraph.models.user_model import UserModel
from samegraph.onnx_io.file import open_onnx, with_symlinks_copied
from samegraph.onnx_io.inputs import ShapeRequest, declared_inputs, resolve
from samegraph.results.records import Row
from samegraph.run_config import RunConfig


def model_for(
    config: RunConfig, other_path: Path, reference: ReferenceClient, scratch: Path
) -> UserModel:
    """The config's model, at the shapes that the other file has fixed."""
    declared = declared_inputs(open_onnx(other_path).model.graph)
    return UserModel(config, reference, scratch, like=declared)


def compare(
    config: RunConfig, other_path: Path, reference: ReferenceClient, scratch: Path
) -> tuple[Row, PreparedModel]:
    """Compare the model with the other file. Returns the verdict's row, and the model."""
    other = with_symlinks_copied(open_onnx(other_path), scratch)
    declared = declared_inputs(other.model.graph)
    model = model_for(config, other_path, reference, scratch)
    prepared = model.prepared()
    # "Ours" is the model, and "theirs" is the other file. `renamed` maps our names to theirs.
    ours = {name: prepared.graph.types[name] for name in prepared.graph.model_inputs}
    # Pair the two models' inputs by name, or else by position.
    if set(declared) <= set(ours):
        renamed = {name: name for name in declared}
    elif len(declared) == len(ours):
        renamed = dict(zip(ours, declared, strict=True))
    else:
        raise UsageError(f"--against takes {', '.join(declared)}, and the model {', '.join(ours)}")
    shapes = {name: ours[own].shape for own, name in renamed.items()}
    try:
        theirs = resolve(declared, ShapeRequest(None, shapes))
    except UsageError as error:
        raise UsageError(f"--against: {error}") from error
    for own, name in renamed.items():
        kind = theirs.types[name]
        if kind != ours[own] and {kind.dtype, ours[own].dtype} != {"float16", "float32"}:
            mine = f"{ours[own].dtype} {format_shape(ours[own].shape)}"
            raise UsageError(f"--against takes {name} as {kind.dtype}, and the model as {mine}")
    row = new_row(config, prepared, "onnxruntime+against", other_path.name, Mode.INFER)
    files = [str(model.file.path), str(other.path)]
    service = reference.rpc("Comparing the two models")
    apply_verdict(row, service.compare(str(prepared.path), prepared.ref, files, renamed))
    return row, prepared
