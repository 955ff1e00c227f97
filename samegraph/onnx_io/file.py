"""Opens and validates an ONNX file, and explains what is wrong with a bad one."""

import heapq
import math
import re
import shutil
import tempfile
from collections import Counter, defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from samegraph.errors import BadModel
from samegraph.onnx_io.stored import check_tensor, is_inside

MAX_NODES = 500_000
INTEGER_PRODUCTS = re.compile(
    r"QLinear(Conv|MatMul).*|(Conv|MatMul)Integer.*|DynamicQuantize(MatMul|LSTM)|MatMulNBits"
    r"|QGemm|QAttention"
)
"""The convolutions and matrix products, of ONNX and of ONNX Runtime, that read integer weights."""
FLOAT_PRODUCTS = re.compile(r"(Nhwc)?(Fused)?(Conv|ConvTranspose|Gemm|MatMul)")
PRECISION_ORDER = ("fp64", None, "int16", "fp16", "bf16", "int8", "fp8", "int4", "int2")
"""The results of `stored_precision`, from the highest precision down."""
_LARGEST_PROTOBUF = 2**31
# The operators that pack several weights into a byte, and the position of that input.
_PACKED_INPUTS = {"MatMulNBits": 1, "GatherBlockQuantized": 0}
# This table and the next map ONNX's element types to the results of `stored_precision`.
_FLOAT_TYPES = {"FLOAT": None, "FLOAT16": "fp16", "BFLOAT16": "bf16", "DOUBLE": "fp64"}
_QUANTISED_TYPES = {
    **{f"{sign}INT{bits}": f"int{bits}" for sign in ("", "U") for bits in (2, 4, 8, 16)},
    **dict.fromkeys(("FLOAT8E4M3FN", "FLOAT8E4M3FNUZ", "FLOAT8E5M2", "FLOAT8E5M2FNUZ"), "fp8"),
}
# The first bytes of files that are mistaken for ONNX models, and what to tell the user of each.
_OTHER_FORMATS = {
    rb"version https://git-lfs": "a Git LFS pointer; fetch the model with `git lfs pull`",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml)": "a web page; download the raw file",
    rb"PK\x03\x04|\x80[\x02-\x05]": "a PyTorch checkpoint or another archive or pickle, which is"
    " never loaded; give the network as file.py:factory",
    rb'(?s).{4}\0{4}\{"': "a safetensors file, which holds weights but no graph",
    rb"\x1f\x8b": "compressed with gzip; unpack it first",
    rb"\x89HDF": "an HDF5 file",
    rb"(?s).{4}ORTM": "in ONNX Runtime's own format",
}


@dataclass(frozen=True)
class OnnxFile:
    """A parsed and validated ONNX file."""

    path: Path
    model: onnx.ModelProto
    """The model, with its external data not loaded."""
    opset: int
    external_files: list[str]
    """The files that hold its external data, relative to the model's folder."""

    @property
    def paths(self) -> list[Path]:
        """The model's own file, and those of its external data."""
        return [self.path, *(self.path.parent / name for name in self.external_files)]


def open_onnx(path: Path) -> OnnxFile:
    """Parse and validate a file, or raise `BadModel`.

    No memory is allocated for the tensor sizes that the file declares, which may be wrong.
    """
    model = _parse(path)
    try:
        return _checked(path, model)
    except BadModel as error:
        raise BadModel(f"{path}: {error}") from error


def with_symlinks_copied(file: OnnxFile, scratch: Path) -> OnnxFile:
    """Copy a model and its external data into one folder, if any of the files is a symlink.

    Inference engines do not follow a symlink that leads out of the model's folder.
    """
    names = [file.path.name, *file.external_files]
    if not file.external_files or not any((file.path.parent / x).is_symlink() for x in names):
        return file
    folder = Path(tempfile.mkdtemp(dir=scratch))
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file.path.parent / name, folder / name)
    return replace(file, path=folder / file.path.name)


def stored_precision(file: OnnxFile) -> str | None:
    """Return the precision that the file computes in, or None for float32.

    This is the type with the most stored elements, among the quantised types if the file has
    quantised operators. A MatMulNBits node states its own number of bits. A file counts as half
    precision if any convolution or matrix product has such weights.
    """
    graphs = list(all_graphs(file.model.graph))
    sizes: Counter[str] = Counter()
    for tensor in (tensor for graph in graphs for tensor in _tensors(graph)):
        sizes[onnx.TensorProto.DataType.Name(tensor.data_type)] += math.prod(tensor.dims)
    packed = [x for graph in graphs for x in graph.node if x.op_type == "MatMulNBits"]
    if bits := [x.i for node in packed for x in node.attribute if x.name == "bits"]:
        return f"int{min(bits)}"
    is_quantised = has_quantised_operators(file.model)
    known = _QUANTISED_TYPES if is_quantised else _FLOAT_TYPES
    commonest = next((known[name] for name, _ in sizes.most_common() if name in known), None)
    return commonest or ("int8" if is_quantised else _precision_of_products(graphs))


