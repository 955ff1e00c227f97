"""Files from the Hugging Face Hub, at a known commit. Neither pickles nor code are fetched."""

import re
from pathlib import Path
from typing import Any

from samegraph.config.model_spec import OLDEST_TRANSFORMERS, ModelSpec
from samegraph.errors import BadModel

from .networks.libraries import check_timm_name


def downloaded(repository: str, file: str, revision: str | None) -> Path:
    """Download a file into the Hub client's cache, and return its path."""
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, file, revision=revision))


def commit_of(spec: ModelSpec) -> str | None:
    """The commit that the model's revision points to now. None for a local folder."""
    if spec.kind == "timm":
        return timm_file(spec.location, spec.revision).parent.name
    if spec.kind == "hf" and Path(spec.location).is_dir():
        return None
    file = Path(spec.member or "config.json")
    path = downloaded(spec.location, str(file), spec.revision)
    return path.parents[len(file.parts) - 1].name


def timm_file(name: str, revision: str | None = None) -> Path:
    """The safetensors of timm's weights. Left to itself, timm would fall back to a pickle."""
    import timm

    check_timm_name(name)
    usual = timm.get_pretrained_cfg(name)
    if not (usual and usual.hf_hub_id):
        raise BadModel(f"timm has no trained weights for {name}")
    repository, _, own_revision = usual.hf_hub_id.partition("@")
    file = Path((usual.hf_hub_filename or "model").replace("pytorch_model", "model"))
    safe = str(file.with_suffix(".safetensors"))
    return downloaded(repository, safe, revision or own_revision or None)


def safe_transformers() -> Any:
    """The transformers package, if it is of a release that runs no repository's code."""
    import transformers

    found, oldest = (
        [int(number) for number in re.findall(r"\d+", version)]
        for version in (transformers.__version__, OLDEST_TRANSFORMERS)
    )
    if found < oldest:
        raise BadModel(
            f"transformers {transformers.__version__} may run a repository's code;"
            f" upgrade it to {OLDEST_TRANSFORMERS} or newer, or leave out --python"
        )
    return transformers
