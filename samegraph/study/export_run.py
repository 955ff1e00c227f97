"""Carries out `export --to`: the parity gate, then the files, then a check of those files."""

import json
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from samegraph.config.export_formats import EXPORT_FORMATS
from samegraph.config.model_spec import ModelSpec
from samegraph.enums import Mode, Status, Verdict
from samegraph.environments.addons import SAFETENSORS
from samegraph.errors import Failure, ModelFailure, UsageError
from samegraph.execution.context import start_configured
from samegraph.exporting.contracts import Signature
from samegraph.exporting.graphs import infer_alike
from samegraph.exporting.readme import readme
from samegraph.files.cache import new_log_folder, scratch_folder
from samegraph.files.new_folder import new_folder
from samegraph.graph.store import load_graph, save_graph
from samegraph.ipc.protocol import EXPORT_SERVICE, ExportService
from samegraph.models.reference_client import ReferenceClient
from samegraph.progress import Progress
from samegraph.results.records import Parity, RunResults
from samegraph.run_config import RunConfig
from samegraph.study.run import Run
from samegraph.system.machine import describe_machine
from samegraph.training.checkpoints import Checkpoint
from samegraph.version import VERSION
from samegraph.workloads.cells.cell import PreparedRun
from samegraph.workloads.cells.verify import VerifyCell

_MODE_NAMES = {Mode.INFER: "inference", Mode.TRAIN: "training"}


@dataclass(frozen=True)
class Exported:
    """The outcome of a successful export."""

    verdicts: dict[Mode, Parity]
    """Those of the check after loading."""
    warnings: list[str]


def export_model(
    config: RunConfig, to: str, saved: Checkpoint | None, output: Path, progress: Progress
) -> Exported:
    """Export the model of a `verify` config with one backend. `to` is a key of `EXPORT_FORMATS`.

    Raises `ModelFailure` if a check fails, and then writes nothing.
    """
    results = RunResults(environment=describe_machine(config.device, config.target.threads))
    with scratch_folder() as reference_folder:
        started = Run(config, results, progress, new_log_folder())
        with started.prepared(list(config.modes), reference_folder) as run:
            export = _Export(run, to, saved)
            export.check_model()
            export.run_parity_gate()
            return Exported(export.write(output), results.warnings)


