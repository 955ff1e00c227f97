"""Exports a decoder to ONNX with free batch and lengths, in the convention of onnxruntime-genai.

Each layer's attention and its cache are one GroupQueryAttention node. An encoder gets its own file,
which gives the keys and values of cross-attention.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes import common
from onnxscript import optimizer
from torch import Tensor, nn

from samegraph.errors import BadModel, ExportFailure, summary
from samegraph.generation.contracts import DecoderModule
from samegraph.generation.decoder import LOGITS, SOURCE
from samegraph.generation.export_info import DECODER_FILE, ENCODER_FILE, ExportInfo

from ..exporters import name_after_modules
from .loading import as_decoder

_OPSET = 23
_SMALL_INPUTS = ("input_ids", "position_ids", "attention_mask", "logits_to_keep")
# The sizes of the example inputs. They differ, and are above 1, so that each stays free.
_BATCH, _TOKENS, _KEYS, _CAPACITY, _SOURCE_TOKENS = 2, 3, 5, 7, 11
_FREE = torch.export.Dim.DYNAMIC


class _Call(nn.Module):
    """A function of a network's weights, as the module that the exporter needs."""

    def __init__(self, network: nn.Module, function: Callable[..., Sequence[Tensor]]) -> None:
        super().__init__()
        self.network, self._function = network, function
        self.training = False

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(self._function(*inputs))


class _Recording:
    """Stands in for `Attend` where only shapes matter, and notes each layer's keys and values."""

    def __init__(self) -> None:
        self.cache: dict[int, tuple[Tensor, Tensor]] = {}

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
        self.cache[layer] = key, value
        return query


class _Exporting:
    """Implements `Attend` as a GroupQueryAttention node. `cache` has keys and values in turn."""

    def __init__(self, cache: Sequence[Tensor], mask: Tensor) -> None:
        self.cache = list(cache)
        self._last_positions = (mask.sum(1) - 1).int()
        self._total = torch.scalar_tensor(mask.shape[1], dtype=torch.int32)

    def __call__(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        bias: Tensor | None,
        window: int,
    ) -> Tensor:
        own = slice(2 * layer, 2 * layer + 2)
        merged = [x.transpose(1, 2).flatten(2) for x in (query, key, value)]
        operands = [*merged, *self.cache[own], self._last_positions, self._total]
        if bias is not None:
            operands += [None, None, None, bias]
        attributes = {"num_heads": query.shape[1], "kv_num_heads": key.shape[1], "scale": scale}
        results = [merged[0], *self.cache[own]]
        mixed, *self.cache[own] = torch.onnx.ops.symbolic_multi_out(
            "com.microsoft::GroupQueryAttention",
            operands,
            attributes | ({"local_window_size": window} if window else {}),
            dtypes=[x.dtype for x in results],
            shapes=[x.shape for x in results],
            version=1,
        )
        return mixed.unflatten(2, (query.shape[1], -1)).transpose(1, 2)


def export_decoder(network: nn.Module, folder: Path) -> ExportInfo:
    """Write the decoder's file, and any encoder's, into the folder."""
    decoder, source = as_decoder(network), _example_source(network)
    tokens = torch.ones(_BATCH, _TOKENS, dtype=torch.int64)
    positions = torch.arange(_TOKENS).repeat(_BATCH, 1)
    logits_to_keep = torch.arange(_TOKENS - 1)
    recording = _Recording()
    with torch.no_grad():
        logits, encoded = decoder(tokens, positions, _TOKENS, recording, logits_to_keep, source)
    if list(recording.cache) != list(range(max(len(recording.cache), 1))):
        raise BadModel(
            f"not every layer of {type(network).__name__} uses transformers' attention interface;"
            " export it with `optimum-cli export onnx`, and give that file"
        )
    cache = [
        x.new_zeros(_BATCH, x.shape[1], _CAPACITY, x.shape[3])
        for pair in recording.cache.values()
        for x in pair
    ]
    mask = torch.ones(_BATCH, _KEYS, dtype=torch.int64)
    _export_decoder(
        decoder, [tokens, positions, mask, logits_to_keep], cache, encoded, source, folder
    )
    if source is not None:
        _export_encoder(decoder, source, len(encoded), folder)
    config = getattr(network, "config", network)
    limits = (getattr(config, x, None) for x in ("max_target_positions", "max_position_embeddings"))
    return ExportInfo(
        parameters=sum(weight.numel() for weight in network.parameters()),
        vocabulary=logits.shape[2],
        max_tokens=next(filter(None, limits), None),
    )


