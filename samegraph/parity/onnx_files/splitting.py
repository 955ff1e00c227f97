"""Splits an ONNX file into the part that has a canonical graph, and the nodes that are left out.

The outputs of the nodes that are left out are recorded from ONNX Runtime. They become inputs of the
readable part, which then has fixed shapes even where the whole file's depend on the data.
"""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import onnx

from samegraph.errors import Unsupported, summary
from samegraph.graph.model import Arrays
from samegraph.onnx_io.extraction import Extractor, declaration
from samegraph.onnx_io.file import (
    OnnxFile,
    inputs_of,
    node_name,
    open_onnx,
    with_inner_nodes,
)
from samegraph.onnx_io.from_onnx import inputs_like, is_tensor, try_import
from samegraph.onnx_io.functions import inlined
from samegraph.parity.onnx_files.evaluators import run_unoptimized

_RANDOM = ("Random", "Bernoulli", "Multinomial")
_LARGEST_FILE = 1_900_000_000
_NOT_A_TENSOR = "it reads or gives a value that is not a numeric tensor"


def is_random(node: onnx.NodeProto) -> bool:
    """Whether the node, or one in its subgraphs, draws random numbers."""
    return any(each.op_type.startswith(_RANDOM) for each in with_inner_nodes(node))


class SplitFile:
    """A file's readable part and its other nodes, on one batch."""

    def __init__(
        self, path: Path, inputs: Arrays, fixed: Collection[str], scratch_file: Path
    ) -> None:
        """Split the file. Raises `Unsupported` if ONNX Runtime cannot record its tensors.

        `fixed` names the inputs that have these values in every batch.
        """
        self._varying = inputs.keys() - fixed
        self._file, self._scratch_file = with_functions_inlined(open_onnx(path)), scratch_file
        if sum(each.stat().st_size for each in self._file.paths) > _LARGEST_FILE:
            raise Unsupported("its parts would not fit in the 2 GB of one ONNX message")
        self._extractor = Extractor(self._file)
        self._nodes = [node for node, _, _ in self._extractor.nodes]
        self._read_names = {value.name for value in self._file.model.graph.output}
        self._read_names.update(*(reads for _, reads, _ in self._extractor.nodes))
        self.left_out: list[onnx.NodeProto] = []
        self.reasons: dict[str, str] = {}
        """Why each of them is left out, by its name."""
        self._fed = dict(inputs)
        """The model's inputs, and the outputs of the nodes that are left out."""
        self._operands: Arrays = {}
        """The other computed tensors that those nodes read."""
        not_tensors = {x.name for x in self._file.model.graph.output if not is_tensor(x)}
        last = {node_name(x) for x in self._nodes if not_tensors.intersection(x.output)}
        self.leave_out(last, _NOT_A_TENSOR)

    def leave_out(self, names: set[str], reason: str) -> None:
        """Leave out the nodes that have or hold these names, and then all that cannot be read."""
        named = (x for x in self._nodes if names.intersection(map(node_name, with_inner_nodes(x))))
        self._record({node_name(node): reason for node in named})
        # Each pass reads further, since it knows the shapes after the nodes that stopped the last.
        while unreadable := self._unreadable_nodes():
            self._record(unreadable)
        self._scratch_file.unlink(missing_ok=True)

    def readable(self) -> tuple[onnx.ModelProto, Arrays] | None:
        """The model of the nodes that are not left out, and its inputs. None if there are none."""
        left_out = {name for node in self.left_out for name in node.output}
        made = {name for node in self._nodes for name in node.output} - left_out
        outputs = {value.name: value for value in self._file.model.graph.output}
        outputs |= {name: declaration(name, x) for name, x in self._operands.items()}
        kept = [value for name, value in outputs.items() if name in made]
        return self._extractor.model(self._fed, kept) if kept else None

    def alone(self, node: onnx.NodeProto) -> tuple[onnx.ModelProto, Arrays] | None:
        """The model of one node that is left out, and its inputs. None if it gives no tensor."""
        outputs = [declaration(name, self._fed[name]) for name in node.output if name in self._fed]
        values = {k: x for k, x in (self._operands | self._fed).items() if k not in node.output}
        return self._extractor.model(values, outputs) if outputs else None

    def _unreadable_nodes(self) -> dict[str, str]:
        """The names of the further nodes that cannot be imported, each with the reason."""
        if (part := self.readable()) is None:
            return {}
        model, inputs = part
        known = {name: x for name, x in inputs.items() if name not in self._varying}
        trial = try_import(replace(self._file, model=model), inputs_like(inputs), known)
        # ONNX Runtime has run the file, so a node that seems invalid has been misread.
        errors = trial.unsupported | trial.invalid
        return {
            node_name(node): text.removeprefix(f"node {node_name(node)} ({node.op_type}): ")
            for node in self._nodes
            if (text := errors.get(node_name(node))) and node_name(node) not in self.reasons
        }

    def _record(self, reasons: dict[str, str]) -> None:
        """Add the nodes of these names to `left_out`, and record their operands and outputs."""
        while reasons:
            nodes = [node for node in self._nodes if node_name(node) in reasons]
            self.reasons |= {node_name(x): f"{x.op_type}: {reasons[node_name(x)]}" for x in nodes}
            self.left_out += nodes
            outputs = {name for node in nodes for name in node.output} & self._read_names
            operands = {name for node in nodes for name in inputs_of(node)} & self._computed_names()
            wanted = sorted((outputs | operands) - self._fed.keys())
            recorded = self._recorded(wanted)
            self._operands = {k: x for k, x in self._operands.items() if k not in outputs}
            for name, array in recorded.items():
                (self._fed if name in outputs else self._operands)[name] = array
            # A sequence or a string cannot be fed, so the nodes at both its ends are left out.
            lost = set(wanted) - recorded.keys()
            touching = (x for x, reads, writes in self._extractor.nodes if lost & (reads | writes))
            reasons = dict.fromkeys(
                set(map(node_name, touching)) - self.reasons.keys(), _NOT_A_TENSOR
            )

    def _computed_names(self) -> set[str]:
        """The tensors that depend on more than the stored ones."""
        reached = {*self._fed, *(name for node in self.left_out for name in node.output)}
        for _, reads, writes in self._extractor.nodes:
            if not reached.isdisjoint(reads):
                reached |= writes
        return reached

    def _recorded(self, names: list[str]) -> Arrays:
        """The values of those of the named tensors that are arrays of numbers."""
        outputs = [onnx.ValueInfoProto(name=name) for name in names]
        try:
            model, inputs = self._extractor.model(self._fed, outputs)
            onnx.save(model, self._scratch_file, format="protobuf")
            del model
            values = run_unoptimized(self._scratch_file, inputs, names)
        except MemoryError:
            raise
        except Exception as error:
            raise Unsupported(f"its tensors cannot be recorded ({summary(error)})") from error
        return {name: x for name, x in values.items() if x.dtype.kind in "biuf"}


def with_functions_inlined(file: OnnxFile) -> OnnxFile:
    """Replace the calls of the file's own functions by their nodes, in place."""
    model = file.model
    if model.functions:
        model.graph.CopyFrom(inlined(model))
        domains = {entry.domain for entry in model.opset_import}
        imports = {x.domain: x for function in model.functions for x in function.opset_import}
        model.opset_import.extend(x for domain, x in imports.items() if domain not in domains)
        del model.functions[:]
    return file
