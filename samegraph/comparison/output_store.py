"""Runs the timed programs on the same samples, and keeps their outputs on disk."""

from pathlib import Path

from samegraph.comparison.inputs import shared_inputs
from samegraph.comparison.outputs import OutputPair
from samegraph.datasets.samples import Samples, samples_of
from samegraph.enums import Mode
from samegraph.execution.session import BackendSession
from samegraph.graph.passes.modes import for_inference
from samegraph.graph.store import load_arrays, save_arrays
from samegraph.ipc.protocol import ArrayIndex
from samegraph.workloads.cells.cell import PreparedRun

# Random samples tell little, so a slow model gets only as many as it runs in this time.
_RANDOM_MS = 2000
# The most elements that one model's stored outputs may have. Fewer samples are compared otherwise.
_MAX_ELEMENTS = 2**28


class OutputStore:
    """The samples of the old model, and each session's outputs on them."""

    def __init__(
        self, old: PreparedRun, new: dict[str, PreparedRun], limit: int, folder: Path
    ) -> None:
        """`new` are the models that take the old one's inputs, by their `side`, or name."""
        self.folder = folder
        self.inputs: dict[str, list[ArrayIndex]] = {}
        """For each model, the stored batches under its own names and dtypes."""
        self._outputs: dict[BackendSession, list[ArrayIndex]] = {}
        self._size = old.context.prepared.batch_size
        self._samples = Samples([], 0, None)
        if old.modes != [Mode.INFER] or not new:
            return
        model = old.context.prepared
        graph = for_inference(model.graph)
        elements = sum(graph.types[name].size for name in graph.outputs if name in graph.types)
        limit = min(limit, self._size * max(_MAX_ELEMENTS // max(elements, 1), 1))
        # An int8 model lacks the samples that it was calibrated on.
        for run in new.values():
            limit = min([limit, *map(len, run.context.prepared.samples.values())])
        self._samples = samples_of(old.context.config, model, old.loader, limit, "test")
        graphs = {side: for_inference(run.context.prepared.graph) for side, run in new.items()}
        self.inputs = {side: [] for side in ("old", *new)}
        for batch in self._samples.batches:
            # Narrow the indices to every new model's tables first, so that all get the same.
            for other in graphs.values():
                batch = shared_inputs(batch, graph, other)[0]
            for side, other in ({"old": graph} | graphs).items():
                self.inputs[side].append(save_arrays(shared_inputs(batch, graph, other)[1], folder))

    @property
    def source(self) -> str | None:
        """Where the samples come from. None if they are random."""
        return self._samples.source

    def collect(self, session: BackendSession, side: str) -> None:
        """Store the outputs of this session's program, if its model takes the samples."""
        batches = self.inputs.get(side, [])
        if not self.source:
            batches = batches[: max(int(_RANDOM_MS / max(session.step_ms.values())), 1)]
        session.show_progress("running the samples")
        self._outputs[session] = [session.rpc().store_outputs(x, str(self.folder)) for x in batches]

    def paired(self, old: BackendSession, new: BackendSession) -> list[OutputPair]:
        """The outputs of two sessions, on the batches that both have run."""
        stored = zip(self._outputs.get(old, []), self._outputs.get(new, []), strict=False)
        pairs = []
        for number, indexes in enumerate(stored):
            before, after = (load_arrays(index, self.folder) for index in indexes)
            count = min(self._size, self._samples.count - number * self._size)
            mask = self._samples.batches[number].get("attention_mask")
            pairs.append(OutputPair(before, after, self._size, count, mask))
        return pairs
