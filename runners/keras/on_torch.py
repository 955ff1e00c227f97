"""Keras's steps on PyTorch, which it runs eagerly."""

from contextlib import ExitStack

import keras
import torch

from samegraph.config.settings import Target

from .steps import KerasRunner

_DEVICE_SCOPE = ExitStack()


def configure(target: Target) -> None:
    """Keep Keras on the device. By itself, it takes any GPU that it finds."""
    _DEVICE_SCOPE.close()
    _DEVICE_SCOPE.enter_context(keras.device(target.device))


class Steps(KerasRunner):
    def inference(self) -> None:
        with torch.no_grad():
            self.results = self.model(self.batch)

    def forward(self) -> None:
        self.results = self.model(self.batch)

    def backward(self) -> None:
        loss = self.update.scaled(self.results[self.loss_index])
        weights = [parameter.value for parameter in self.parameters]
        self.scaled_gradients = []  # so that their memory can be used again
        self.scaled_gradients = list(torch.autograd.grad(loss, weights, materialize_grads=True))

    def iteration(self) -> None:
        self.forward()
        self.backward()
        if self.update.is_needed:
            with torch.no_grad():
                self.update.apply(self.scaled_gradients)

    def synchronize(self) -> None:
        if self.target.device != "cpu":
            getattr(torch, self.target.device).synchronize()

    def allocator_peak(self) -> int | None:
        return int(torch.cuda.max_memory_allocated()) if self.target.device == "cuda" else None

    def reset_allocator_peak(self) -> None:
        if self.target.device == "cuda":
            torch.cuda.reset_peak_memory_stats()
