"""Runs a pure function from weights, inputs and a random key to outputs and new buffers.

Each phase is one compiled program. The program's handles are the weights that the function takes.
"""

import os
from abc import abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from samegraph.backends.contracts import Program, Runner
from samegraph.config.optimizers import (
    ADADELTA_DECAY,
    ADAM_BETAS,
    EPSILON,
    MOMENTUM,
    RMSPROP_DECAY,
    STEPS_BEFORE_DOUBLING,
    Optimizer,
)
from samegraph.config.settings import Target
from samegraph.enums import Precision
from samegraph.errors import Unavailable, summary
from samegraph.graph.model import Arrays

from .pullback import CarriedPullback

GENERATOR = "runners.jax.generation"
PASSES = "runners.jax.passes"
PROFILER = "runners.jax.profiler"

Weights = dict[str, Array]
_BLAS = {"cpu": "XLA", "cuda": "cuBLAS", "mps": "MLX"}
# The fields of optax's state that hold each optimiser's moments.
_MOMENTS = {
    "adam": ("mu", "nu"),
    "rmsprop": ("nu",),
    "adadelta": ("e_g", "e_x"),
    **dict.fromkeys(("momentum", "nesterov"), ("trace",)),
}


def configure(target: Target) -> dict[str, Any]:
    apply_settings(target)
    try:
        jax.devices(target.device)
    except (RuntimeError, AssertionError) as error:
        problem = f"JAX {jax.__version__} cannot use {target.device} here ({summary(error)})"
        raise Unavailable(problem) from error
    return described(target)


def apply_settings(target: Target) -> None:
    os.environ["PJRT_NPROC"] = str(target.threads)  # XLA sizes its thread pools by it
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:  # JAX refuses the two together
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", "1.0")  # by itself it stops at 75%
    jax.config.update("jax_platforms", target.device)  # so there is no other to fall back to
    # Without it, int64 would quietly be int32. Every other tensor keeps the graph's type.
    jax.config.update("jax_enable_x64", True)
    # On another thread a step could not reuse the memory of the step before.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    jax.config.update("jax_enable_compilation_cache", False)  # it would hide the compile time
    bars_tf32 = target.device == "cuda" and target.precision == Precision.FP32
    jax.config.update("jax_default_matmul_precision", "highest" if bars_tf32 else None)


def described(target: Target) -> dict[str, Any]:
    return {"version": jax.__version__, "blas": _BLAS[target.device], "optax": optax.__version__}


def create(program: Program, target: Target) -> "JaxInferrer | JaxTrainer":
    return (JaxTrainer if program.graph.training else JaxInferrer)(program, target)


class JaxRunner(Runner):
    compiles = True
    biased_running_variance = True

    def __init__(self, program: Program, target: Target) -> None:
        super().__init__(program, target)
        self._inputs: list[Array] = []
        self._outputs: list[Array] = []
        self._awaited: Any = None

    def _put(self, tree: Any) -> Any:
        return jax.device_put(tree)

    def _fetched(self, array: Array) -> np.ndarray:
        return np.array(array)

    def _compiled(self, function: Callable[..., Any], *donated: int) -> Any:
        """Compile a function. The arguments at the `donated` positions are updated in place."""
        return jax.jit(function, donate_argnums=donated)

    def _first_key(self) -> Array:
        return jax.random.key(self.target.seed)

    def _state(self) -> Weights:
        return {}

    def _to_host(self, names: Iterable[str], arrays: Iterable[Array]) -> Arrays:
        return {name: self._fetched(array) for name, array in zip(names, arrays, strict=True)}

    def feed(self, inputs: Arrays) -> None:
        self._awaited = self._inputs = self._put([inputs[name] for name in self.graph.inputs])

    def synchronize(self) -> None:
        jax.block_until_ready(self._awaited)

    def outputs(self) -> Arrays:
        return self._to_host(self.graph.outputs, self._outputs)

    @abstractmethod
    def compiled_step(self) -> Any:
        """XLA's executable for inference, or for an iteration."""

    def allocator_peak(self) -> int | None:
        """The peak as XLA planned it. The allocator's own includes autotuning, and has no reset."""
        return planned_bytes(self.compiled_step()) if self.target.device == "cuda" else None


