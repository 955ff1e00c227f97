"""Reads a decoder's ONNX file: its cache, its other inputs, and its canonical graphs."""

import math
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from samegraph.errors import BadModel, Unsupported
from samegraph.generation.decoder import KNOWN_INPUTS, LOGITS, CacheTensor, Decoder
from samegraph.generation.fixed_shapes import fixed_prefill, fixed_step, with_next_token
from samegraph.graph.model import Arrays, Graph, TensorType
from samegraph.graph.passes.modes import for_inference
from samegraph.graph.store import load_graph, refer_to_mapped, save_graph
from samegraph.onnx_io.file import OnnxFile, all_graphs, stored_precision
from samegraph.onnx_io.from_onnx import inputs_like, read_onnx
from samegraph.onnx_io.inputs import Declared, Inputs, declared_inputs, index_ranges
from samegraph.onnx_io.operators.fused_attention import FUSED_ATTENTION
from samegraph.onnx_io.operators.table import READERS
from samegraph.onnx_io.stored import plain_dtype

_PAST = re.compile(r"past_key_values\.(\d+\.(?:key|value))")
# These operators read only a few rows of a stored table in each step.
_LOOKUPS = {"Gather", "GatherBlockQuantized", "GroupQueryAttention", "RotaryEmbedding", "Slice"}
_KEEPS_WIDTH = {"Add", "Cast", "Reshape", "RotaryEmbedding", "SimplifiedLayerNormalization"}
_ENCODED = "encoded."


def read_decoder(file: OnnxFile, batch_size: int, prompt_tokens: int, new_tokens: int) -> Decoder:
    """Describe a decoder, without its graphs. Raises `BadModel` if the file is no decoder."""
    declared = declared_inputs(file.model.graph)
    outputs = {value.name for value in file.model.graph.output}
    if "encoder_hidden_states" in declared:
        raise BadModel("it is half of an encoder-decoder; give the whole model as hf:REPO")
    pasts = filter(_PAST.fullmatch, declared)
    cache = {name: _cache_tensor(name, declared[name], file.model.graph) for name in pasts}
    if not cache or "input_ids" not in declared or LOGITS not in outputs:
        raise BadModel(
            "generate needs the inputs input_ids and past_key_values.N.key and .value, and the"
            " output logits; export the model with its cache"
        )
    others = [x for x in declared if x not in cache and not x.startswith(_ENCODED)]
    if unknown := [name for name in others if name not in KNOWN_INPUTS]:
        raise BadModel(f"generate has no value for its input {unknown[0]}")
    batch, length = declared["input_ids"].dims or ("free", "free")
    if isinstance(length, int):
        raise BadModel(f"input_ids has the fixed length {length}, so it cannot also take a prompt")
    if isinstance(batch, int) and batch != batch_size:
        raise BadModel(f"its batch size is fixed at {batch}; add --batch-size {batch}")
    dtypes = {name: declared[name].dtype for name in others}
    in_place = _writes_in_place(file.model.graph, cache)
    return Decoder(str(file.path), batch_size, prompt_tokens, new_tokens, dtypes, cache, in_place)


def _cache_tensor(name: str, declared: Declared, graph: onnx.GraphProto) -> CacheTensor:
    output = _PAST.sub(r"present.\1", name)
    if all(value.name != output for value in graph.output):
        raise BadModel(f"it has the input {name}, but no output {output}")
    fused = (x for x in graph.node if x.op_type == "GroupQueryAttention" and name in x.input[3:5])
    node = next(fused, None)
    settings = {each.name: each.i for each in node.attribute} if node else {}
    window = max(settings.get("local_window_size", 0), 0)
    match declared.dims:
        case (_, int(heads), str(), int(head_size)):
            return CacheTensor(output, heads, head_size, declared.dtype, window)
        case (_, int(heads), str(), str()) if node and (head_size := _head_size(node, graph)):
            return CacheTensor(output, heads, head_size, declared.dtype, window)
    raise BadModel(f"{name} must be (batch, heads, tokens, head size), with only two free sizes")


