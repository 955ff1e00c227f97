"""What the reference's worker does: fetch or export a model, and evaluate it exactly."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from samegraph.cache import replacing
from samegraph.errors import BadModel, BadSource, summary
from samegraph.executable import Builder
from samegraph.graph.model import TensorType
from samegraph.graph.modes import for_inference, for_mode, without_dropout
from samegraph.graph.store import load_graph, save_arrays
from samegraph.origins import Origin
from samegraph.parity import witnesses
from samegraph.parity.distance import relative_error
from samegraph.parity.evidence import Evidence
from samegraph.parity.observation import outputs_of, repeated
from samegraph.parity.reference import Reference, ReferenceBuilder
from samegraph.plugins import load_plugin
from samegraph.results import Parity
from samegraph.workers.backend_service import checking, load_builder, seldom_collecting
from samegraph.workers.subjects import Handle

_SAME_SAMPLES = 1e-3


@contextmanager
def _blaming_the_model() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except (Exception, SystemExit) as error:
        raise BadSource(str(error) if isinstance(error, BadModel) else summary(error)) from error


class Service:
    _loaded: Any = None

    def start(self, target: dict[str, Any]) -> dict[str, Any]:
        with seldom_collecting():
            builder, details = load_builder("converters.pytorch.plain", "runners.pytorch", target)
        self._builder: Builder = ReferenceBuilder(**vars(builder))
        return details

    def export(self, model: str, path: str, **changes: Any) -> None:
        origin = Origin("zoo", model, model, **changes)
        with seldom_collecting(), replacing(Path(path)) as draft:
            try:
                loaded = self._load(origin)
            except BadModel as error:
                raise BadSource(str(error)) from error
            load_plugin("zoo.export").export_network(loaded, origin, draft)

    def download(self, repository: str, file: str, folder: str) -> str:
        from huggingface_hub import hf_hub_download

        with _blaming_the_model():
            return str(hf_hub_download(repository, file, local_dir=folder))

    def describe(self, origin: dict[str, Any], folder: str) -> dict[str, str]:
        """Build a user's module, and store its example inputs."""
        with seldom_collecting(), _blaming_the_model():
            self._loaded = self._load(Origin(**origin))
            if foreign := {str(x.dtype) for x in self._loaded.network.parameters()} - {
                "torch.float32"
            }:
                raise BadModel(f"it has {min(foreign)} weights, and only float32 is supported")
            examples = {k: x.detach().cpu().numpy() for k, x in self._loaded.examples().items()}
        return save_arrays(examples, Path(folder))

    def export_module(
        self, origin: dict[str, Any], inputs: dict[str, list[Any]], path: str
    ) -> list[str]:
        types = {name: TensorType(tuple(shape), dtype) for name, (shape, dtype) in inputs.items()}
        try:
            with seldom_collecting():
                self._loaded = self._loaded or self._load(Origin(**origin))
                return list(
                    load_plugin("zoo.export").export_module(self._loaded, types, Path(path))
                )
        except BadModel as error:
            raise BadSource(str(error)) from error

    def _load(self, origin: Origin) -> Any:
        return load_plugin("zoo.sources").load(origin, self._builder.target.seed)

    def samples_are_apart(self, small: str, large: str) -> bool:
        """Whether copies of a small batch give copies of its outputs."""
        few, many = (for_inference(load_graph(Path(path))) for path in (small, large))
        sizes = [graph.types[graph.inputs[0]].shape[0] for graph in (few, many)]
        inputs = load_plugin("data.synthetic").batch(few, 0)
        expected = repeated(outputs_of(self._builder.build(few), inputs), *sizes)
        observed = outputs_of(self._builder.build(many), repeated(inputs, *sizes))
        return all(relative_error(observed[k], x) < _SAME_SAMPLES for k, x in expected.items())

    def evaluate(
        self,
        graph: str,
        mode: str,
        handle: dict[str, Any],
        device: str,
        folder: str,
        precision: str = "fp32",
        replicas: int = 1,
    ) -> None:
        """`device` and `precision` are those that the backends will use."""
        self._loaded = None
        subject, seed = Handle.from_plain(handle), self._builder.target.seed
        checked = without_dropout(for_mode(load_graph(Path(graph)), mode))
        synthetic = load_plugin("data.synthetic")
        batches = subject.batch(checked, seed), synthetic.batch(checked, seed + 1)
        evidence, recorded = Evidence(Path(folder), precision), subject.expected()
        reference, source = Reference(self._builder, device), subject.source(checked, seed)
        objection: Parity | None
        if checked.opaque:
            file = Path(str(source.file))
            objection = witnesses.without_reference(checked, file, batches[0], recorded, evidence)
        else:
            witness = partial(witnesses.objection, reference, checked, batches[0], source, recorded)
            with checking(checked):
                objection = reference.gather(checked, batches, witness, evidence)
                for rank in range(1, 1 if objection else replicas):
                    own, batch = evidence.of_replica(rank), synthetic.batch(checked, seed + rank)
                    own.conclude(reference.gather_for_replica(checked, batch, own))
        evidence.conclude(objection)

    def compare(
        self, graph: str, handle: dict[str, Any], files: list[str], renamed: dict[str, str]
    ) -> dict[str, Any]:
        from samegraph.parity.against import compare_files

        inferring, seed = for_inference(load_graph(Path(graph))), self._builder.target.seed
        first = Handle.from_plain(handle).batch(inferring, seed)
        batches = first, load_plugin("data.synthetic").batch(inferring, seed + 1)
        return vars(compare_files((Path(files[0]), Path(files[1])), batches, renamed, seed))
