"""PyTorch's generation with a fault in its KV cache. In a worker this file is the runner."""

import os
from dataclasses import replace

from samegraph.backends.catalogue import BACKENDS
from samegraph.enums import Mode
from samegraph.plugins import load_plugin

GENERATOR = __file__
FAULTS = ("position", "stale", "mask", "swapped")


def configure(target):
    return load_plugin("runners.pytorch.runner").configure(target)


def create(first, *rest):
    """Serves both as the runner's `create` and as the generator's, which takes three arguments."""
    if len(rest) == 1:
        return load_plugin("runners.pytorch.runner").create(first, *rest)
    generator = load_plugin("runners.pytorch.generation").create(first, *rest)
    generator._module = _with_fault(generator._module, os.environ["PLANTED_FAULT"])
    return generator


def _with_fault(module, fault):
    def call(tokens, positions, key_count, attend, *rest):
        is_step = tokens.shape[1] == 1
        if fault == "position" and is_step:
            positions = positions + 1

        def faulty(layer, query, key, value, *others):
            # Only the last layer of the zoo's Llama has these faults, in the second step.
            if layer == 3 and is_step and key_count == 8:
                if fault == "swapped":
                    key, value = value, key
                if fault == "stale":
                    key = attend._tensors[2 * layer][:, :, key_count - 1 : key_count].clone()
                if fault == "mask":
                    attend._key_count -= 1
            return attend(layer, query, key, value, *others)

        return module(tokens, positions, key_count, faulty, *rest)

    return call


def with_cache_fault(fault):
    backend = BACKENDS["pytorch"]
    runner = backend.runners[Mode.INFER]
    variables = runner.framework.variables | {"PLANTED_FAULT": fault}
    runner = replace(
        runner, framework=replace(runner.framework, variables=variables), plugin=__file__
    )
    return replace(backend, runners={Mode.INFER: runner})
