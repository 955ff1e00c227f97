"""A backend's worker that trains on the loader's batches, or is evaluated on them."""

import math
import time
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from samegraph.config.optimizers import TIMING_LEARNING_RATE
from samegraph.config.training import Schedule
from samegraph.errors import Inconclusive, Unsupported
from samegraph.graph.model import Array, Arrays
from samegraph.graph.store import load_arrays, save_arrays
from samegraph.ipc.protocol import ArrayIndex, TrainingService
from samegraph.ipc.replies import TrainReply
from samegraph.results.measures import Memory, Score
from samegraph.training.scoring import joined, scored
from samegraph.training.stream import Receiver
from samegraph.worker import memory_service
from samegraph.worker.backend_service import seldom_collecting
from samegraph.worker.timing.heap import keep_freed_memory
from samegraph.worker.timing.rss import peak_rss_bytes, reset_peak

_Batch = tuple[Array, Array, int]  # the samples, their labels, and the CRC-32 of both


class Service(memory_service.Service, TrainingService):
    """Implements `TrainingService`."""

    # Return to the parent after about this long, so that it can show progress and detect a hang.
    _seconds_per_call = 1.0

    def begin_training(
        self, folder: str, state: list[ArrayIndex], step: int, schedule: Schedule
    ) -> None:
        weights, *moments = state
        program = self._executable
        if program.runner.missing_iteration:
            raise Unsupported(program.runner.missing_iteration)
        self._schedule, self._step = schedule, step
        keep_freed_memory()
        self._peak_was_reset = reset_peak()
        self._rate = TIMING_LEARNING_RATE
        program.prepare(self._batch, self._graph.weights | load_arrays(weights, Path(folder)))
        if moments:
            program.set_moments([load_arrays(index, Path(folder)) for index in moments], step)
        program.runner.set_learning_rate(self._rate)  # now, as the first call may compile
        program.runner.reset_allocator_peak()
        self._peak = 0

    def load_weights(self, folder: str, weights: ArrayIndex) -> None:
        self._timed = None
        del self._runner
        given = load_arrays(weights, Path(folder))
        types = self._graph.types
        trained = {name: given[name].astype(types[name].dtype) for name in self._graph.state}
        graph = replace(self._graph, weights=self._graph.weights | trained)
        with seldom_collecting():
            # Drop the model's ONNX file, which still has the old weights.
            self._timed = self._builder.build(graph, replace(self._source, file=None))
            self._runner = self._timed.runner
            self._timed.prepare(self._batch)
            self._runner.inference()  # an untimed first call, which may compile

    def listen(self, pipes: list[str]) -> None:
        kind = self._graph.types[self._graph.inputs[0]]
        self._receivers = [Receiver(Path(pipe), kind) for pipe in pipes]
        keep_freed_memory()

    def train(self, count: int, crc: int) -> TrainReply:
        crc_before = crc
        losses: list[float] = []
        given, target = self._graph.inputs[0], self._graph.targets[0]
        shape = self._graph.types[target].shape

        def step(batches: list[_Batch]) -> None:
            if (rate := self._schedule.at(self._step)) != self._rate:
                self._runner.set_learning_rate(rate)
                self._rate = rate
            self._step += 1
            self._executable.feed_each(
                [{given: x, target: y.reshape(shape)} for x, y, _ in batches]
            )
            self._runner.iteration()

        def record(batches: list[_Batch], outputs: list[Arrays]) -> None:
            nonlocal crc
            crc = self._with_checksums(crc, [checksum for *_, checksum in batches])
            loss = sum(each[str(self._graph.loss)].item() for each in outputs) / len(outputs)
            losses.append(float(f"{loss:.7g}"))
            if not math.isfinite(loss):
                advice = "lower --learning-rate, or add --warmup-steps or --clip-norm"
                raise Inconclusive(f"the loss stopped being finite at step {self._step}; {advice}")

        score = self._run(count, step, record)[1]
        self._peak = max(self._peak, peak_rss_bytes())
        return TrainReply(score, losses, crc_before, crc)

    def _with_checksums(self, crc: int, checksums: Sequence[int]) -> int:
        """Extend the running checksum with one step's: one for each replica, so here only one."""
        return zlib.crc32(checksums[0].to_bytes(4), crc)

    def test(self, count: int) -> tuple[int, Score]:
        def step(batches: list[_Batch]) -> None:
            self._executable.feed({self._graph.inputs[0]: batches[0][0]})
            self._runner.inference()

        batches, score = self._run(count, step, lambda *_: None)
        if not math.isfinite(score.loss):
            raise Inconclusive("its outputs on the test samples are not finite")
        return batches, score

    def _run(
        self,
        count: int,
        step: Callable[[list[_Batch]], None],
        record: Callable[[list[_Batch], list[Arrays]], None],
    ) -> tuple[int, Score]:
        """Run `step` on up to `count` batches. Returns how many it took, and their score.

        Fetching and scoring the outputs counts neither as compute time nor as waiting for data.
        """
        scores = []
        deadline = time.perf_counter() + self._seconds_per_call
        clock = self._runner.clock
        for _ in range(count):
            asked = time.perf_counter()
            batches = [receiver.take() for receiver in self._receivers]
            waited = time.perf_counter() - asked
            began = clock()
            step(batches)
            self._runner.synchronize()
            seconds = (clock() - began) / 1e9
            outputs = self._executable.outputs_each()
            record(batches, outputs)
            logits = np.concatenate([each[self._graph.model_outputs[0]] for each in outputs])
            labels = np.concatenate([batch[1] for batch in batches])
            scores.append(scored(logits, labels, seconds, waited))
            if time.perf_counter() > deadline:
                break
        return len(scores), joined(scores)

    def save_state(self, folder: str, with_moments: bool) -> list[ArrayIndex]:
        groups = [self._executable.state(), *(self._executable.moments() if with_moments else ())]
        indexes = [save_arrays(group, Path(folder)) for group in groups]
        del groups
        reset_peak()  # so that the copies made here do not count as training memory
        return indexes

    def peak_memory(self) -> Memory:
        held = max(0, self._peak - self._idle) if self._peak_was_reset and self._peak else None
        on_gpu = self._runner.allocator_peak()
        return Memory(host_bytes=held, idle_bytes=self._idle, allocator_bytes=on_gpu)
