"""Prepares a language model for `generate`: its decoder, its graphs and its tokens."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from samegraph.config.generation import DEFAULT_NEW_TOKENS, DEFAULT_PROMPT_TOKENS
from samegraph.config.model_spec import ModelSpec
from samegraph.errors import BadModel, UsageError
from samegraph.files.cache import cached_file_digest
from samegraph.generation.decoder import LOGITS, SOURCE, TOKENS, Decoder
from samegraph.generation.export_info import DECODER_FILE, ENCODER_FILE
from samegraph.graph.model import Array, Arrays, TensorType
from samegraph.graph.store import graph_digest, save_arrays
from samegraph.ipc.model_ref import ModelRef
from samegraph.models import decoder_file
from samegraph.models.decoder_exports import exported
from samegraph.models.prepared_model import DecoderFacts, PreparedModel
from samegraph.models.reference_client import ReferenceClient
from samegraph.models.size_check import check_size
from samegraph.models.source import size_of, source_of
from samegraph.models.texts import first_tokens
from samegraph.onnx_io.file import OnnxFile, open_onnx, quantised_product_count, stored_precision
from samegraph.onnx_io.inputs import declared_inputs, index_ranges
from samegraph.run_config import RunConfig

# A speech model's prompt has only the tokens that name its language and task.
_SPEECH_PROMPT_TOKENS = 4


class DecoderModel:
    """Builds the `PreparedModel` of a language model."""

    def __init__(self, config: RunConfig, reference: ReferenceClient, scratch: Path) -> None:
        self._config, self._reference, self._scratch = config, reference, scratch
        source = source_of(config, reference, scratch)
        self._spec: ModelSpec = source.spec
        self._encoder: OnnxFile | None = None
        self._info = None
        if not self._spec.is_module:
            self._file = source.file
            return
        folder, self._info = exported(config, self._spec, reference, scratch)
        reference.close_if_used()
        self._file = open_onnx(folder / DECODER_FILE)
        if (folder / ENCODER_FILE).exists():
            self._encoder = open_onnx(folder / ENCODER_FILE)

    def prepared(self) -> PreparedModel:
        """Read the decoder at the run's sizes, and choose its tokens."""
        spec, file, scratch = self._spec, self._file, self._scratch
        source = self._source_type()
        decoder = self._with_graphs(self._decoder(source), source)
        step_path, step = Path(decoder.graphs["step"]), decoder.graph("step")
        index = save_arrays(self._inputs(decoder, source), scratch)
        ref = ModelRef(
            spec,
            str(file.path),
            str(scratch),
            index,
            quantised_products=quantised_product_count(file.model),
            decoder=decoder,
        )
        file_hash = cached_file_digest(file.path)
        graphs = [graph_digest(Path(path)) for path in decoder.graphs.values()]
        has_text_source = source and not source.is_float
        facts = DecoderFacts(
            parameters=self._info.parameters if self._info else step.parameter_count,
            prompt_tokens=source.shape[1] if source and has_text_source else decoder.prompt_tokens,
            bytes_per_step=decoder_file.weight_bytes_per_step(file) + _mean_cache_bytes(decoder),
        )
        return PreparedModel(
            step_path,
            decoder.batch_size,
            ref,
            lambda: (step_path, ref),
            identity=None if spec.is_code else (file_hash, graphs, index),
            stored_precision=stored_precision(file),
            file_hash=file_hash,
            decoder_facts=facts,
        )

    def _source_type(self) -> TensorType | None:
        """The type of the encoder's input, if there is an encoder."""
        if self._encoder is None:
            return None
        settings = self._config.settings
        declared = declared_inputs(self._encoder.model.graph)[SOURCE]
        tokens = settings.prompt_tokens or DEFAULT_PROMPT_TOKENS
        sizes = (x if isinstance(x, int) else tokens for x in (declared.dims or ())[1:])
        return TensorType((settings.batch_size or 1, *sizes), declared.dtype)

    def _decoder(self, source: TensorType | None) -> Decoder:
        """Describe the decoder, and check that the run's sizes suit it and the memory."""
        settings, name, file = self._config.settings, self._spec.name, self._file
        prompt = settings.prompt_tokens or DEFAULT_PROMPT_TOKENS
        if source:
            prompt = (settings.prompt_tokens or _SPEECH_PROMPT_TOKENS) if source.is_float else 1
        new = settings.new_tokens or DEFAULT_NEW_TOKENS
        try:
            decoder = decoder_file.read_decoder(file, settings.batch_size or 1, prompt, new)
        except BadModel as error:
            raise BadModel(f"{name}: {error}") from error
        limit = self._info.max_tokens if self._info else decoder_file.max_tokens_of(file)
        if limit and decoder.capacity > limit:
            asked = f"{prompt:,} prompt tokens and {new:,} new ones"
            raise UsageError(f"{name} takes {limit:,} tokens at most, which is less than {asked}")
        logits = 4 * decoder.batch_size * decoder.capacity * (self._vocabulary() or 0)
        tensors = _bytes_of(decoder.cache_types(decoder.capacity)) + logits
        size = size_of(file, self._encoder) if self._encoder else size_of(file)
        check_size(self._config, replace(size, tensor_bytes=tensors))
        return decoder

    def _vocabulary(self) -> int | None:
        if self._info:
            return self._info.vocabulary
        tables = index_ranges(self._file.model.graph, ["input_ids"])
        return tables.get("input_ids") or decoder_file.vocabulary_of(self._file)

    def _with_graphs(self, decoder: Decoder, source: TensorType | None) -> Decoder:
        self._reference.progress.step(f"Normalising {self._spec.name}")
        writer = decoder_file.GraphWriter(self._scratch)
        if self._encoder and source:
            decoder = writer.with_encoder(decoder, self._encoder, {SOURCE: source})
        return writer.with_graphs(decoder, self._file)

    def _inputs(self, decoder: Decoder, source: TensorType | None) -> Arrays:
        """The decoder's tokens and the encoder's input. They are random, or from `--inputs`."""
        random = np.random.default_rng([self._config.settings.seed, 1])
        source_tokens = source.shape[1] if source and not source.is_float else 0
        shape = decoder.batch_size, source_tokens + decoder.capacity
        tokens: Array
        if self._config.inputs:
            count = shape[0] * shape[1]
            tokens = first_tokens(
                self._config.inputs, count, self._spec, self._reference, self._scratch
            )
        else:
            logits = decoder.graph("step").types.get(LOGITS)
            if not (vocabulary := self._vocabulary() or (logits and logits.shape[-1])):
                raise BadModel(f"{self._spec.name} does not show the size of its vocabulary")
            tokens = random.integers(vocabulary, size=shape)
        tokens = tokens.reshape(shape)
        inputs = {TOKENS: tokens[:, source_tokens:]}
        if source:
            noise = random.standard_normal(source.shape, np.float32)
            inputs[SOURCE] = noise if source.is_float else tokens[:, :source_tokens]
        return inputs


def _bytes_of(types: dict[str, TensorType]) -> int:
    return sum(kind.size * np.dtype(kind.dtype).itemsize for kind in types.values())


def _mean_cache_bytes(decoder: Decoder) -> int:
    """The size of the keys and values that a step reads, halfway through the steps."""
    halfway = decoder.prompt_tokens + (decoder.new_tokens + 1) // 2
    read = {
        name: decoder.cache_types(min(halfway, each.window or halfway))[name]
        for name, each in decoder.cache.items()
    }
    return _bytes_of(read | decoder.encoded)
