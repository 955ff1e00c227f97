"""A backend's worker that learns from the loader's batches, or is tested on them."""

import math
import time
import zlib
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from samegraph.errors import Inconclusive, Unsupported
from samegraph.executable import Executable
from samegraph.graph.model import Array, Arrays
from samegraph.graph.store import load_arrays, save_arrays
from samegraph.measures import Memory, Score
from samegraph.measuring.heap import keep_freed_memory
from samegraph.measuring.resident import peak_resident_bytes, reset_peak
from samegraph.optimizers import TIMING_LEARNING_RATE
from samegraph.training.course import Schedule
from samegraph.training.scoring import joined, scored
from samegraph.training.stream import Receiver
from samegraph.workers import memory_service
from samegraph.workers.backend_service import seldom_collecting

_Index = dict[str, str]
_SECONDS_PER_CALL = 1.0  # so that the parent can show progress, and tell work from a hang


class Service(memory_service.Service):
    """After `build` comes `begin` or `adopt`, and then `listen` before each run of batches."""

    @property
    def _program(self) -> Executable:
        assert self._timed is not None
        return self._timed

    def begin(
        self, folder: str, weights: _Index, moments: list[_Index], step: int, schedule: Any
    ) -> None:
        program, place = self._program, Path(folder)
        if program.runner.missing_iteration:
            raise Unsupported(program.runner.missing_iteration)
        self._schedule, self._step = Schedule(**schedule), step
        keep_freed_memory()
        self._is_afresh, self._rate = reset_peak(), TIMING_LEARNING_RATE
        program.prepare(self._batch, self._graph.weights | load_arrays(weights, place))
        if moments:
            program.set_moments([load_arrays(index, place) for index in moments], step)
        program.runner.set_learning_rate(self._rate)  # which may compile
        program.runner.reset_allocator_peak()
        self._peak = 0

    def adopt(self, folder: str, weights: _Index) -> None:
        """An inference program's weights are frozen, so these take a new one."""
        self._timed = None
        del self._runner
        given = load_arrays(weights, Path(folder))
        trained = {
            name: given[name].astype(self._graph.types[name].dtype) for name in self._graph.state
        }
        graph = replace(self._graph, weights=self._graph.weights | trained)
        with seldom_collecting():
            self._timed = self._builder.build(graph, replace(self._source, file=None))
            self._runner = self._timed.runner
            self._timed.prepare(self._batch)
            self._runner.inference()

    def listen(self, pipe: str) -> None:
        self._receiver = Receiver(Path(pipe), self._graph.types[self._graph.inputs[0]])
        keep_freed_memory()

    def learn(self, count: int, crc: int) -> dict[str, Any]:
        """Take up to `count` steps."""
        losses: list[float] = []

        def step(samples: Array, labels: Array, checksum: int) -> None:
            nonlocal crc
            crc = zlib.crc32(checksum.to_bytes(4), crc)
            if (rate := self._schedule.at(self._step)) != self._rate:
                self._runner.set_learning_rate(rate)
            self._rate, self._step, target = rate, self._step + 1, self._graph.targets[0]
            shaped = labels.reshape(self._graph.types[target].shape)
            self._program.feed({self._graph.inputs[0]: samples, target: shaped})
            self._runner.iteration()

        def look(outputs: Arrays) -> None:
            losses.append(float(f"{outputs[str(self._graph.loss)].item():.7g}"))
            if not math.isfinite(losses[-1]):
                advice = "lower --learning-rate, or add --warmup-steps or --clip-norm"
                raise Inconclusive(f"the loss stopped being finite at step {self._step}; {advice}")

        score = self._run(count, step, look)[1]
        self._peak = max(self._peak, peak_resident_bytes())
        return {"score": asdict(score), "losses": losses, "crc": crc}

    def test(self, count: int) -> dict[str, Any]:
        """On up to `count` batches."""

        def step(samples: Array, *_: Any) -> None:
            self._program.feed({self._graph.inputs[0]: samples})
            self._runner.inference()

        batches, score = self._run(count, step, lambda _: None)
        if not math.isfinite(score.loss):
            raise Inconclusive("its outputs on the test samples are not finite")
        return {"score": asdict(score), "batches": batches}

    def _run(
        self, count: int, step: Callable[[Array, Array, int], None], look: Callable[[Arrays], None]
    ) -> tuple[int, Score]:
        """Fetching and scoring the outputs is our own work, and lies outside both clocks."""
        scores, deadline = [], time.perf_counter() + _SECONDS_PER_CALL
        for _ in range(count):
            asked = time.perf_counter()
            batch = self._receiver.take()
            served = time.perf_counter()
            step(*batch)
            self._runner.synchronize()
            done = time.perf_counter()
            look(outputs := self._program.outputs())
            logits = outputs[self._graph.model_outputs[0]]
            scores.append(scored(logits, batch[1], done - served, served - asked))
            if done > deadline:
                break
        return len(scores), joined(scores)

    def dump(self, folder: str, with_moments: bool) -> list[_Index]:
        """The weights, and then the optimiser's moments. These copies stay out of the peak."""
        groups = [self._program.state(), *(self._program.moments() if with_moments else ())]
        indexes = [save_arrays(group, Path(folder)) for group in groups]
        del groups
        reset_peak()
        return indexes

    def peak_memory(self) -> dict[str, Any]:
        held = max(0, self._peak - self._idle) if self._is_afresh and self._peak else None
        on_card = self._runner.allocator_peak()
        return asdict(Memory(host_bytes=held, idle_bytes=self._idle, allocator_bytes=on_card))
