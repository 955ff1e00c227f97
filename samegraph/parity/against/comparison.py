"""Compares an ONNX file with a model, which is another file or a PyTorch module.

Their nodes and names need not correspond. A *case* holds one batch of inputs, the model's outputs
for it, and their error bounds.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx

from samegraph.backends.contracts import Source
from samegraph.enums import Verdict
from samegraph.errors import Unsupported
from samegraph.graph.model import Arrays, Graph
from samegraph.onnx_io.file import node_name
from samegraph.parity.against.differences import FileComparison, Mismatch
from samegraph.parity.against.training_exports import training_node
from samegraph.parity.distance import MIN_BOUND
from samegraph.parity.findings import Finding, at_node, compare, inconclusive, margin
from samegraph.parity.observation import OUTPUT, outputs_of
from samegraph.parity.onnx_files.nodes import describe_onnx_node
from samegraph.parity.onnx_files.tracing import evaluated, trace_file
from samegraph.parity.perturbation import perturbable
from samegraph.parity.reference import sensitivity
from samegraph.parity.reference.evaluation import Reference, is_comparable
from samegraph.parity.reference.exports import with_submodule
from samegraph.parity.reference.source_check import unconfirmed
from samegraph.parity.reference.without_graph import case_from_file
from samegraph.parity.reference_data import Case
from samegraph.plugins import load_plugin
from samegraph.results.records import Parity

# The factors by which the first batch's float inputs are multiplied, to make further batches.
_SCALES = (1 / 16, 16, 256)
# The cap on bounds that have no float64 reference, so that quantisation error cannot pass as noise.
_WIDEST_WITHOUT_REFERENCE = 100 * MIN_BOUND
_AGAIN = "export it again after calling eval()"


@dataclass
class ModelComparison:
    """Compares the `other` ONNX file with a model."""

    reference: Reference
    graph: Graph
    """The model, for inference."""
    source: Source
    """Where the model came from. It must have a file."""
    other: Path
    renamed: dict[str, str]
    """Maps the names of the model's inputs to the other file's."""
    fixed: Sequence[str] = ()
    """The inputs, such as lengths, that must keep their given values and so are never scaled."""

    def __post_init__(self) -> None:
        graph, source = self.graph, self.source
        self._file = Path(str(source.file))
        self._module = (
            self.reference.float32_builder.build(graph, source) if source.module else None
        )
        declared = onnx.load(self.other, format="protobuf", load_external_data=False).graph.output
        self._their_outputs = [value.name for value in declared]
        # Pair the outputs by name if the other file has all the model's names, or else in order.
        by_name = set(graph.outputs) <= set(self._their_outputs)
        theirs = graph.outputs if by_name else self._their_outputs
        self._outputs = dict(zip(graph.outputs, theirs, strict=False))
        self._lacks_outputs = not by_name and len(theirs) != len(graph.outputs)

    def verdict(self, batches: Sequence[Arrays]) -> Parity:
        """Compare the file with the model on these batches, and on the first at several scales.

        The model must run on the first batch. Any later batch on which it does not run is skipped.
        """
        if self._lacks_outputs:
            theirs, ours = ", ".join(self._their_outputs), ", ".join(self.graph.outputs)
            detail = f"the other file gives {theirs}, and the model {ours}"
            parity = Parity(verdict=Verdict.FAIL, part="against", cause="structure", detail=detail)
            return self._as_training_export(parity, None) or parity
        first = self._case(batches[0])
        if not is_comparable(first):
            return inconclusive("the model's own outputs are not finite on these inputs")
        findings, has_signal = [], False
        for label, case in self._cases(first, batches[1:]):
            found = compare(case, {OUTPUT: self._theirs(case.inputs)})
            for output, finding in zip(case.expected[OUTPUT], found, strict=True):
                if not finding.passed:
                    return self._failure(case, output, finding, label)
            findings += found
            has_signal = has_signal or _differ(first, case)
        comparison = self._comparison(first)
        if mismatch := comparison.hidden_difference():
            detail = "the outputs agree on all the samples that were tried"
            return _at_mismatch(
                mismatch, Parity(verdict=Verdict.FAIL, part="against", detail=detail)
            )
        if not (has_signal or comparison.are_identical):
            return inconclusive("the outputs hardly depend on the input, at any scale")
        return Parity(verdict=Verdict.PASS, margins={"program": margin(findings)})

    def _cases(self, first: Case, others: Sequence[Arrays]) -> Iterator[tuple[str, Case]]:
        """Yield a phrase that describes the inputs ("" for the first), and each usable case."""
        yield "", first
        batches = [(" on another batch", batch) for batch in others]
        if floats := perturbable(first.inputs):
            scales = list(_SCALES)
            has_graph = not self.graph.unsupported_reason
            # Try much larger inputs too if the outputs hardly depend on the inputs.
            if has_graph and not sensitivity.has_signal(self.reference, first, others[0]):
                scales += [2.0**16, 2.0**24]
            free = {name: x for name, x in floats.items() if name not in self.fixed}
            for scale in scales:
                scaled = {name: np.asarray(x * np.float32(scale)) for name, x in free.items()}
                batches.append((f" on inputs times {scale:g}", first.inputs | scaled))
        for label, batch in batches:
            case = None
            # Skip a batch that the model rejects, such as one with an invalid random length.
            with suppress(Unsupported, IndexError, RuntimeError):
                case = self._case(batch)
            if case and is_comparable(case) and not sensitivity.is_noisy(case):
                yield label, case

    def _case(self, inputs: Arrays) -> Case:
        """Make a case from the model's own outputs, with bounds that allow for its rounding."""
        if self.graph.unsupported_reason:
            case = case_from_file(self.graph, self._file, inputs, self.reference.seed)
            bounds = {k: min(x, _WIDEST_WITHOUT_REFERENCE) for k, x in case.bounds[OUTPUT].items()}
            case = replace(case, bounds={OUTPUT: bounds})
        else:
            case = self.reference.program(self.graph, inputs)
        if self._module:
            return replace(case, expected={OUTPUT: outputs_of(self._module, inputs)})
        return case if self.graph.unsupported_reason else self._as_exported(case)

    def _as_exported(self, case: Case) -> Case:
        """Copy the case, with the outputs of the model's own ONNX file as the expected ones."""
        outputs = evaluated(self._file, case.inputs, [*self._outputs])
        return replace(case, expected={OUTPUT: outputs})

    def _their_inputs(self, inputs: Arrays) -> Arrays:
        return {theirs: inputs[ours] for ours, theirs in self.renamed.items()}

    def _theirs(self, inputs: Arrays) -> Arrays:
        """The other file's outputs, by the model's names."""
        values = evaluated(self.other, self._their_inputs(inputs), [*self._outputs.values()])
        return {ours: values[theirs] for ours, theirs in self._outputs.items()}

    def _comparison(self, case: Case) -> FileComparison:
        tolerance = min(max(case.bounds[OUTPUT].values()), _WIDEST_WITHOUT_REFERENCE)
        ours = trace_file(self._file, case.inputs)
        theirs = trace_file(self.other, self._their_inputs(case.inputs))
        return FileComparison(ours, theirs, tolerance)

    def _failure(self, case: Case, output: str, finding: Finding, label: str) -> Parity:
        """The verdict on an output that is out of bounds, with its cause if that can be found.

        `label` is the phrase from `_cases` that describes the inputs.
        """
        finding = replace(finding, what=f"its output {self._outputs[output]}{label}")
        parity = finding.as_failure("against", str(finding))
        if in_training := self._as_training_export(parity, case):
            return in_training
        if self._module and not _agrees(self._as_exported(case), case.expected[OUTPUT]):
            # PyTorch's exporter gets this module wrong. If the other file has the same wrong
            # outputs, it probably came from that exporter, so look for the submodule at fault.
            if _agrees(self._as_exported(case), self._theirs(case.inputs)):
                values = trace_file(self._file, case.inputs).values
                return with_submodule(parity, self._module, case, values)
        elif mismatch := self._comparison(case).cause_of_mismatch(output, self._outputs[output]):
            return _at_mismatch(mismatch, parity)
        return replace(parity, detail=f"the other file differs: {finding}; the node is not known")

    def _as_training_export(self, parity: Parity, case: Case | None) -> Parity | None:
        """Blame the exporter if only one side was exported in training mode, or return None."""
        own, found = training_node(self._file), training_node(self.other)
        if (only := own or found) and not (own and found):
            model, node, text = only
            name = node_name(node)
            which = "the model" if own else "the other file"
            detail = f"{which} was exported in training mode: node {name} {text}"
            parity = at_node(parity, name, describe_onnx_node(node, model.graph, {}), "exporter")
        elif self._module and self._trains_like_the_file(case, parity.error):
            detail = "the other file was exported in training mode: it gives the outputs of train()"
        else:
            return None
        return replace(parity, cause="exporter", detail=f"{detail}; {_AGAIN} ({parity.detail})")

    def _trains_like_the_file(self, case: Case | None, error: float | None) -> bool:
        """Whether the other file matches the module in `train()` mode.

        The difference must be far below `error`, which is its difference from `eval()` mode.
        """
        if case is None or self._module is None or error is None:
            return False
        module = self._module.runner.program.native
        inputs = [case.inputs[name] for name in self.graph.inputs]
        made = load_plugin("converters.pytorch.source").outputs_in_training(module, inputs)
        if made is None or len(made) != len(self._outputs):
            return False
        wide = dict.fromkeys(self._outputs, min(_WIDEST_WITHOUT_REFERENCE, error / 1000))
        expected = dict(zip(self._outputs, made, strict=True))
        in_training = Case(self.graph, {}, {OUTPUT: expected}, {OUTPUT: wide})
        return _agrees(in_training, self._theirs(case.inputs))


def _agrees(case: Case, outputs: Arrays) -> bool:
    """Whether all these outputs are within the case's bounds."""
    return not unconfirmed(case, outputs).expected[OUTPUT]


def _differ(first: Case, second: Case) -> bool:
    """Whether two cases' expected outputs are far enough apart to show the inputs' effect."""
    findings = compare(second, first.expected)
    return any(each.error >= sensitivity.MIN_SIGNAL * each.allowed for each in findings)


def _at_mismatch(mismatch: Mismatch, parity: Parity) -> Parity:
    """The same verdict, naming the node at which the files start to differ."""
    name = node_name(mismatch.node)
    trace = mismatch.side.trace
    where = f"node {name}" if mismatch.side.is_other else f"the model's node {name}"
    detail = f"the other file differs at {where}: {mismatch.text}; {parity.detail}"
    description = describe_onnx_node(mismatch.node, trace.model.graph, trace.values)
    parity = replace(parity, direction="forward", detail=detail)
    return at_node(parity, name, description, mismatch.cause)
