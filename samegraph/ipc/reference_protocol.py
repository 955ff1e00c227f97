"""What the parent may ask of the reference worker. `samegraph.reference_worker` implements it."""

from typing import Protocol

from samegraph.backends.contracts import ModuleInfo, TrainMode
from samegraph.config.model_spec import ModelSpec
from samegraph.config.settings import Target
from samegraph.enums import Mode, Precision
from samegraph.generation.export_info import ExportInfo
from samegraph.graph.model import TensorType
from samegraph.ipc.model_ref import ModelRef
from samegraph.ipc.protocol import ArrayIndex, Details, ServiceModule
from samegraph.results.comparison import LayerError
from samegraph.results.records import Parity
from samegraph.training.classifier import Classifier

InputTypes = dict[str, TensorType]


class ReferenceService(Protocol):
    """The worker that fetches and exports models, and evaluates them in float64.

    Its results are the reference data that the parity gate compares backends with. A case is one
    graph with its inputs, expected results and error bounds. Arguments named `graph`, `case`,
    `small` and `large` are the paths of stored files.
    """

    def start(self, target: Target) -> Details:
        """Import PyTorch."""

    def export_zoo_model(self, spec: ModelSpec, path: str) -> None:
        """Export one of the zoo's networks, with a free batch size."""

    def hub_commit(self, spec: ModelSpec) -> str | None:
        """The commit on the Hugging Face Hub that the model's revision stands for."""

    def download(self, spec: ModelSpec, file: str) -> str:
        """Download a file of the model's repository, and return its path."""

    def classifier(self, spec: ModelSpec) -> Classifier:
        """The classes and the preprocessing of a library's trained weights."""

    def tokenise(self, tokenizer: str, texts: list[str], length: int, folder: str) -> ArrayIndex:
        """Store the texts' tokens, by a `tokenizer.json`. A `length` of 0 pads to the longest."""

    def quantise(self, file: str, batches: list[ArrayIndex], folder: str, path: str) -> bool:
        """Write an int8 copy of the file. Returns whether it was calibrated on these batches."""

    def store_examples(self, spec: ModelSpec, folder: str) -> ArrayIndex:
        """Build a user's module, and store its example inputs."""

    def module_info(self, spec: ModelSpec) -> ModuleInfo:
        """Describe the module as it was built."""

    def export_module(
        self, spec: ModelSpec, inputs: InputTypes, path: str, training: bool = False
    ) -> list[str]:
        """Export a module at these shapes. Returns the names of the weights that train."""

    def parameter_count(self, spec: ModelSpec) -> int:
        """The size of a transformers model, from its configuration alone."""

    def export_decoder(self, spec: ModelSpec, folder: str) -> ExportInfo:
        """Export a language model with its KV cache into the folder."""

    def output_names(self, spec: ModelSpec, inputs: InputTypes) -> list[str]:
        """The names of a module's outputs, for one that cannot be exported."""

    def inspect_training(self, spec: ModelSpec, inputs: InputTypes) -> TrainMode:
        """What a user's module does in `train()`."""

    def store_weights(self, spec: ModelSpec, names: list[str], folder: str) -> ArrayIndex:
        """Store these weights of a module. A tied weight is stored once, under its first name."""

    def has_own_gradients(self, graph: str, ref: ModelRef) -> bool:
        """Whether a module has the same outputs as its training graph, but different gradients."""

    def samples_are_independent(self, small: str, large: str) -> bool:
        """Whether the large graph, fed copies of a batch, repeats the small graph's outputs."""

    def evaluate(
        self, graph: str, ref: ModelRef, mode: Mode, target: Target, folder: str, replicas: int = 1
    ) -> None:
        """Store the reference data, with error bounds for the backends' device and precision."""

    def compare(
        self, graph: str, ref: ModelRef, files: list[str], renamed: dict[str, str]
    ) -> Parity:
        """Compare two ONNX files: the model's own, and another whose inputs are `renamed`."""

    def layer_errors(
        self, graph: str, file: str, batches: list[ArrayIndex], folder: str, names: dict[str, str]
    ) -> list[LayerError] | None:
        """The error that each layer of a low-precision file adds to a graph's, the worst first.

        `names` maps the graph's inputs and outputs to the file's. Returns None if too few of the
        tensors between them have the same names.
        """

    def open_groups(self, case: str, from_file: bool, folder: str, target: Target) -> list[str]:
        """Prepare `evaluate_group` for a stored case. Returns the names of its nodes.

        The parent checks groups of these nodes to find the smallest that fails. With `from_file`,
        they are cut from the case's ONNX file, if it has one, rather than from its graph.
        """

    def evaluate_group(self, names: list[str]) -> str | None:
        """Store a case of these nodes alone, and return its path.

        Returns None if they make no usable case, as when their results are not finite.
        """

    def with_reduced_range(self, case: str, operand: str, folder: str) -> str | None:
        """Store a case with its integer `weights` or `bias` clipped to half their type's range.

        Returns its path, or None if that changes nothing.
        """

    def is_confirmed(self, case: str) -> bool:
        """Whether ONNX Runtime without optimisations, or ONNX's evaluator, agrees with a case."""

    def find_overflow(
        self, case: str, precision: Precision, before: str | None = None
    ) -> tuple[str, str] | None:
        """The first node of a stored case whose output overflows the precision, and a description.

        With `before`, only the nodes that lead to that tensor are searched.
        """


REFERENCE_SERVICE = ServiceModule[ReferenceService]("reference_worker.service")