class _Export:
    """The steps of one export."""

    def __init__(self, run: PreparedRun, to: str, saved: Checkpoint | None) -> None:
        self._run, self._to, self._saved = run, to, saved
        self._context, self._config = run.context, run.context.config
        self._format = EXPORT_FORMATS[to]
        prepared = run.context.prepared
        # `verify` has a training mode even for a file with no weights to train.
        trains = Mode.TRAIN in run.modes and prepared.for_mode(Mode.TRAIN).graph.parameters
        self._modes = [Mode.INFER, Mode.TRAIN] if trains else [Mode.INFER]
        self._model = prepared.for_mode(self._modes[-1])
        """The model to write: as in `train()`, if it is to be trained."""

    def check_model(self) -> None:
        """Raise `UsageError` unless one canonical graph describes the model in all its modes."""
        prepared, spec = self._context.prepared, self._config.model
        if reason := prepared.graph.unsupported_reason:
            raise UsageError(f"{spec.name} cannot be converted: {reason}")
        if prepared.graph.stored_dtypes:
            raise UsageError(
                f"{spec.name} cannot be converted, since it is quantised or in half precision;"
                " export the float32 model"
            )
        reason = self._model.graph.unsupported_reason
        if not (
            reason or self._model is prepared or infer_alike(prepared.graph, self._model.graph)
        ):
            reason = "it changes more than batch norm and dropout"
        if reason:
            raise UsageError(
                f"{spec.name} cannot be converted as it runs in train(): {reason}. Add"
                " --inference-only, or export it to ONNX and convert that file, which trains as in"
                " eval() but for batch norm and nn.Dropout"
            )
        if self._saved:
            self._saved.check_network(prepared.graph, spec, prepared.weight_names)
            self._saved.weights(self._model.graph)  # it raises if a tensor does not fit

    def run_parity_gate(self) -> None:
        """Raise `ModelFailure` unless the framework's converter passes in every mode."""
        for mode in self._modes:
            cell = VerifyCell(self._run, mode)
            cell.run()
            (row,) = cell.rows()
            if row.status != Status.OK or row.parity.verdict != Verdict.PASS:
                cause = row.reason or row.parity.detail
                raise _failure(f"{row.label} did not pass the parity gate", mode, cause)

    def write(self, output: Path) -> dict[Mode, Parity]:
        """Write the folder, and return the verdicts on the model that was loaded back from it."""
        context, config, title = self._context, self._config, self._format.title
        reference_data = {mode: str(self._reference_data(mode)) for mode in self._modes}
        graph = self._with_checkpoint(self._model.path, "exported")
        context.progress.step(f"Writing the model for {title}")
        try:
            started = start_configured(
                context.launcher, config, config.backends[0], Mode.INFER, EXPORT_SERVICE
            )
            with closing(started.worker) as worker, new_folder(output) as draft:
                if self._format.uses_safetensors:
                    context.launcher.provide(SAFETENSORS, worker)
                service: ExportService = worker.rpc(self._model.tracing_seconds)
                signature, instructions = service.write(self._to, str(graph), str(draft))
                context.progress.step("Loading it back and checking it")
                verdicts = service.check_written(self._to, str(draft), reference_data)
                for mode, parity in verdicts.items():
                    if parity.verdict != Verdict.PASS:
                        raise _failure("the model failed its check", mode, parity.detail)
                self._describe(draft, signature, instructions, started.details["version"])
        except Failure as error:
            raise ModelFailure(f"nothing was written for {title}: {error}") from error
        return verdicts

    def _with_checkpoint(self, graph_path: Path, name: str) -> Path:
        """The file of this graph with the checkpoint's weights, if there is a checkpoint."""
        if not self._saved:
            return graph_path
        graph = load_graph(graph_path)
        trained = {k: x.astype(graph.types[k].dtype) for k, x in self._saved.weights(graph).items()}
        path = self._run.scratch / f"checkpoint-{name}.json"
        save_graph(replace(graph, weights=graph.weights | trained), path)
        return path

    def _reference_data(self, mode: Mode) -> Path:
        """The folder with the float64 results of the weights that are exported."""
        context = self._context
        if not self._saved:
            return context.reference_data(mode)
        path, ref = context.prepared.for_mode(mode).for_reference
        # The gate has compared the graph with its module or file, which has other weights.
        ref = replace(ref, spec=None, file=None)
        graph = self._with_checkpoint(path, mode)
        folder = self._run.scratch / f"checkpoint-{mode}"
        target = self._config.target
        with closing(ReferenceClient(target, context.launcher, context.progress)) as reference:
            service = reference.rpc(f"Evaluating the checkpoint in float64 ({mode})")
            service.evaluate(str(graph), ref, mode, target, str(folder))
        return folder

    def _describe(
        self, folder: Path, signature: Signature, instructions: str, release: str
    ) -> None:
        """Write the README and `signature.json`."""
        described = asdict(signature)
        if self._saved and (classifier := self._saved.classifier()):
            described["class_names"] = classifier.class_names
            described["pixel_mean"] = classifier.mean
            described["pixel_deviation"] = classifier.deviation
            described["crop"] = classifier.crop and asdict(classifier.crop)
        if assumed := self._model.graph.assumed_values:
            described["assumed_values"] = assumed
        (folder / "signature.json").write_text(json.dumps(described, indent=1) + "\n")
        source = _without_folders(self._config.model)
        if self._saved:
            source += f", with the weights of {self._saved.path.name}"
        framework = f"{self._format.title} {release}"
        trains = Mode.TRAIN in self._modes
        text = readme(signature, instructions, source, framework, VERSION, trains)
        if assumed:
            values = ", ".join(f"{json.dumps(name)} = {[*x]}" for name, x in assumed.items())
            caution = (
                f"The model is right only for the inputs {values}, which decide a branch or a"
                " shape. For other values, export it again with --input."
            )
            self._context.results.warn(caution)
            text += f"\n{caution}\n"
        (folder / "README.md").write_text(text, encoding="utf-8")


def _failure(what: str, mode: Mode, cause: str | None) -> ModelFailure:
    advice = ". Add --inference-only if you will not train it" if mode == Mode.TRAIN else ""
    return ModelFailure(f"nothing was written, as {what} in {_MODE_NAMES[mode]}: {cause}{advice}")


def _without_folders(spec: ModelSpec) -> str:
    """The model's name, with no path on this machine."""
    return Path(spec.name).name if spec.kind in ("onnx", "python") else spec.name
