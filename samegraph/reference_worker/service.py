"""The reference worker's service: fetches or exports a model, and evaluates it in float64.

Modules that need the onnx package are imported only by the calls that use them.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from samegraph.backends.contracts import ModuleInfo, TrainMode
from samegraph.backends.executable import ProgramBuilder
from samegraph.config.model_spec import ModelSpec
from samegraph.config.settings import Target
from samegraph.enums import Mode, Precision
from samegraph.errors import BadModel, BadSource, summary
from samegraph.files.cache import replacing
from samegraph.generation.decoder import SOURCE, TOKENS
from samegraph.generation.export_info import ExportInfo
from samegraph.graph.model import Array
from samegraph.graph.passes.modes import for_inference, for_mode, pruned, without_dropout
from samegraph.graph.store import load_arrays, load_graph, save_arrays
from samegraph.ipc.model_ref import ModelRef
from samegraph.ipc.protocol import ArrayIndex
from samegraph.ipc.reference_protocol import InputTypes, ReferenceService
from samegraph.parity.distance import relative_error
from samegraph.parity.findings import compare
from samegraph.parity.observation import observe, outputs_of, repeated
from samegraph.parity.reference.evaluation import Reference, ReferenceBuilder
from samegraph.parity.reference_data import ReferenceData, load_case
from samegraph.plugins import load_plugin
from samegraph.results.comparison import LayerError
from samegraph.results.records import Parity
from samegraph.training.classifier import Classifier
from samegraph.worker.backend_service import checking, load_builder, seldom_collecting

_CONVERTER, _RUNNER = "converters.pytorch.plain", "runners.pytorch.runner"
_DECODERS = "zoo.decoders.loading"
_SAME_SAMPLES = 1e-3  # the relative error below which two batch sizes give the same outputs


@contextmanager
def _as_bad_source() -> Iterator[None]:
    """Report any error, except lack of memory, as a fault of the model's code or repository."""
    try:
        yield
    except MemoryError:
        raise
    except (Exception, SystemExit) as error:
        raise BadSource(str(error) if isinstance(error, BadModel) else summary(error)) from error


