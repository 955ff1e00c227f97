"""Records the eager module's kernels in CUDA graphs, and replays them.

Forward and backward have a graph each. The optimiser's step stays eager, as loss scaling needs.
"""

from collections.abc import Callable

import torch

from samegraph.backends.contracts import Program, Runner
from samegraph.config.settings import Target
from samegraph.errors import Unsupported, summary
from samegraph.graph.model import Arrays

from .runner import PyTorchRunner, host_tensor
from .runner import configure as configure

_WARM_UP_STEPS = 3  # cuDNN tunes and libraries allocate, which no recording may hold


def create(program: Program, target: Target) -> Runner:
    return CudaGraphRunner(program, target)


class CudaGraphRunner(PyTorchRunner):
    """A recording holds addresses, so inputs, outputs and gradients each keep their tensors."""

    def __init__(self, program: Program, target: Target) -> None:
        super().__init__(program, target)
        self._recordings: list[torch.cuda.CUDAGraph] = []
        self._gradients: list[torch.Tensor] = []

    def feed(self, inputs: Arrays) -> None:
        if not self._recordings:
            super().feed(inputs)
            return
        for tensor, name in zip(self._inputs, self.graph.inputs, strict=True):
            tensor.copy_(host_tensor(inputs[name]))

    def restart(self, weights: Arrays, learning_rate: float) -> None:
        super().restart(weights, learning_rate)
        for parameter, gradient in zip(self._parameters, self._gradients, strict=False):
            parameter.grad = gradient

    def forward(self) -> None:
        if not self._recordings:
            training = [super().forward, super().backward]
            self._record(training if self.graph.training else [super().inference])
        self._recordings[0].replay()

    inference = forward

    def backward(self) -> None:
        self._recordings[1].replay()

    def _record(self, phases: list[Callable[[], None]]) -> None:
        stream, pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        self._warm_up(phases, stream)
        recordings = [torch.cuda.CUDAGraph() for _ in phases]
        try:
            for phase, recording in zip(phases, recordings, strict=True):
                with torch.cuda.graph(recording, pool, stream):
                    phase()
        except torch.cuda.OutOfMemoryError:
            raise
        except RuntimeError as error:  # it has just run, so it must do what cannot be recorded
            cause = summary(error.__context__ or error)
            raise Unsupported(f"a CUDA graph cannot record it ({cause})") from error
        self._recordings = recordings
        self._gradients = [parameter.grad for parameter in self._parameters]

    def _warm_up(self, phases: list[Callable[[], None]], stream: torch.cuda.Stream) -> None:
        """Run a few steps on the stream, and leave the running statistics as they were."""
        buffers = [self.program.handles[name] for name in self.graph.buffers if self.graph.training]
        saved = [buffer.clone() for buffer in buffers]
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for phase in phases * _WARM_UP_STEPS:
                phase()
        torch.cuda.synchronize()
        for buffer, values in zip(buffers, saved, strict=True):
            buffer.copy_(values)
        self._outputs = ()
        self.program.native.zero_grad()
