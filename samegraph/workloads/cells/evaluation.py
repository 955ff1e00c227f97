"""The cell of `evaluate`, and the evaluator that `train` also uses to measure test accuracy."""

import math
from contextlib import closing
from pathlib import Path

from samegraph.datasets.loader import Loader
from samegraph.enums import Mode, Status, Verdict
from samegraph.errors import Failure, Inconclusive, UsageError
from samegraph.execution.context import RunContext
from samegraph.execution.gpu_warnings import warn_of_other_gpu_processes
from samegraph.execution.session import BackendSession
from samegraph.graph.store import save_arrays
from samegraph.ipc.protocol import TRAINING_SERVICE, ArrayIndex
from samegraph.results.measures import Score
from samegraph.results.records import Row
from samegraph.run_config import BackendSpec
from samegraph.training.scoring import joined
from samegraph.workloads.cells.cell import Cell, PreparedRun


def start_verified(session: BackendSession) -> bool:
    """Start the session and run the parity gate. Returns whether it is ready for real data.

    A session with several replicas has a companion: an extra session with one replica alone. The
    companion is verified first, and then closed.
    """
    for each in session.with_companions:
        each.start()
        if check := each.pending_check():
            check()
        # A companion is only needed for its verdict here, so close it.
        if each is not session:
            each.close()
    # On a GPU the parity check closes the worker, so start another.
    if not (session.is_running or session.has_failed):
        session.start()
    if session.config.settings.num_warmup_batches:
        session.warm_up()
    return session.row.status == Status.OK


def failure_with(status: Status, reason: str | None) -> Failure:
    """An error that gives a row this status."""
    failure = Failure(reason)
    failure.status = status
    return failure


class Evaluator:
    """Scores weights on the test split, with a backend's inference program."""

    def __init__(self, context: RunContext, loader: Loader, backend: BackendSpec) -> None:
        self.session = BackendSession(context, backend, Mode.INFER, TRAINING_SERVICE)
        self._context, self._loader = context, loader
        splits = loader.dataset.splits
        self._split = "test" if "test" in splits else next(iter(splits))
        self.samples = min(loader.dataset.count(self._split), context.config.eval_samples or 2**62)

    def start_or_raise(self) -> None:
        """Start and verify the worker. A failure is raised, so that the training row records it."""
        if start_verified(self.session):
            return
        row = self.session.row
        if row.parity.verdict == Verdict.FAIL:
            raise Inconclusive(f"its accuracy cannot be trusted: in inference, {row.reason}")
        raise failure_with(row.status, f"in inference, {row.reason}")

    def test(self, weights: ArrayIndex, folder: Path) -> Score:
        """Score these stored weights, or the model's own if there are none.

        `weights` is the index that `save_arrays` returned for the arrays in `folder`.
        """
        session = self.session
        session.show_progress("testing")
        if weights:
            seconds = self._context.prepared.tracing_seconds
            session.training_rpc(seconds).load_weights(str(folder), weights)
        count = math.ceil(self.samples / self._loader.batch_spec.batch_size)
        scores: list[Score] = []
        done = 0
        service = session.training_rpc()
        with self._loader.streaming(service, self._split, range(count), self.samples):
            while done < count:
                batches, score = service.test(count - done)
                scores.append(score)
                done += batches
                self._context.progress.detail(f"batch {done:,} of {count:,}")
        return joined(scores)


class EvaluationCell(Cell):
    """Scores the same weights on one backend after another."""

    def __init__(self, run: PreparedRun, mode: Mode) -> None:
        assert run.loader is not None
        self._run, self._context, self._loader = run, run.context, run.loader
        config, prepared = run.context.config, run.context.prepared
        self._backends = config.backends_for(mode)
        self._sessions: list[BackendSession] = []
        self._start = run.loader.data.checkpoint
        """The checkpoint of `--checkpoint`, if any, whose weights replace the model's own."""
        if self._start and prepared.graph.stored_dtypes:
            raise UsageError(
                "--checkpoint cannot replace a quantised or half-precision file's weights"
            )
        if self._start:
            self._start.check_network(prepared.graph, config.model, prepared.weight_names)
        weights = self._start.weights(prepared.graph) if self._start else {}
        self._weights = save_arrays(weights, run.scratch / "start")
        warn_of_other_gpu_processes(run.context.results, config.devices)

    def run(self) -> None:
        for backend in self._backends:
            evaluator = Evaluator(self._context, self._loader, backend)
            self._sessions.append(evaluator.session)
            with closing(evaluator.session) as session, session.recording_failure():
                if start_verified(session):
                    session.row.test = evaluator.test(self._weights, self._run.scratch / "start")
                    session.row.test_accuracy = session.row.test.top1

    def rows(self) -> list[Row]:
        reported = []
        for row in (session.row for session in self._sessions):
            if row.status != Status.OK or row.test or (row.training and row.training.losses):
                # Empty rather than None, which would mark a row of `verify`.
                row.phases = {}
                reported.append(row)
        return reported
