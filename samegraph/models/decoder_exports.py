"""Exports a language model as a decoder, and caches the export for later runs and other sizes."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

from samegraph.config.identity import key_of
from samegraph.config.model_spec import ModelSpec
from samegraph.files.cache import cache_folder, file_digest, is_sealed, locked, seal
from samegraph.generation.export_info import ExportInfo
from samegraph.models.reference_client import ReferenceClient
from samegraph.models.size_check import check_size
from samegraph.models.source import size_before_download
from samegraph.plugins import code_digest
from samegraph.run_config import RunConfig

_EXPORTING = ("torch", "transformers", "onnx", "onnx-ir", "onnxscript")
_INFO = "info.json"


def exported(
    config: RunConfig, spec: ModelSpec, reference: ReferenceClient, scratch: Path
) -> tuple[Path, ExportInfo]:
    """The folder of the export. That of a user's code is not cached: it may depend on anything."""
    if spec.is_code:
        return scratch / "export", _export(config, spec, reference, scratch / "export")
    name = "".join(x if x.isalnum() else "-" for x in spec.name)[-60:]
    home = cache_folder("models") / f"{name}-decoder-{_key(spec, reference)}"
    home.mkdir(exist_ok=True)
    folder = home / "export"
    waiting = f"Waiting for another run to export {spec.name}"
    with locked(home / "lock", lambda: reference.progress.step(waiting)):
        files = [folder / _INFO, *(record.with_suffix("") for record in folder.glob("*.sha256"))]
        if not all(map(is_sealed, files)):
            shutil.rmtree(folder, ignore_errors=True)
            info = _export(config, spec, reference, folder)
            for file in list(folder.iterdir()):
                seal(file)
            (folder / _INFO).write_text(json.dumps(asdict(info)), encoding="utf-8")
            seal(folder / _INFO)
    return folder, ExportInfo(**json.loads((folder / _INFO).read_text(encoding="utf-8")))


def _key(spec: ModelSpec, reference: ReferenceClient) -> str:
    """A hash of all that the export depends on."""
    local = Path(spec.location)
    is_local = spec.kind == "hf" and local.is_dir()
    files = sorted([*local.glob("*.safetensors"), *local.glob("config.json")]) if is_local else []
    return key_of(
        {
            "model": [spec.location, spec.revision, spec.changes, *map(file_digest, files)],
            "--seed": reference.target.seed,  # it also draws the weights that a checkpoint lacks
            "samegraph": code_digest("zoo"),
            "libraries": reference.releases(_EXPORTING),
        }
    )


def _export(
    config: RunConfig, spec: ModelSpec, reference: ReferenceClient, folder: Path
) -> ExportInfo:
    if spec.kind == "hf":
        check_size(config, size_before_download(spec, reference))
    folder.mkdir()
    return reference.rpc(f"Exporting {spec.name} with its cache").export_decoder(spec, str(folder))
