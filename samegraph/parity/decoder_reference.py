"""Generates the reference data of `generate`.

The expected logits come from the *whole* graph: one prefill of all tokens, which reads no cache.
A backend's steps must reproduce them, so a step after n tokens must equal a prefill of n + 1.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from samegraph.backends.contracts import Source
from samegraph.generation.decoder import LOGITS, SOURCE, TOKENS, Decoder
from samegraph.graph.model import Array, Arrays, Graph
from samegraph.graph.passes.modes import pruned
from samegraph.parity.decoder_bounds import ExpectedLogits
from samegraph.parity.findings import failure, inconclusive
from samegraph.parity.logits import errors_by_token, logit_findings
from samegraph.parity.low_precision.activations import with_float_activations
from samegraph.parity.low_precision.cases import FileCases
from samegraph.parity.low_precision.generation import first_overflow
from samegraph.parity.low_precision.tensors import FileTensors, widened_inputs
from samegraph.parity.observation import OUTPUT
from samegraph.parity.reference.evaluation import Reference
from samegraph.parity.reference.node_by_node import evaluate_node_by_node
from samegraph.parity.reference_data import Case, ReferenceData
from samegraph.results.records import Parity

_INSENSITIVE = "its cache was checked only for gross faults: one wrong entry may hide in rounding"
_NEEDS_OWN_LENGTH = "its results change with the cache's length, as when it has no position_ids"


class DecoderReference:
    """Evaluates one decoder on one batch of tokens."""

    def __init__(self, reference: Reference, decoder: Decoder, inputs: Arrays) -> None:
        self._reference, self._decoder, self._inputs = reference, decoder, inputs
        self._prompt = inputs[TOKENS][:, : decoder.prompt_tokens]
        self._next_token = inputs[TOKENS][:, decoder.prompt_tokens : decoder.prompt_tokens + 1]
        self._interface = Graph((), {}, tuple(inputs), (LOGITS,))

    def generate(
        self, data: ReferenceData, own_logits: Callable[[], Array] | None
    ) -> Parity | None:
        """Store the cases in `data`. Returns a verdict if no backend can pass.

        `own_logits` gives the logits of all tokens from the model's PyTorch module, if it has one.
        """
        decoder = self._decoder
        for name in ("whole", "prefill", "step"):
            if reason := decoder.graph(name).unsupported_reason:
                return Parity(detail=f"there is no reference: {reason}")
        whole = pruned(replace(decoder.graph("whole"), outputs=(LOGITS,)))
        logits = ExpectedLogits(decoder, whole, self._whole_inputs(whole), self._reference.seed)
        expected = logits.values
        if np.isnan(expected).any():
            return inconclusive("the reference's own results are not finite on these inputs")
        bound = logits.bound()
        # The reference rounds its activations only if the file says so. An engine may do so anyway.
        engine_bound = max(bound, logits.bound_for_int8_activations())
        if own_logits and (wrong := self._mismatch("source", own_logits(), expected, bound)):
            return wrong
        encoded = self._encoded()
        calls, first_logits = self._first_calls("prefill", "step", encoded)
        if wrong := self._mismatch("own-cache", first_logits, expected[:, :2], bound):
            return wrong
        tightest_bound = self._add_tokens(data, expected, bound, engine_bound)
        if self._effect_of_one_entry(calls["step"], first_logits[:, 1:]) <= tightest_bound:
            data.update_notes(caveat=_INSENSITIVE)
        if not (decoder.writes_in_place or decoder.fixed_cache_obstacle):
            _, first_logits = self._first_calls("fixed_prefill", "fixed_step", encoded)
            if max(errors_by_token(first_logits, expected[:, :2])) > bound:
                data.update_notes(fixed_cache_obstacle=_NEEDS_OWN_LENGTH)
        if decoder.encoder_file:
            calls["encoder"] = {SOURCE: self._inputs[SOURCE]}
        for name, inputs in calls.items():
            self._add_nodes(decoder.graph(name), inputs, data.of_graph(name))
        return None

    def _mismatch(self, part: str, logits: Array, expected: Array, bound: float) -> Parity | None:
        """The failure that blames the export, if the model's own logits are not as expected."""
        found = logit_findings(
            logits[:, -expected.shape[1] :], expected, bound, self._decoder.prompt_tokens
        )
        mismatch = failure(part, found, self._interface)
        return replace(mismatch, cause="exporter") if mismatch else None

    def _add_tokens(
        self, data: ReferenceData, expected: Array, bound: float, engine_bound: float
    ) -> float:
        """Store the cases of a run on forced tokens. Returns the tightest bound among them."""
        logits = {OUTPUT: {LOGITS: expected.astype(np.float32)}}
        case = Case(self._interface, self._inputs, logits, {OUTPUT: {LOGITS: engine_bound}})
        data.add("tokens", case)
        # That bound is too wide to show a fault in the cache, if activations become int8.
        if engine_bound > bound and (
            copy := with_float_activations(self._decoder.file, data.folder)
        ):
            tight = {OUTPUT: {LOGITS: bound}}
            data.add("float-tokens", replace(case, bounds=tight, source=Source(file=copy)))
            return bound
        return engine_bound

    def _encoded(self) -> Arrays:
        if not self._decoder.encoder_file:
            return {}
        return evaluate_node_by_node(self._decoder.graph("encoder"), {SOURCE: self._inputs[SOURCE]})

    def _first_inputs(self, graph: Graph, tokens: Array, logit_count: int = 1) -> Arrays:
        """The inputs of a graph that starts a sequence, but for the encoder's outputs."""
        length = graph.types[next(iter(self._decoder.cache))].shape[2]
        inputs = self._decoder.graph_inputs(graph, tokens, 0, logit_count)
        return inputs | self._decoder.empty_cache(length)

    def _whole_inputs(self, whole: Graph) -> Arrays:
        inputs = self._first_inputs(whole, self._inputs[TOKENS], self._decoder.new_tokens + 1)
        if self._decoder.encoder_file:
            inputs[SOURCE] = self._inputs[SOURCE]
        return widened_inputs(inputs)

    def _first_calls(
        self, prefill_name: str, step_name: str, encoded: Arrays
    ) -> tuple[dict[str, Arrays], Array]:
        """Run prefill and one step. Returns each graph's inputs by its name, and their logits."""
        decoder = self._decoder
        prefill, step = decoder.graph(prefill_name), decoder.graph(step_name)
        first = self._first_inputs(prefill, self._prompt) | encoded
        made = evaluate_node_by_node(prefill, widened_inputs(first))
        # The graphs with a fixed cache have outputs of their own, in the order of the cache.
        is_fixed = LOGITS not in prefill.outputs
        outputs = prefill.outputs[2:] if is_fixed else [x.output for x in decoder.cache.values()]
        cache = {
            name: made[output].astype(each.dtype)
            for (name, each), output in zip(decoder.cache.items(), outputs, strict=True)
        }
        second = (
            decoder.graph_inputs(step, self._next_token, decoder.prompt_tokens) | cache | encoded
        )
        stepped = evaluate_node_by_node(step, widened_inputs(second))
        if is_fixed:
            logits = [made[prefill.outputs[0]], stepped[step.outputs[0]]]
        else:
            logits = [made[LOGITS][:, -1], stepped[LOGITS][:, -1]]
        return {prefill_name: first, step_name: second}, np.stack(logits, 1)

    def _effect_of_one_entry(self, inputs: Arrays, logits: Array) -> float:
        """How far the first step's `logits` move if the cache lacks the prompt's last token."""
        damaged = dict(inputs)
        for name in self._decoder.cache:
            damaged[name] = inputs[name].copy()
            damaged[name][:, :, self._decoder.prompt_tokens - 1] = 0
        moved = evaluate_node_by_node(self._decoder.graph("step"), widened_inputs(damaged))[LOGITS]
        return max(errors_by_token(moved, logits))

    def _add_nodes(self, graph: Graph, inputs: Arrays, data: ReferenceData) -> None:
        """Store the cases that check each node of one graph alone."""
        error = None
        data.folder.mkdir(parents=True, exist_ok=True)
        if graph.stored_dtypes:
            tensors = FileTensors(self._reference, Path(self._decoder.file), inputs)
            if not (error := first_overflow(tensors)):
                FileCases(self._reference, tensors, data).add_all()
        else:
            self._reference.add_nodes(data, graph, inputs)
        data.finish(error)
