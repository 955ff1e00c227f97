"""Exports a graph as a `.keras` file, which needs no custom objects to load."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from samegraph.errors import Unsupported
from samegraph.exporting.contracts import Written
from samegraph.exporting.graphs import with_channels_last_inside
from samegraph.graph.decompositions.table import DECOMPOSITIONS
from samegraph.graph.edges import use_counts
from samegraph.graph.model import Graph, Node
from samegraph.graph.operators import with_nodes_replaced
from samegraph.graph.passes.layout import Layout
from samegraph.graph.passes.modes import pruned
from samegraph.graph.shapes import GATES

from ..tensorflow.passes import with_dense_layers
from .functional import FunctionalBuilder, has_conv_layer, has_recurrent_layers
from .recurrent_weights import with_recurrent_weights
from .table import OPERATORS

_INSTRUCTIONS = """
`model.keras` is a Functional model of Keras's own layers and operations. It returns a tensor, or a
list if it has several outputs. It was checked with TensorFlow as Keras's backend.

```python
import keras

model = keras.saving.load_model("model.keras")
x = inputs if len(inputs) > 1 else inputs[0]
outputs = model.predict_on_batch(x)
```

The weights are in Keras's layouts, such as HWIO for filters. A recurrent layer has one bias where
ONNX and PyTorch add two. A weight that no usual layer holds is the single row of an `Embedding`.
`fit` and `predict` need `batch_size` as in the shapes above, and whole batches. One training step,
with an example loss:

```python
losses = ["mse" if output is <output> else None for output in keras.tree.flatten(outputs)]
model.compile(keras.optimizers.SGD(1e-3), losses)
loss = model.train_on_batch(x, keras.tree.map_structure(np.ones_like, outputs))
```
"""


def write(graph: Graph, folder: Path) -> Written:
    graph, layout = _prepared(graph)
    try:
        built = FunctionalBuilder(graph)
        built.model.save(folder / "model.keras")
    except RecursionError as error:
        raise Unsupported("the graph is too deep for Keras, which walks it recursively") from error
    return Written(built.inputs, built.outputs, built.weights, _INSTRUCTIONS, layout)


def _prepared(graph: Graph) -> tuple[Graph, Layout]:
    """Lower the graph. Recurrent layers are unrolled if Keras's cannot hold their weights."""
    found = with_recurrent_weights(*_lowered(graph))
    if not (found and has_recurrent_layers(found[0])):
        found = _lowered(graph, avoided=GATES)
    graph, layout = found
    return with_dense_layers(graph), layout


def _lowered(graph: Graph, avoided: Collection[str] = ()) -> tuple[Graph, Layout]:
    graph = pruned(OPERATORS.lower(graph, avoided))
    uses = use_counts(graph)

    def rule_for(node: Node) -> Callable[..., Any] | None:
        # Outside a layer, Keras's grouped convolutions reject symbolic tensors or do not load.
        is_grouped = node.op == "Conv" and node.attributes["groups"] > 1
        must_split = is_grouped and not has_conv_layer(graph, node, uses)
        return DECOMPOSITIONS["Conv"] if must_split else None

    split = OPERATORS.lower(with_nodes_replaced(graph, rule_for))
    return with_channels_last_inside(pruned(split))