class Service(ReferenceService):
    """Implements `ReferenceService`, whose docstrings describe each call."""

    _builder: ProgramBuilder
    _loaded: Any = None
    """The cached result of `_load`: the PyTorch module of `_loaded_from`, with example inputs."""
    _loaded_from: ModelSpec | None = None
    _add_group: Callable[[list[str]], Path | None]
    """Stores the case of a group of nodes. `open_groups` sets it."""

    def start(self, target: Target) -> dict[str, Any]:
        with seldom_collecting():
            builder, details = load_builder(_CONVERTER, _RUNNER, target)
        self._builder = ReferenceBuilder(**vars(builder))
        return details

    def export_zoo_model(self, spec: ModelSpec, path: str) -> None:
        with seldom_collecting(), replacing(Path(path)) as draft:
            try:
                loaded = self._load(spec)
            except BadModel as error:
                raise BadSource(str(error)) from error
            load_plugin("zoo.export").export_network(loaded, spec, draft)

    def hub_commit(self, spec: ModelSpec) -> str | None:
        with _as_bad_source():
            return cast(str | None, load_plugin("zoo.hub").commit_of(spec))

    def download(self, spec: ModelSpec, file: str) -> str:
        with _as_bad_source():
            return str(load_plugin("zoo.hub").downloaded(spec.location, file, spec.revision))

    def classifier(self, spec: ModelSpec) -> Classifier:
        from samegraph.reference_worker.preprocessing_check import check_preprocessing

        with _as_bad_source():
            classifier: Classifier = load_plugin("zoo.classifiers").described(spec)
            check_preprocessing(spec, classifier)
        return classifier

    def tokenise(self, tokenizer: str, texts: list[str], length: int, folder: str) -> ArrayIndex:
        with _as_bad_source():
            arrays = load_plugin("zoo.texts").tokenised(Path(tokenizer), texts, length)
        return save_arrays(arrays, Path(folder))

    def quantise(self, file: str, batches: list[ArrayIndex], folder: str, path: str) -> bool:
        from samegraph.reference_worker.quantiser import quantise

        return quantise(Path(file), [load_arrays(x, Path(folder)) for x in batches], Path(path))

    def module_info(self, spec: ModelSpec) -> ModuleInfo:
        source_code = load_plugin("zoo.source_code")
        with self._module(spec) as loaded:
            code = None
            if spec.kind == "python":
                code = source_code.imported_files_hash()
            elif spec.kind == "object":
                code = source_code.module_hash(loaded.network)
            return ModuleInfo(code, list(loaded.network.state_dict()), loaded.untrained)

    def store_examples(self, spec: ModelSpec, folder: str) -> dict[str, str]:
        with seldom_collecting(), _as_bad_source():
            self._loaded, self._loaded_from = self._load(spec), spec
            dtypes = {str(x.dtype) for x in self._loaded.network.parameters()}
            if unsupported := dtypes - {"torch.float32"}:
                raise BadModel(f"it has {min(unsupported)} weights, and only float32 is supported")
            examples = {k: x.detach().cpu().numpy() for k, x in self._loaded.examples().items()}
        return save_arrays(examples, Path(folder))

    def export_module(
        self, spec: ModelSpec, inputs: InputTypes, path: str, training: bool = False
    ) -> list[str]:
        with self._module(spec) as loaded:
            export = load_plugin("zoo.export").export_module
            return list(export(loaded, inputs, Path(path), training))

    def parameter_count(self, spec: ModelSpec) -> int:
        with _as_bad_source():
            return int(load_plugin("zoo.sources").parameter_count(spec))

    def export_decoder(self, spec: ModelSpec, folder: str) -> ExportInfo:
        with seldom_collecting(), _as_bad_source():
            network = load_plugin(_DECODERS).language_model(spec, self._builder.target.seed)
            export = load_plugin("zoo.decoders.export").export_decoder
            return cast(ExportInfo, export(network, Path(folder)))

    def output_names(self, spec: ModelSpec, inputs: InputTypes) -> list[str]:
        with self._module(spec) as loaded:
            return list(load_plugin("zoo.export").output_names(loaded, inputs))

    def inspect_training(self, spec: ModelSpec, inputs: InputTypes) -> TrainMode:
        with self._module(spec) as loaded:
            examples = load_plugin("zoo.export").example_inputs(loaded, inputs)
            return cast(TrainMode, load_plugin("zoo.train_mode").inspected(loaded, examples))

    def store_weights(self, spec: ModelSpec, names: list[str], folder: str) -> dict[str, str]:
        with self._module(spec) as loaded:
            stored = loaded.network.state_dict(keep_vars=True)
            # Tied weights are one tensor with several names. Keep the first name of each.
            distinct = {id(stored[name]): name for name in reversed(names)}
            arrays = {name: stored[name].detach().numpy() for name in distinct.values()}
        return save_arrays(arrays, Path(folder))

    def has_own_gradients(self, graph: str, ref: ModelRef) -> bool:
        checked = without_dropout(load_graph(Path(graph)))
        seed = self._builder.target.seed
        reference = Reference(self._builder, "cpu")
        inputs = ref.batch(checked, seed)
        # `conditioned` shifts the biases, so that rounding flips few ReLUs. The case then holds the
        # graph's float64 results, which the module's own are compared with.
        case = reference.program(reference.conditioned(checked, [inputs]), inputs)
        module = reference.float32_builder.build(
            case.graph, ref.source(checked, seed, for_gate=True)
        )
        self._loaded = None  # reload it next time: that program may share and alter the module
        findings = compare(case, observe(module, inputs))
        return {finding.direction for finding in findings if not finding.passed} == {"backward"}

    @contextmanager
    def _module(self, spec: ModelSpec) -> Iterator[Any]:
        """Yield the model's loaded module, which is cached for later calls about the same model."""
        try:
            with seldom_collecting():
                if self._loaded is None or spec != self._loaded_from:
                    self._loaded, self._loaded_from = self._load(spec), spec
                yield self._loaded
        except BadModel as error:
            raise BadSource(str(error)) from error

    def _load(self, spec: ModelSpec) -> Any:
        return load_plugin("zoo.sources").load(spec, self._builder.target.seed)

    def samples_are_independent(self, small: str, large: str) -> bool:
        few, many = (for_inference(load_graph(Path(path))) for path in (small, large))
        sizes = [graph.types[graph.inputs[0]].shape[0] for graph in (few, many)]
        inputs = load_plugin("data.synthetic").batch(few, 0)
        # In float32, a quantised graph would round some values the other way at another batch size.
        reference = Reference(self._builder, "cpu")
        builder = reference.float64_builder if few.stored_dtypes else reference.float32_builder
        expected = repeated(outputs_of(builder.build(few), inputs), *sizes)
        observed = outputs_of(builder.build(many), repeated(inputs, *sizes))
        return all(relative_error(observed[k], x) < _SAME_SAMPLES for k, x in expected.items())

    def evaluate(
        self, graph: str, ref: ModelRef, mode: Mode, target: Target, folder: str, replicas: int = 1
    ) -> None:
        from samegraph.parity.low_precision.generation import generate_file_cases
        from samegraph.parity.partial_reference import generate_in_parts
        from samegraph.parity.reference.generation import generate_reference_data

        self._loaded = None
        if mode == Mode.GENERATE:
            self._evaluate_decoder(ref, target, ReferenceData(Path(folder)))
            return
        seed = self._builder.target.seed
        checked = without_dropout(for_mode(load_graph(Path(graph)), mode))
        source = ref.source(checked, seed, for_gate=True)
        batches = [ref.batch(checked, seed)]
        batches += [ref.other_batch(checked, seed + rank) for rank in range(1, replicas)]
        data = ReferenceData(Path(folder), target.precision)
        recorded = ref.expected()
        reference = Reference(self._builder, target.device)
        # A second batch shows whether the outputs depend on the inputs.
        other = ref.other_batch(checked, seed + 1)
        inputs = batches[0]
        if checked.unsupported_reason and not checked.training:
            error = generate_in_parts(
                reference, checked, inputs, other, ref.fixed, source, recorded, data
            )
        elif checked.stored_dtypes:
            error = generate_file_cases(reference, checked, inputs, source, recorded, data)
        else:
            with checking(checked):
                error = generate_reference_data(
                    reference, checked, batches, other, source, recorded, data
                )
        data.finish(error)

    def _evaluate_decoder(self, ref: ModelRef, target: Target, data: ReferenceData) -> None:
        from samegraph.parity.decoder_reference import DecoderReference

        assert ref.spec is not None
        assert ref.decoder is not None
        inputs = load_arrays(ref.inputs, Path(ref.folder))

        def own_logits() -> Array:
            loading = load_plugin(_DECODERS)
            network = loading.language_model(ref.spec, target.seed)
            return cast(Array, loading.own_logits(network, inputs[TOKENS], inputs.get(SOURCE)))

        reference = DecoderReference(Reference(self._builder, target.device), ref.decoder, inputs)
        data.finish(reference.generate(data, own_logits if ref.spec.is_module else None))

    def compare(
        self, graph: str, ref: ModelRef, files: list[str], renamed: dict[str, str]
    ) -> Parity:
        from samegraph.parity.against.comparison import ModelComparison
        from samegraph.parity.against.precisions import across_precisions

        inferring = for_inference(load_graph(Path(graph)))
        seed = self._builder.target.seed
        batches = [ref.batch(inferring, seed)]
        batches += [ref.other_batch(inferring, seed + step) for step in (1, 2)]
        source = replace(ref.source(inferring, seed), file=files[0])
        reference = Reference(self._builder, "cpu")
        other = Path(files[1])
        if verdict := across_precisions(reference, inferring, source, other, renamed, batches):
            return verdict
        if inferring.stored_dtypes:  # both files round alike, so one engine runs both
            inferring = replace(inferring, unsupported_reason="it has a low precision")
        against = ModelComparison(reference, inferring, source, other, renamed, ref.fixed)
        return against.verdict(batches)

    def layer_errors(
        self, graph: str, file: str, batches: list[ArrayIndex], folder: str, names: dict[str, str]
    ) -> list[LayerError] | None:
        from samegraph.parity.low_precision.layers import layer_errors

        inputs = [load_arrays(index, Path(folder)) for index in batches]
        reference = Reference(self._builder, "cpu")
        parent = for_inference(load_graph(Path(graph)))
        return layer_errors(reference, parent, Path(file), names, inputs)

    def open_groups(self, case: str, from_file: bool, folder: str, target: Target) -> list[str]:
        from samegraph.parity.low_precision.cases import FileCases
        from samegraph.parity.reference.generation import groups_of
        from samegraph.parity.reference.sensitivity import group_case

        reference = Reference(self._builder, target.device)
        data = ReferenceData(Path(folder), target.precision)
        whole = load_case(Path(case), Precision.FP32)
        if whole.nodes:
            self._add_group = FileCases.of_case(reference, whole, data).add_group
            return whole.nodes
        groups = groups_of(reference, whole, Path(folder), from_file)

        def add_group(names: list[str]) -> Path | None:
            found = group_case(reference, groups.group(names))
            return reference.add_program(data, "group", found) if found else None

        self._add_group = add_group
        return groups.names

    def evaluate_group(self, names: list[str]) -> str | None:
        path = self._add_group(names)
        return str(path) if path else None

    def with_reduced_range(self, case: str, operand: str, folder: str) -> str | None:
        from samegraph.parity.low_precision.second_opinions import with_reduced_range

        stored = load_case(Path(case), Precision.FP32)
        reference = Reference(self._builder, "cpu")
        path = with_reduced_range(reference, stored, operand, ReferenceData(Path(folder)))
        return str(path) if path else None

    def is_confirmed(self, case: str) -> bool:
        from samegraph.parity.low_precision.second_opinions import is_confirmed

        return is_confirmed(load_case(Path(case), Precision.FP32))

    def find_overflow(
        self, case: str, precision: Precision, before: str | None = None
    ) -> tuple[str, str] | None:
        stored = load_case(Path(case), Precision.FP32)
        if before:
            graph = replace(stored.graph, outputs=(before,), loss=None)
            stored = replace(stored, graph=pruned(graph))
        found = Reference(self._builder, "cpu").first_overflow(stored, precision)
        return (found[0].name, found[1]) if found else None
