"""How much more memory VGG-16 takes than a tiny network, beside what their graphs predict."""

import tempfile
from contextlib import closing
from pathlib import Path

import samegraph
from samegraph.backends.catalogue import ALL
from samegraph.files.cache import new_log_folder
from samegraph.graph.model import Graph
from samegraph.graph.passes.modes import for_mode
from samegraph.ipc.launcher import Launcher
from samegraph.models.preparation import prepare
from samegraph.models.reference_client import ReferenceClient
from samegraph.progress import Progress
from tests.support.configs import configs_of

_MODELS, _BATCH = ("mlp_small", "vgg16"), 2


def _graph(model: str) -> Graph:
    (config,) = configs_of("run", model=(model,), batch_size=(_BATCH,), device="cpu")
    launcher = Launcher({}, True, config.target.threads, new_log_folder(), Progress())
    reference = ReferenceClient(config.target, launcher, Progress())
    with tempfile.TemporaryDirectory() as folder, closing(reference):
        return prepare(config, reference, Path(folder)).graph


def _predicted_bytes(graph: Graph) -> int:
    """Inference: the weights and the widest node. Training: gradients and all activations too."""
    if graph.training:
        return 4 * (2 * graph.parameter_count + graph.activation_count)
    tensors = (
        [x for x in (*node.inputs, node.output) if x not in graph.weights] for node in graph.nodes
    )
    return 4 * (
        graph.parameter_count + max(sum(graph.types[x].size for x in own) for own in tensors)
    )


def _rows(model: str, backend: str) -> list[samegraph.Row]:
    options = {"batch_size": _BATCH, "rounds": 1, "no_verify": True, "device": "cpu"}
    return samegraph.benchmark(model, backends=backend, memory=True, **options).rows


def main() -> None:
    graphs = [_graph(model) for model in _MODELS]
    tiny, large = (
        [row for name in (*ALL, "openvino") for row in _rows(model, name)] for model in _MODELS
    )
    print("| Backend | Mode | Tiny, MB | VGG-16, MB | Difference | Predicted | Ratio |")
    for few, many in zip(tiny, large, strict=True):
        low, high = ((row.memory and row.memory.host_bytes) or 0 for row in (few, many))
        least, most = (_predicted_bytes(for_mode(graph, few.mode)) for graph in graphs)
        sizes = " | ".join(f"{x / 1e6:,.0f}" for x in (low, high, high - low, most - least))
        print(f"| {few.label} | {few.mode} | {sizes} | {(high - low) / (most - least):.2f} |")


if __name__ == "__main__":
    main()