def _precision_of_products(graphs: list[onnx.GraphProto]) -> str | None:
    """`fp16` or `bf16`, if a convolution or matrix product has weights of that type."""
    names = {onnx.TensorProto.FLOAT16: "fp16", onnx.TensorProto.BFLOAT16: "bf16"}
    for graph in graphs:
        read = {
            x for node in graph.node if FLOAT_PRODUCTS.fullmatch(node.op_type) for x in node.input
        }
        for tensor in graph.initializer:
            if tensor.name in read and tensor.data_type in names:
                return names[tensor.data_type]
    return None


def weight_counts(file: OnnxFile) -> list[int]:
    """The number of values in each stored tensor. A byte of packed weights holds several."""
    graphs = list(all_graphs(file.model.graph))
    per_byte = {}
    for node in (node for graph in graphs for node in graph.node):
        index = _PACKED_INPUTS.get(node.op_type)
        if index is not None and index < len(node.input):
            bits = next((each.i for each in node.attribute if each.name == "bits"), 4)
            per_byte[node.input[index]] = 8 // max(bits, 1)
    counts = []
    for tensor in (tensor for graph in graphs for tensor in graph.initializer):
        is_bytes = tensor.data_type == onnx.TensorProto.UINT8
        counts.append(math.prod(tensor.dims) * (per_byte.get(tensor.name, 1) if is_bytes else 1))
    return counts


def has_quantised_operators(model: onnx.ModelProto) -> bool:
    """Whether any node, in a subgraph too, computes on quantised values."""
    operators = {node.op_type for graph in all_graphs(model.graph) for node in graph.node}
    pattern = "Quant|Dequant|Integer|NBits$|^Q(Linear|Gemm|Attention|Embed)"
    return any(re.search(pattern, operator) for operator in operators)


def quantised_product_count(model: onnx.ModelProto) -> int:
    """Count the convolutions and matrix products whose weights are integers."""
    nodes = [node for graph in all_graphs(model.graph) for node in graph.node]
    dequantised: set[str] = set()
    for node in nodes:
        is_moved = node.op_type in ("Transpose", "Reshape", "Cast") and node.input[0] in dequantised
        if node.op_type == "DequantizeLinear" or is_moved:
            dequantised.update(node.output)
    return sum(
        bool(INTEGER_PRODUCTS.fullmatch(node.op_type))
        or bool(
            FLOAT_PRODUCTS.fullmatch(node.op_type) and dequantised.intersection(node.input[1:2])
        )
        for node in nodes
    )


def external_locations(path: Path) -> list[str]:
    """List the external data files that a model names. They need not exist yet."""
    tensors = (tensor for graph in all_graphs(_parse(path).graph) for tensor in _tensors(graph))
    named = {e.value for tensor in tensors for e in tensor.external_data if e.key == "location"}
    return sorted(filter(is_inside, named))


def _parse(path: Path) -> onnx.ModelProto:
    try:
        if path.exists() and not path.is_file():
            raise BadModel(f"{path} is not a regular file")
        with path.open("rb") as file:
            head = file.read(512)
            if not head:
                raise BadModel(f"{path} is empty")
            for signature, what in _OTHER_FORMATS.items():
                if re.match(signature, head):
                    raise BadModel(f"{path} is not an ONNX model: it is {what}")
            if path.stat().st_size >= _LARGEST_PROTOBUF:
                raise BadModel(f"{path} is over 2 GB, which ONNX allows only with external data")
            file.seek(0)
            model = onnx.ModelProto.FromString(file.read())
    except OSError as error:
        raise BadModel(f"cannot read {path}: {error.strerror}") from error
    except (DecodeError, UnicodeDecodeError) as error:
        # An ONNX file starts with byte 8, the protobuf tag of its IR version.
        cause = "is truncated or damaged" if head[0] == 8 else "is not an ONNX model"
        raise BadModel(f"{path} {cause}: it does not parse") from error
    if not (model.HasField("graph") and model.opset_import):
        raise BadModel(f"{path} is truncated, or not an ONNX model: it lacks its graph or opset")
    return model


def _checked(path: Path, model: onnx.ModelProto) -> OnnxFile:
    versions = {entry.domain or "ai.onnx": entry.version for entry in model.opset_import}
    opset = versions.get("ai.onnx", 1)
    if opset < 1:
        raise BadModel(f"it has opset {opset}, which does not exist")
    graphs = [*all_graphs(model.graph), *(g for body in model.functions for g in all_graphs(body))]
    check_node_count(sum(len(graph.node) for graph in graphs))
    if not model.graph.output:
        raise BadModel("it has no outputs")
    located = [check_tensor(tensor, path) for graph in graphs for tensor in _tensors(graph)]
    # Called only for its checks: it raises for a cycle or an undefined tensor.
    topologically_sorted(model.graph)
    return OnnxFile(path, model, opset, sorted({name for name in located if name}))


