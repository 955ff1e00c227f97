"""Tests weights on a backend's inference program."""

import math
from pathlib import Path

from samegraph.config.run_config import BackendSpec
from samegraph.datasets.loader import Loader
from samegraph.errors import FAILURES, Inconclusive
from samegraph.execution.context import RunContext
from samegraph.execution.session import BackendSession
from samegraph.results.measures import Score
from samegraph.training.scoring import joined

SERVICE = "worker.training_service"


def admit(session: BackendSession) -> bool:
    """Start it, and tell whether it has passed the gate. Only then is its accuracy of any use."""
    for each in session.company:
        each.start()
        if check := each.pending_check():
            check()
        if each is not session:
            each.close()
    if not (session.is_running or session.has_failed):
        session.start()
    session.warm_up(is_needed=False)
    return session.row.status == "ok"


class Evaluator:
    def __init__(self, context: RunContext, loader: Loader, backend: BackendSpec) -> None:
        assert context.config.course is not None
        self.session = BackendSession(context, backend, "infer", SERVICE)
        self._context, self._loader = context, loader
        self._split = (
            "test" if "test" in loader.dataset.splits else next(iter(loader.dataset.splits))
        )
        self.samples = min(
            loader.dataset.count(self._split), context.config.course.eval_samples or 2**62
        )

    def require_admission(self) -> None:
        """For a training run, whose own row takes the blame."""
        if not admit(self.session):
            row = self.session.row
            if row.status in FAILURES and row.parity.verdict != "fail":
                raise FAILURES[row.status](f"in inference, {row.reason}")
            raise Inconclusive(f"its accuracy cannot be trusted: in inference, {row.reason}")

    def test(self, weights: dict[str, str], folder: Path) -> Score:
        """Without `weights`, those that the model has."""
        session, scores, done = self.session, [], 0
        count = math.ceil(self.samples / self._loader.feeding.batch_size)
        session.say("testing")
        if weights:
            seconds = self._context.prepared.tracing_seconds
            session.call("adopt", seconds, folder=str(folder), weights=weights)
        with self._loader.streaming(session.call, self._split, range(count), self.samples):
            while done < count:
                made = session.call("test", count=count - done)
                scores.append(Score(**made["score"]))
                done += made["batches"]
                self._context.progress.detail(f"batch {done:,} of {count:,}")
        return joined(scores)
