"""Finds sizes for the free dimensions that a file's nodes accept, by trying."""

import itertools
import math
import re
import shlex
from collections.abc import Callable, Iterator

from samegraph.errors import UsageError
from samegraph.onnx_io.dimensions import size_by_name
from samegraph.onnx_io.from_onnx import TrialImport
from samegraph.onnx_io.inputs import Inputs

# The sizes that models of text, images and audio commonly take.
_COMMON_SIZES = (
    *(2, 3, 16, 28, 32, 48, 64, 80, 96, 112, 128, 160, 192, 224, 227, 256, 299, 320, 384),
    *(416, 512, 640, 768, 1024, 2048, 3000, 4096, 16_000),
)
_MAX_TRIALS = 200
# No guess may give an input more elements than this.
_LARGEST_INPUT = 2**24

Sizes = dict[str, int]


def fitting_inputs(
    first: Inputs, resolved: Callable[[Sizes], Inputs], tried: Callable[[Inputs], TrialImport]
) -> Inputs | None:
    """Change the guessed sizes of `first` until no node is invalid. None if no sizes are found.

    `resolved` gives the inputs for other guesses. Each step takes the change that lets the most
    nodes be read.
    """
    best, trial = first, tried(first)
    seen = [first.guesses]
    while trial.invalid:
        start = best
        for guesses in _changes(start, next(iter(trial.invalid.values()))):
            if guesses in seen or len(seen) > _MAX_TRIALS:
                continue
            seen.append(guesses)
            try:
                inputs = resolved(guesses)
                if max(kind.size for kind in inputs.types.values()) > _LARGEST_INPUT:
                    continue
                outcome = tried(inputs)
            except UsageError:  # the values that the user gave do not fit these sizes
                continue
            if not outcome.invalid:
                return inputs
            if outcome.nodes_read > trial.nodes_read:
                best, trial = inputs, outcome
        if best is start:
            return None
    return best


def _changes(inputs: Inputs, error: str) -> Iterator[Sizes]:
    """Yield other guesses, the likeliest first.

    The sizes that the error suggests come first, and then the common ones nearest to the present
    guess. A size of 1 comes last, since broadcasting lets it fit where another size was meant.
    """
    guesses = inputs.guesses
    mentioned = [int(x) for x in re.findall(r"\d+", error.rpartition("): ")[2]) if int(x) > 1]
    own = [dim for dim in guesses if dim not in inputs.batch_dimensions]
    # Dimensions of one size, such as a height and a width, are first changed together.
    groups = [[x for x in own if guesses[x] == guesses[dim]] for dim in own] + [[x] for x in own]
    batch = [dim for dim in guesses if dim in inputs.batch_dimensions]
    baked = re.search(r"--batch-size (\d+)$", error)
    if baked and batch:
        yield guesses | dict.fromkeys(batch, int(baked[1]))
    for group in groups:
        for size in (*mentioned, *_scaled(guesses[group[0]], len(group), mentioned)):
            yield guesses | dict.fromkeys(group, size)
    for group in groups:
        by_distance = sorted((abs(math.log(x / guesses[group[0]])), x) for x in _COMMON_SIZES)
        for _, size in by_distance:
            yield guesses | dict.fromkeys(group, size)
    for group in (batch, *groups):
        yield guesses | dict.fromkeys(group, 1)


def _scaled(size: int, axes: int, mentioned: list[int]) -> list[int]:
    """The sizes that turn one mentioned number into another, if it is a product over these axes."""
    pairs = itertools.permutations(mentioned, 2)
    scaled = (size * (wanted / found) ** (1 / axes) for found, wanted in pairs)
    return [round(x) for x in scaled if x > 1 and math.isclose(x, round(x))]


def with_guesses_named(error: str, inputs: Inputs) -> str:
    """Add to an error that the sizes of free dimensions were guesses, and how to set them."""
    guesses = {k: x for k, x in inputs.guesses.items() if k not in inputs.batch_dimensions}
    if not guesses or "--batch-size" in error:
        return error
    return (
        f"{error}. {_described(guesses)}, and no other size that was tried fits. {_flag(guesses)}"
    )


def guess_warnings(usual: Inputs, chosen: Inputs) -> list[str]:
    """Warn of the sizes that were found by trying, or whose dimension has no known name."""
    guesses = {
        dim: size
        for dim, size in chosen.guesses.items()
        if size != usual.guesses.get(dim)
        or not (dim in chosen.batch_dimensions or size_by_name(dim))
    }
    return [f"{_described(guesses)} that fits the model. {_flag(guesses)}"] if guesses else []


def _described(guesses: Sizes) -> str:
    sizes = ", ".join(f"{size} for {dim}" for dim, size in guesses.items())
    return f"The choice of {sizes} is a guess"


def _flag(guesses: Sizes) -> str:
    return f"To choose, add --shape {' '.join(shlex.quote(f'{dim}=N') for dim in guesses)}"