def check_node_count(count: int) -> None:
    """Raise `BadModel` if a model has too many nodes."""
    if count > MAX_NODES:
        raise BadModel(f"it has {count:,} nodes, and the limit is {MAX_NODES:,}")


def all_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """Yield the graph and every subgraph nested in it."""
    yield graph
    for node in graph.node:
        for body in subgraphs_of(node):
            yield from all_graphs(body)


def _tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from getattr(graph, "initializer", ())
    for sparse in getattr(graph, "sparse_initializer", ()):
        yield from (sparse.values, sparse.indices)
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield attribute.t
            yield from attribute.tensors


def subgraphs_of(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    """List a node's subgraphs, such as the branches of an If."""
    bodies: list[onnx.GraphProto] = []
    for each in node.attribute:
        bodies += [each.g, *each.graphs] if each.HasField("g") else each.graphs
    return bodies


def with_inner_nodes(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    """List the node, and every node in its subgraphs at any depth."""
    graphs = (graph for body in subgraphs_of(node) for graph in all_graphs(body))
    return [node, *(inner for graph in graphs for inner in graph.node)]


def inputs_of(node: onnx.NodeProto) -> list[str]:
    """List the tensors that a node reads, including those that its subgraphs take from outside."""
    names = [name for name in node.input if name]
    for body in subgraphs_of(node):
        own = {each.name for each in (*body.input, *body.initializer)}
        own.update(sparse.values.name for sparse in body.sparse_initializer)
        own.update(name for inner in body.node for name in inner.output)
        read = [name for inner in body.node for name in inputs_of(inner)]
        names += [x for x in (*read, *(value.name for value in body.output)) if x not in own]
    return names


def node_name(node: onnx.NodeProto) -> str:
    """Return the node's name, or else one made of its operator and its output."""
    return str(node.name or f"{node.op_type}({next(filter(None, node.output), '')})")


def needed_nodes(graph: onnx.GraphProto, outer: Container[str] = ()) -> list[onnx.NodeProto]:
    """The nodes that the graph's outputs depend on, in an order in which they can run."""
    needed, nodes = {value.name for value in graph.output}, []
    for node in reversed(topologically_sorted(graph, outer)):
        if needed.intersection(node.output):
            needed.update(inputs_of(node))
            nodes.append(node)
    return nodes[::-1]


def topologically_sorted(
    graph: onnx.GraphProto, outer: Container[str] = ()
) -> list[onnx.NodeProto]:
    """Sort the nodes topologically, keeping the file's order if that is valid.

    For a subgraph, `outer` holds the names of the tensors around it.
    Raises `BadModel` for a cycle, and for a tensor that is undefined or defined twice.
    """
    nodes = list(graph.node)
    known = {each.name for each in (*graph.input, *graph.initializer)}
    known |= {sparse.values.name for sparse in graph.sparse_initializer}
    producers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        # Protobuf returns bytes for a string that is not valid UTF-8.
        if any(isinstance(name, bytes) for name in (node.name, node.op_type, *node.output)):
            raise BadModel("it is damaged: a name is not text")
        for name in filter(None, node.output):
            if name in known or producers.setdefault(name, index) != index:
                raise BadModel(f"the tensor {name} is defined twice")
    for output in graph.output:
        if not any(output.name in names for names in (known, producers, outer)):
            raise BadModel(f"nothing makes its output {output.name}")
    consumers, waits = defaultdict(list), []
    for index, node in enumerate(nodes):
        needed = {x for x in inputs_of(node) if x in producers or x not in outer} - known
        for name in needed:
            if name not in producers:
                raise BadModel(f"node {node_name(node)} reads {name}, which nothing makes")
            consumers[producers[name]].append(index)
        waits.append(len(needed))
    ready = [index for index, count in enumerate(waits) if not count]
    order = []
    while ready:
        order.append(heapq.heappop(ready))
        for consumer in consumers[order[-1]]:
            waits[consumer] -= 1
            if not waits[consumer]:
                heapq.heappush(ready, consumer)
    if len(order) < len(nodes):
        # Find a node on the cycle, by following unsorted producers until one repeats.
        at = next(index for index, count in enumerate(waits) if count)
        seen = set()
        while at not in seen:
            seen.add(at)
            sources = (producers[name] for name in inputs_of(nodes[at]) if name in producers)
            at = next(index for index in sources if waits[index])
        raise BadModel(f"its graph has a cycle, through node {node_name(nodes[at])}")
    return [nodes[index] for index in order]
