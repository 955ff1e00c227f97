"""Graph passes that let a decoder run every step at the same shapes, on one cache."""

from dataclasses import replace

from samegraph.errors import Unsupported
from samegraph.generation.decoder import CACHE_START, LOGITS, Decoder
from samegraph.graph.builder import GraphBuilder
from samegraph.graph.edges import consumers_of
from samegraph.graph.model import Graph, Node, TensorType
from samegraph.graph.passes.modes import pruned

_TOKEN_AXIS = 2


def with_next_token(graph: Graph, cache_outputs: list[str]) -> Graph:
    """Give the graph these outputs: the last token's logits, their argmax, and then the cache."""
    builder = GraphBuilder(graph.types)
    builder.node_name = builder.stem = "next_token"
    logits = builder.leaf(LOGITS, graph.types[LOGITS])
    last = logits.select(1, logits.shape[1] - 1)
    token = last.apply("ArgMax", axis=1)
    added = builder.build([last, token])
    graph = replace(graph, nodes=(*graph.nodes, *added.nodes), types=graph.types | added.types)
    return pruned(replace(graph, outputs=(last.name, token.name, *cache_outputs)))


def fixed_prefill(graph: Graph, decoder: Decoder) -> Graph:
    """Make the prefill of a growing cache write its keys and values into a cache of full size."""
    graph = _with_full_cache(graph, decoder)
    fresh_name = GraphBuilder(graph.types).fresh_name
    writes = []
    for name, each in decoder.cache.items():
        if any(name in node.inputs for node in graph.nodes):
            raise Unsupported(f"it reads {name} even when that is empty")
        operands = name, CACHE_START, each.output
        writes.append(Node(each.output, "CacheUpdate", operands, fresh_name(each.output)))
    types = {node.output: graph.types[node.inputs[0]] for node in writes}
    graph = replace(graph, nodes=(*graph.nodes, *writes), types=graph.types | types)
    return with_next_token(graph, list(types))


def fixed_step(last_step: Graph, decoder: Decoder) -> Graph:
    """Make the last step of a growing cache serve for every step.

    Each Concat that appends to the cache becomes a write at `CACHE_START`. The attention mask then
    hides the entries that are not written yet.
    """
    consumers = consumers_of(last_step)
    writes = {}
    for name in decoder.cache:
        if len(consumers[name]) != 1 or not _appends_to(name, node := consumers[name][0]):
            raise Unsupported(f"it does more with {name} than to append to it")
        operands = name, CACHE_START, node.inputs[1]
        writes[node.output] = Node(node.name, "CacheUpdate", operands, node.output)
    nodes = tuple(writes.get(node.output, node) for node in last_step.nodes)
    return with_next_token(_with_full_cache(replace(last_step, nodes=nodes), decoder), list(writes))


def _appends_to(name: str, node: Node) -> bool:
    is_along_tokens = node.op == "Concat" and node.attributes["axis"] == _TOKEN_AXIS
    return is_along_tokens and node.inputs[:-1] == (name,)


def _with_full_cache(graph: Graph, decoder: Decoder) -> Graph:
    types = decoder.cache_types(decoder.capacity) | {CACHE_START: TensorType((1,), "int64")}
    return replace(graph, types=graph.types | types, inputs=(*graph.inputs, CACHE_START))