def planned_bytes(compiled: Any) -> int:
    sizes = compiled.memory_analysis()
    new_outputs = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return int(sizes.argument_size_in_bytes + sizes.temp_size_in_bytes + new_outputs)


class JaxInferrer(JaxRunner):
    def __init__(self, program: Program, target: Target) -> None:
        super().__init__(program, target)
        self._weights = self._put(program.handles)
        self._infer = self._compiled(
            lambda weights, inputs: program.native(weights, inputs, None)[0]
        )

    def inference(self) -> None:
        self._awaited = self._outputs = self._infer(self._weights, self._inputs)

    def compiled_step(self) -> Any:
        return self._infer.lower(self._weights, self._inputs).compile()


class _Running(NamedTuple):
    """What a forward pass changes."""

    buffers: Weights
    key: Array


class _Learnt(NamedTuple):
    """What an update changes."""

    parameters: Weights
    memory: Any
    loss_scale: Array
    finite_steps: Array


class JaxTrainer(JaxRunner):
    clips_gradients = True

    def __init__(self, program: Program, target: Target) -> None:
        super().__init__(program, target)
        self._loss_index = self.graph.outputs.index(self.graph.loss)
        self._dtype = self.graph.types[self.graph.outputs[self._loss_index]].dtype
        self._is_scaled = target.precision == Precision.FP16
        self._running = _Running({}, self._first_key())
        self._gradients: Weights = {}
        self._kept: list[Array] = []
        self._carried = CarriedPullback()
        self._first_memory = self._compiled(_optimizer(target.optimizer, 0).init)
        self._forward = self._compiled(self._forward_pass, 1)
        self._backward = self._compiled(self._backward_pass)
        self._iterate = self._compiled(self._step, 0, 1)

    def restart(self, weights: Arrays, learning_rate: float) -> None:
        parameters, buffers = (
            # Copies, since on the CPU JAX may use the array's own memory.
            self._put({name: np.array(weights[name], order="C") for name in names})
            for names in (self.graph.parameters, self.graph.buffers)
        )
        self._rate, scale = self._put([*np.array([learning_rate, self.loss_scale], self._dtype)])
        memory = self._first_memory(parameters)
        self._learnt = _Learnt(parameters, memory, scale, self._put(np.int32(0)))
        self._running = _Running(buffers, self._running.key)
        self._awaited = self._learnt, self._running

    def forward(self) -> None:
        self._awaited = self._kept = []  # or two passes' worth would be held at once
        self._awaited = self._outputs, self._running, self._kept = self._forward(
            self._learnt.parameters, self._running, self._inputs
        )

    def backward(self) -> None:
        self._awaited = self._gradients = {}
        self._awaited = self._gradients = self._backward(
            self._learnt.parameters, self._inputs, self._kept, self._learnt.loss_scale
        )
        self._kept = []

    def iteration(self) -> None:
        self._awaited = self._gradients = {}
        self._awaited = self._outputs, self._learnt, self._running, self._gradients = self._iterate(
            self._learnt, self._running, self._inputs, self._rate
        )

    def compiled_step(self) -> Any:
        return self._iterate.lower(self._learnt, self._running, self._inputs, self._rate).compile()

    def gradients(self) -> Arrays:
        return self._to_host(self._gradients, self._gradients.values())

    def _state(self) -> Weights:
        return self._learnt.parameters | self._running.buffers

    def state(self) -> Arrays:
        return self._to_host(state := self._state(), state.values())

    def set_learning_rate(self, rate: float) -> None:
        self._rate = self._put(np.array(rate, self._dtype))

    def moments(self) -> list[Arrays]:
        fields = _MOMENTS[self.target.optimizer.name]
        held = (optax.tree_utils.tree_get(self._learnt.memory, field) for field in fields)
        return [self._to_host(moment, moment.values()) for moment in held]

    def set_moments(self, moments: list[Arrays], steps: int) -> None:
        fields: dict[str, Any] = {
            field: {key: np.array(x, order="C") for key, x in moment.items()}
            for field, moment in zip(_MOMENTS[self.target.optimizer.name], moments, strict=True)
        }
        if self.target.optimizer.name == "adam":
            fields["count"] = np.int32(steps)
        memory = optax.tree_utils.tree_set(self._learnt.memory, **self._put(fields))
        self._learnt = self._learnt._replace(memory=memory)

    def _differentiable(self, parameters: Weights, running: _Running, inputs: list[Array]) -> Any:
        """The outputs, the new buffers and key, and the function from the loss to the gradients."""
        key, used = jax.random.split(running.key) if self._is_random else (running.key, None)

        def loss_of(parameters: Weights) -> tuple[Array, Any]:
            outputs, buffers = self.program.native(parameters | running.buffers, inputs, used)
            return outputs[self._loss_index].sum(), (outputs, _Running(buffers, key))

        _, pull_back, made = jax.vjp(loss_of, parameters, has_aux=True)
        return *made, pull_back

    @property
    def _is_random(self) -> bool:
        return bool(self.graph.nodes_of("Dropout"))

    def _forward_pass(self, parameters: Weights, running: _Running, inputs: list[Array]) -> Any:
        outputs, running, pull_back = self._differentiable(parameters, running, inputs)
        return outputs, running, self._carried.take_apart(pull_back, (parameters, inputs))

    def _backward_pass(
        self, parameters: Weights, inputs: list[Array], kept: list[Array], scale: Array
    ) -> Weights:
        return self._pulled_back(self._carried.put_together(kept, (parameters, inputs)), scale)

    def _pulled_back(self, pull_back: Any, scale: Array) -> Weights:
        if not self._is_scaled:
            return dict(pull_back(jnp.ones_like(scale))[0])
        return {name: gradient / scale for name, gradient in pull_back(scale)[0].items()}

    def _step(self, learnt: _Learnt, running: _Running, inputs: list[Array], rate: Array) -> Any:
        outputs, running, pull_back = self._differentiable(learnt.parameters, running, inputs)
        gradients = self._pulled_back(pull_back, learnt.loss_scale)
        if self.target.optimizer.name == "none":
            return outputs, learnt, running, gradients  # or XLA would drop the backward pass
        with jax.named_scope("update"):
            optimizer = _optimizer(self.target.optimizer, rate)
            changes, memory = optimizer.update(gradients, learnt.memory, learnt.parameters)
            parameters = optax.apply_updates(learnt.parameters, changes)
            updated = learnt._replace(parameters=parameters, memory=memory)
            if self._is_scaled:
                updated = _unless_overflowed(updated, learnt, gradients)
        return outputs, updated, running, {}


