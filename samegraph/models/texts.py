"""Reads a text file of `--inputs`, with the tokenizer that comes with the model."""

from contextlib import suppress
from pathlib import Path

from samegraph.config.model_spec import ModelSpec
from samegraph.errors import BadModel, UsageError
from samegraph.files.text import read_text
from samegraph.graph.model import Array
from samegraph.graph.store import load_arrays
from samegraph.models.reference_client import ReferenceClient
from samegraph.models.source import ModelSource
from samegraph.onnx_io.inputs import Declared
from samegraph.onnx_io.recorded import Recorded, Recording
from samegraph.run_config import RunConfig

_TOKENIZER = "tokenizer.json"
_NO_TOKENIZER = f"--inputs: texts need a {_TOKENIZER} beside the model or in its repository"


def tokenised(
    config: RunConfig,
    source: ModelSource,
    declared: dict[str, Declared],
    reference: ReferenceClient,
    scratch: Path,
) -> Recording:
    """The model's inputs for the file's texts, one on each line that is not blank."""
    assert config.inputs is not None
    texts = [line.strip() for line in read_text(config.inputs).split("\n") if line.strip()]
    if not texts or any("\0" in text for text in texts):
        raise UsageError(f"--inputs: {config.inputs} holds no text")
    if "input_ids" not in declared:
        names = ", ".join(declared)
        raise UsageError(f"--inputs: texts need an input named input_ids; the model has {names}")
    files = (_tokenizer_of(spec, reference) for spec in (source.spec, *config.tokenizers))
    if (file := next(filter(None, files), None)) is None:
        raise UsageError(_NO_TOKENIZER)
    fixed = (declared["input_ids"].dims or ("free",))[-1]
    length = fixed if isinstance(fixed, int) else 0
    index = reference.rpc("Tokenising the texts").tokenise(file, texts, length, str(scratch))
    arrays = load_arrays(index, scratch)
    return [Recorded(array, name) for name, array in arrays.items() if name in declared]


def first_tokens(
    path: Path, count: int, spec: ModelSpec, reference: ReferenceClient, scratch: Path
) -> Array:
    """The first `count` tokens of the file, read as one text."""
    if (file := _tokenizer_of(spec, reference)) is None:
        raise UsageError(_NO_TOKENIZER)
    text = read_text(path).strip()
    index = reference.rpc("Tokenising the text").tokenise(file, [text], count, str(scratch))
    arrays = load_arrays(index, scratch)
    if (found := int(arrays["attention_mask"].sum())) < count:
        raise UsageError(f"--inputs: {path} has {found:,} tokens, and this run needs {count:,}")
    return arrays["input_ids"]


def _tokenizer_of(spec: ModelSpec, reference: ReferenceClient) -> str | None:
    """The path of a model's tokenizer, if it has one."""
    location = Path(spec.location)
    if spec.kind == "hub" or (spec.kind == "hf" and not location.is_dir()):
        with suppress(BadModel):
            return reference.rpc(f"Downloading {_TOKENIZER}").download(spec, _TOKENIZER)
    elif spec.kind in ("hf", "onnx", "python"):
        # Repositories keep their ONNX files in a folder below the tokenizer.
        folders = [location] if spec.kind == "hf" else location.parents[:2]
        return next((str(x / _TOKENIZER) for x in folders if (x / _TOKENIZER).is_file()), None)
    return None
