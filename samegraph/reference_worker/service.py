"""What the reference's worker does: fetch or export a model, and evaluate it exactly.

What needs the onnx package is imported only when it is called for.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from samegraph.config.model_spec import ModelSpec
from samegraph.errors import BadModel, BadSource, summary
from samegraph.files.cache import replacing
from samegraph.graph.model import TensorType
from samegraph.graph.passes.modes import for_inference, for_mode, without_dropout
from samegraph.graph.store import load_graph, save_arrays
from samegraph.ipc.model_ref import ModelRef
from samegraph.parity.distance import relative_error
from samegraph.parity.findings import compare
from samegraph.parity.observation import observe, outputs_of, repeated
from samegraph.parity.reference.evaluation import Reference, ReferenceBuilder
from samegraph.parity.reference_data import ReferenceData
from samegraph.plugins import load_plugin
from samegraph.reference_worker.node_groups import GroupService
from samegraph.results.records import Parity
from samegraph.worker.backend_service import checking, load_builder, seldom_collecting

_SAME_SAMPLES = 1e-3


@contextmanager
def _blaming_the_model() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except (Exception, SystemExit) as error:
        raise BadSource(str(error) if isinstance(error, BadModel) else summary(error)) from error


def _types(inputs: dict[str, list[Any]]) -> dict[str, TensorType]:
    return {name: TensorType(tuple(shape), dtype) for name, (shape, dtype) in inputs.items()}


class Service(GroupService):
    _loaded: Any = None
    _loaded_from: dict[str, Any] | None = None

    def start(self, target: dict[str, Any]) -> dict[str, Any]:
        with seldom_collecting():
            builder, details = load_builder(
                "converters.pytorch.plain", "runners.pytorch.runner", target
            )
        self._builder = ReferenceBuilder(**vars(builder))
        return details

    def export(self, model: str, path: str, **changes: Any) -> None:
        spec = ModelSpec("zoo", model, model, **changes)
        with seldom_collecting(), replacing(Path(path)) as draft:
            try:
                loaded = self._load(spec)
            except BadModel as error:
                raise BadSource(str(error)) from error
            load_plugin("zoo.export").export_network(loaded, spec, draft)

    def commit(self, spec: dict[str, Any]) -> str | None:
        """The commit on the Hub that the model's revision stands for."""
        with _blaming_the_model():
            commit: str | None = load_plugin("zoo.hub").commit_of(ModelSpec(**spec))
        return commit

    def download(self, repository: str, file: str, revision: str) -> str:
        with _blaming_the_model():
            return str(load_plugin("zoo.hub").downloaded(repository, file, revision))

    def classifier(self, spec: dict[str, Any]) -> dict[str, Any]:
        """What the library of the model's trained weights says of them, as a `Classifier`."""
        from samegraph.reference_worker.preprocessing_check import check_preprocessing

        with _blaming_the_model():
            classifier = load_plugin("zoo.classifiers").described(ModelSpec(**spec))
            check_preprocessing(ModelSpec(**spec), classifier)
        return asdict(classifier)

    def module_facts(self, spec: dict[str, Any]) -> dict[str, Any]:
        """A `ModuleInfo` of the module as it was built."""
        source_code, kind = load_plugin("zoo.source_code"), spec["kind"]
        with self._module(spec) as loaded:
            code = None
            if kind == "python":
                code = source_code.imported_files_hash()
            elif kind == "object":
                code = source_code.module_hash(loaded.network)
            return {
                "code": code,
                "weight_names": list(loaded.network.state_dict()),
                "untrained": loaded.untrained,
            }

    def describe(self, spec: dict[str, Any], folder: str) -> dict[str, str]:
        """Build a user's module, and store its example inputs."""
        with seldom_collecting(), _blaming_the_model():
            self._loaded, self._loaded_from = self._load(ModelSpec(**spec)), spec
            if foreign := {str(x.dtype) for x in self._loaded.network.parameters()} - {
                "torch.float32"
            }:
                raise BadModel(f"it has {min(foreign)} weights, and only float32 is supported")
            examples = {k: x.detach().cpu().numpy() for k, x in self._loaded.examples().items()}
        return save_arrays(examples, Path(folder))

    def export_module(
        self,
        spec: dict[str, Any],
        inputs: dict[str, list[Any]],
        path: str,
        training: bool = False,
    ) -> list[str]:
        with self._module(spec) as loaded:
            export = load_plugin("zoo.export").export_module
            return list(export(loaded, _types(inputs), Path(path), training))

    def inspect_training(
        self, spec: dict[str, Any], inputs: dict[str, list[Any]]
    ) -> dict[str, Any]:
        """What a user's module does in `train()`, as a `TrainMode`."""
        with self._module(spec) as loaded:
            examples = load_plugin("zoo.export").example_inputs(loaded, _types(inputs))
            return asdict(load_plugin("zoo.train_mode").inspected(loaded, examples))

    def store_weights(self, spec: dict[str, Any], names: list[str], folder: str) -> dict[str, str]:
        """Store these of a module's weights. One that has several names keeps the first."""
        with self._module(spec) as loaded:
            stored = loaded.network.state_dict(keep_vars=True)
            distinct = {id(stored[name]): name for name in reversed(names)}
            arrays = {name: stored[name].detach().numpy() for name in distinct.values()}
        return save_arrays(arrays, Path(folder))

    def has_own_gradients(self, graph: str, ref: dict[str, Any]) -> bool:
        """Whether a module gives its training graph's outputs, but other gradients."""
        checked, seed = without_dropout(load_graph(Path(graph))), self._builder.target.seed
        prepared, reference = ModelRef.from_plain(ref), Reference(self._builder, "cpu")
        inputs = prepared.batch(checked, seed)
        case = reference.program(reference.conditioned(checked, [inputs]), inputs)
        module = reference.rounding.build(case.graph, prepared.source(checked, seed, for_gate=True))
        self._loaded = None  # the factory may have given that program the same module
        findings = compare(case, observe(module, inputs))
        return {finding.direction for finding in findings if not finding.passed} == {"backward"}

    @contextmanager
    def _module(self, spec: dict[str, Any]) -> Iterator[Any]:
        try:
            with seldom_collecting():
                if self._loaded is None or spec != self._loaded_from:
                    self._loaded, self._loaded_from = self._load(ModelSpec(**spec)), spec
                yield self._loaded
        except BadModel as error:
            raise BadSource(str(error)) from error

    def _load(self, spec: ModelSpec) -> Any:
        return load_plugin("zoo.sources").load(spec, self._builder.target.seed)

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
        ref: dict[str, Any],
        device: str,
        folder: str,
        precision: str = "fp32",
        replicas: int = 1,
    ) -> None:
        """`device` and `precision` are those that the backends will use."""
        from samegraph.parity.reference.generation import generate_reference_data
        from samegraph.parity.reference.without_graph import without_reference

        self._loaded = None
        prepared, seed = ModelRef.from_plain(ref), self._builder.target.seed
        checked = without_dropout(for_mode(load_graph(Path(graph)), mode))
        source = prepared.source(checked, seed, for_gate=True)
        batches = [prepared.batch(checked, seed)]
        batches += [prepared.other_batch(checked, seed + rank) for rank in range(1, replicas)]
        reference_data, recorded = ReferenceData(Path(folder), precision), prepared.expected()
        reference = Reference(self._builder, device)
        reference_error: Parity | None
        if checked.unsupported_reason and not checked.training:
            reference_error = without_reference(
                reference, checked, batches[0], source, recorded, reference_data
            )
        else:
            other = prepared.other_batch(checked, seed + 1)
            with checking(checked):
                reference_error = generate_reference_data(
                    reference, checked, batches, other, source, recorded, reference_data
                )
        reference_data.conclude(reference_error)

    def compare(
        self, graph: str, ref: dict[str, Any], files: list[str], renamed: dict[str, str]
    ) -> dict[str, Any]:
        """`files` are the model as ONNX, and the other file."""
        from samegraph.parity.against.comparison import ModelComparison

        inferring, seed = for_inference(load_graph(Path(graph))), self._builder.target.seed
        prepared = ModelRef.from_plain(ref)
        batches = [prepared.batch(inferring, seed)]
        batches += [prepared.other_batch(inferring, seed + step) for step in (1, 2)]
        source = replace(prepared.source(inferring, seed), file=files[0])
        reference = Reference(self._builder, "cpu")
        against = ModelComparison(
            reference, inferring, source, Path(files[1]), renamed, prepared.fixed
        )
        return vars(against.verdict(batches))