def _unless_overflowed(updated: _Learnt, before: _Learnt, gradients: Weights) -> _Learnt:
    """Dynamic loss scaling: an overflow skips the update and halves the scale."""
    is_finite = jnp.stack([jnp.isfinite(each).all() for each in gradients.values()]).all()
    is_due = before.finite_steps + 1 == STEPS_BEFORE_DOUBLING
    scale = before.loss_scale
    updated = updated._replace(
        loss_scale=jnp.where(is_due, 2 * scale, scale),
        finite_steps=(before.finite_steps + 1) % STEPS_BEFORE_DOUBLING,
    )
    skipped = before._replace(loss_scale=scale / 2, finite_steps=np.int32(0))
    return _Learnt(*jax.tree.map(lambda a, b: jnp.where(is_finite, a, b), updated, skipped))


def _optimizer(chosen: Optimizer, rate: Array | float) -> optax.GradientTransformation:
    clip = [optax.clip_by_global_norm(chosen.clip_norm)] if chosen.clip_norm else []
    match chosen.name:
        case "adam":
            rule = optax.adamw(rate, *ADAM_BETAS, EPSILON, weight_decay=chosen.weight_decay)
            return optax.chain(*clip, rule)
        case "rmsprop":
            rule = optax.rmsprop(rate, RMSPROP_DECAY, EPSILON, eps_in_sqrt=False)
        case "adadelta":
            rule = optax.chain(optax.scale_by_adadelta(ADADELTA_DECAY, EPSILON), optax.scale(-rate))
        case name:
            rule = optax.sgd(rate, MOMENTUM if chosen.slots else None, name == "nesterov")
    decay = [optax.add_decayed_weights(chosen.weight_decay)] if chosen.weight_decay else []
    return optax.chain(*clip, *decay, rule)