def _example_source(network: Any) -> Tensor | None:
    """An input for the network's encoder, if it has one."""
    config: Any = getattr(network, "config", None)
    if not getattr(config, "is_encoder_decoder", False):
        return None
    if network.main_input_name == "input_ids":
        return torch.ones(_BATCH, _SOURCE_TOKENS, dtype=torch.int64)
    if network.main_input_name == "input_features" and hasattr(config, "max_source_positions"):
        return torch.zeros(_BATCH, config.num_mel_bins, 2 * config.max_source_positions)
    raise BadModel(f"its encoder takes {network.main_input_name}, not tokens or a spectrogram")


def _cache_names(pattern: str, count: int) -> list[str]:
    return [pattern.format(n // 2, ("key", "value")[n % 2]) for n in range(count)]


def _export_decoder(
    decoder: DecoderModule,
    small: list[Tensor],
    cache: list[Tensor],
    encoded: list[Tensor],
    source: Tensor | None,
    folder: Path,
) -> None:
    def decode(
        tokens: Tensor, positions: Tensor, mask: Tensor, logits_to_keep: Tensor, *stored: Tensor
    ) -> list[Tensor]:
        attend = _Exporting(stored[: len(cache)], mask)
        cross = stored[len(cache) :]
        logits, _ = decoder(tokens, positions, mask.shape[1], attend, logits_to_keep, None, cross)
        return [logits, *attend.cache]

    names = [*_SMALL_INPUTS, *_cache_names("past_key_values.{}.{}", len(cache))]
    names += _cache_names("encoded.{}.{}", len(encoded))
    # A spectrogram has a fixed length, and a text has not.
    has_free_source = source is not None and not source.is_floating_point()
    free_axes = [(0, 1)] * 3 + [(0,)] + [(0, 2)] * len(cache)
    free_axes += [(0, 2) if has_free_source else (0,)] * len(encoded)
    inputs = dict(zip(names, [*small, *cache, *encoded], strict=True))
    outputs = [LOGITS, *_cache_names("present.{}.{}", len(cache))]
    _export(_Call(decoder.network, decode), inputs, free_axes, outputs, folder / DECODER_FILE)


def _export_encoder(decoder: DecoderModule, source: Tensor, count: int, folder: Path) -> None:
    def encode(source: Tensor) -> list[Tensor]:
        # The decoder's layers compute the keys and values. The export drops the rest of their work.
        token = torch.zeros(source.shape[0], 1, dtype=torch.int64)
        return decoder(token, token, 1, _Recording(), token[0], source)[1]

    free_axes = [(0,) if source.is_floating_point() else (0, 1)]
    outputs = _cache_names("encoded.{}.{}", count)
    call = _Call(decoder.network, encode)
    _export(call, {SOURCE: source}, free_axes, outputs, folder / ENCODER_FILE)


def _export(
    call: _Call,
    inputs: dict[str, Tensor],
    free_axes: Sequence[tuple[int, ...]],
    outputs: list[str],
    path: Path,
) -> None:
    try:
        model = torch.onnx.export(
            call,
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=outputs,
            dynamic_shapes=(tuple(dict.fromkeys(axes, _FREE) for axes in free_axes),),
            opset_version=_OPSET,
            dynamo=True,
            optimize=False,
            verbose=False,
        ).model
    except torch.onnx.OnnxExporterError as error:  # its own text is only advice on reporting it
        cause = error.__cause__ or error
        raise ExportFailure(f"PyTorch cannot export it: {summary(cause)}") from cause
    common.RemoveUnusedNodesPass()(model)
    _store_transposed(model.graph)
    optimizer.optimize_ir(model)
    name_after_modules(model)
    # The exporter's annotations hold stack traces, with the paths of this machine.
    common.ClearMetadataAndDocStringPass()(model)
    # The cache's outputs are as long as its inputs only where an engine writes in place.
    for value in model.graph.outputs:
        if value.name.startswith("present"):
            value.shape = ir.Shape([*value.shape[:2], "total_tokens", value.shape[3]])
    ir.save(model, path, format="protobuf", external_data=f"{path.name}.data")


def _store_transposed(graph: ir.Graph) -> None:
    """Store each dense layer's weight as MatMul takes it, with one copy in memory at a time."""
    for node in list(graph):
        weight, result = node.inputs[:1], node.outputs[0]
        if node.op_type != "Transpose" or not weight[0].is_initializer():
            continue
        stored, order = weight[0].const_value, node.attributes["perm"].as_ints()
        name, shape = f"{weight[0].name}.transposed", ir.Shape([stored.shape[n] for n in order])

        def transposed(stored: Any = stored, order: Any = order) -> ir.Tensor:
            return ir.Tensor(np.ascontiguousarray(stored.numpy().transpose(order)))

        if name not in graph.initializers:
            tensor = ir.LazyTensor(transposed, stored.dtype, shape, name=name)
            graph.register_initializer(ir.val(name, stored.dtype, shape, const_value=tensor))
        result.replace_all_uses_with(graph.initializers[name])
        graph.remove(node, safe=True)