def _head_size(node: onnx.NodeProto, graph: onnx.GraphProto) -> int:
    """Work out a GroupQueryAttention's head size from the dense layer before it, or return 0.

    onnxruntime-genai's files leave that size free.
    """
    counts = {each.name: each.i for each in node.attribute}
    is_packed = not node.input[1]  # the queries then hold the keys and values too
    heads = counts["num_heads"] + (2 * counts["kv_num_heads"] if is_packed else 0)
    producers = {output: each for each in graph.node for output in each.output}
    shapes = {tensor.name: tensor.dims for tensor in graph.initializer}
    while node.input and node.input[0] in producers:
        node = producers[node.input[0]]
        if node.op_type == "MatMulNBits":
            return int(next(each.i for each in node.attribute if each.name == "N") // heads)
        if node.op_type == "MatMul" and node.input[1] in shapes:
            return int(shapes[node.input[1]][-1] // heads)
        if node.op_type not in _KEEPS_WIDTH:
            break
    return 0


def _writes_in_place(graph: onnx.GraphProto, cache: dict[str, CacheTensor]) -> bool:
    """Whether the cache goes straight through GroupQueryAttention nodes, and nowhere else."""
    through = {
        pair
        for node in graph.node
        if node.op_type == "GroupQueryAttention"
        for pair in zip(node.input[3:5], node.output[1:3], strict=False)
    }
    reads = sum(name in cache for node in graph.node for name in node.input)
    return reads == len(cache) and all((name, x.output) in through for name, x in cache.items())


def vocabulary_of(file: OnnxFile) -> int | None:
    """The number of logits, if the file declares it."""
    (logits,) = (value for value in file.model.graph.output if value.name == LOGITS)
    sizes = [dim.dim_value for dim in logits.type.tensor_type.shape.dim]
    return sizes[-1] or None if sizes else None


def max_tokens_of(file: OnnxFile) -> int | None:
    """The length of the file's table of positions or of rotary angles, if it has one."""
    graph = file.model.graph
    lengths = list(index_ranges(graph, ["position_ids"]).values())
    tables = {x for n in graph.node if n.op_type == "GroupQueryAttention" for x in n.input[7:9]}
    lengths += [tensor.dims[0] for tensor in graph.initializer if tensor.name in tables]
    return min(lengths, default=None)


def weight_bytes_per_step(file: OnnxFile) -> int:
    """The size of the stored tensors that a step reads in full."""
    graphs = list(all_graphs(file.model.graph))
    readers = defaultdict(set)
    for node in (node for graph in graphs for node in graph.node):
        for name in node.input:
            readers[name].add(node.op_type)
    total = 0.0
    for tensor in (x for graph in graphs for x in graph.initializer if readers[x.name] - _LOOKUPS):
        dtype = plain_dtype(tensor.data_type)
        is_bfloat16 = tensor.data_type == onnx.TensorProto.BFLOAT16
        total += math.prod(tensor.dims) * (dtype.itemsize if dtype else 2 if is_bfloat16 else 0.5)
    return int(total)


class GraphWriter:
    """Imports a decoder at the shapes of each of its calls, and saves the graphs in a folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._paths: dict[str, str] = {}

    def with_encoder(
        self, decoder: Decoder, file: OnnxFile, source: dict[str, TensorType]
    ) -> Decoder:
        """Add an encoder with this input to the decoder."""
        graph = self._read(file, Inputs(source, decoder.batch_size, has_free_batch=False))
        if graph.unsupported_reason:
            raise BadModel(f"its encoder cannot be read: {graph.unsupported_reason}")
        self._saved("encoder", graph)
        encoded = {name: graph.types[name] for name in graph.outputs}
        return replace(decoder, encoder_file=str(file.path), encoded=encoded)

    def with_graphs(self, decoder: Decoder, file: OnnxFile) -> Decoder:
        """Add the decoder's own graphs to it."""
        # The gate for quantised files runs each node of the file, with a cache that grows.
        is_fixed = decoder.writes_in_place and stored_precision(file) is None
        prompt, capacity = decoder.prompt_tokens, decoder.capacity
        calls = {"prefill": (0, prompt), "step": (prompt, 1), "whole": (0, capacity)}
        graphs = {
            name: self._saved(name, self._call(decoder, file, start, length, is_fixed))
            for name, (start, length) in calls.items()
        }
        obstacle = None
        try:
            for name, graph in self._fixed_graphs(decoder, file, graphs, is_fixed).items():
                self._saved(name, graph)
        except Unsupported as error:
            obstacle = str(error)
        return replace(decoder, graphs=self._paths, fixed_cache_obstacle=obstacle)

    def _fixed_graphs(
        self, decoder: Decoder, file: OnnxFile, graphs: dict[str, Graph], is_fixed: bool
    ) -> dict[str, Graph]:
        for graph in graphs.values():
            if graph.unsupported_reason or graph.stored_dtypes:
                raise Unsupported(
                    graph.unsupported_reason or "it is quantised or in half precision"
                )
        if is_fixed:
            outputs = [each.output for each in decoder.cache.values()]
            return {f"fixed_{x}": with_next_token(graphs[x], outputs) for x in ("prefill", "step")}
        if "attention_mask" not in decoder.input_dtypes:
            raise Unsupported("it has no attention_mask to hide the unused part of a fixed cache")
        last_step = self._call(decoder, file, decoder.capacity - 1, 1, is_fixed=False)
        prefill = fixed_prefill(graphs["prefill"], decoder)
        return {"fixed_prefill": prefill, "fixed_step": fixed_step(last_step, decoder)}

    def _call(
        self, decoder: Decoder, file: OnnxFile, start: int, length: int, is_fixed: bool
    ) -> Graph:
        """The graph of one call, on `length` tokens that follow `start` earlier ones."""
        tokens = np.zeros((decoder.batch_size, length), np.int64)
        logit_count = decoder.new_tokens + 1 if length == decoder.capacity else 1
        small = decoder.inputs_for(
            tokens, start, decoder.capacity if is_fixed else None, logit_count
        )
        cache = decoder.cache_types(decoder.capacity if is_fixed else start)
        types = inputs_like(small).types | cache | decoder.encoded
        ordered = {name: types[name] for name in declared_inputs(file.model.graph)}
        known = {name: x for name, x in small.items() if name == "use_cache_branch"}
        inputs = Inputs(ordered, decoder.batch_size, has_free_batch=False)
        return self._read(file, inputs, known, is_fixed)

    def _read(
        self, file: OnnxFile, inputs: Inputs, known: Arrays | None = None, is_fused: bool = True
    ) -> Graph:
        readers = READERS | FUSED_ATTENTION if is_fused else READERS
        graph = for_inference(read_onnx(file, inputs, known=known, readers=readers))
        return replace(graph, weights=refer_to_mapped(graph.weights, self._folder))

    def _saved(self, name: str, graph: Graph) -> Graph:
        """Save a graph, and return it with its weights memory-mapped."""
        path = self._folder / f"{name}.json"
        save_graph(graph, path)
        self._paths[name] = str(path)
        return load_graph(path)
