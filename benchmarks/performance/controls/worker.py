"""A backend's worker that times whole steps alone, of the converted program or of a control."""

import gc
import time
from types import SimpleNamespace
from typing import Any, cast

from samegraph.backends.contracts import Runner
from samegraph.errors import Inconclusive
from samegraph.plugins import load_plugin
from samegraph.worker import backend_service
from samegraph.worker.timing.clock import phase_sequences, time_block
from samegraph.worker.timing.heap import keep_freed_memory


class Service(backend_service.Service):
    def _phase_sequences(self, runner: Runner) -> list[tuple[str, ...]]:
        return phase_sequences(runner)[-1:]

    def build_control(self, module: str, model: str) -> dict[str, Any]:
        graph, target = self._graph, self._builder.target
        batch = self._ref.batch(graph, target.seed)
        control = self._control = load_plugin(f"benchmarks.performance.controls.{module}").build(
            model, [batch[name] for name in graph.inputs], graph.training, target
        )
        phase = "iteration" if graph.training else "inference"
        steps = {phase: control.step, "synchronize": lambda: None}
        self._runner = cast(
            Runner, SimpleNamespace(**steps, clock=time.perf_counter_ns, batches_per_call=1)
        )
        control.step()
        gc.collect()
        keep_freed_memory()
        step_ms = time_block(self._runner, [phase], 200)[phase][-1]
        return {
            "parameters": control.parameters + control.absent_parameters,
            "flops": control.flops,
            "steps": [([phase], step_ms)],
        }

    def finish_control(self) -> None:
        if not self._control.is_finite():
            raise Inconclusive("the control's results are not finite, which alters speed")
