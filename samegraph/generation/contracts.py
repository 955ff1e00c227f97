"""The interfaces of generation: the zoo provides `DecoderModule`, and a runner a `Generator`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from samegraph.backends.executable import ProgramBuilder
from samegraph.generation.decoder import Decoder
from samegraph.graph.model import Array


class Attend(Protocol):
    """Adds one layer's new keys and values to its cache, and computes causal attention over that.

    The tensors, and the result, have the axes (batch, heads, tokens, head size).
    """

    def __call__(
        self, layer: int, query: Any, key: Any, value: Any, scale: float, bias: Any, window: int, /
    ) -> Any:
        """`bias` is added to the scores, or is None. A `window` above 0 limits the keys seen."""


class DecoderModule(Protocol):
    """A PyTorch language model that leaves its cache to the caller."""

    network: Any

    def __call__(
        self,
        tokens: Any,
        positions: Any,
        key_count: int,
        attend: Attend,
        logits_to_keep: Any,
        source: Any = None,
        encoded: Sequence[Any] = (),
    ) -> tuple[Any, list[Any]]:
        """Compute the logits at the indices `logits_to_keep`. Also returns `encoded`.

        `key_count` is how many of the cache's entries `attend` will read. With an encoder, give
        either its input, `source`, or the keys and values that an earlier call has `encoded`.
        """


class Generator(ABC):
    """A decoder on a device, with its KV cache.

    Both phases return each sample's most likely next token, on the host, as a user's loop needs it.
    """

    compiles = False
    """Whether first calls run a compiler, whose time is then reported."""
    uses_fixed_graphs = False
    """Whether it runs the decoder's `fixed_prefill` and `fixed_step`."""
    caveat: str | None = None
    """What a reader of its times must know."""
    cpu_operators: Sequence[str] = ()
    """The operators that it ran on the CPU, though the device is a GPU."""

    @abstractmethod
    def prefill(self, prompt: Array, source: Array | None) -> Array:
        """Start a new sequence: run any encoder on `source`, and the decoder on the prompt."""

    @abstractmethod
    def step(self, tokens: Array, position: int) -> Array:
        """Run the decoder on one token of each sample, which `position` tokens precede."""

    @abstractmethod
    def logits(self) -> Array:
        """A copy of the last call's logits for the next token, as (batch, vocabulary)."""

    def weight_types(self) -> list[str] | None:
        """As `Runner.weight_types`, for a quantised or half-precision file."""
        return None

    def allocator_peak(self) -> int | None:
        """The most bytes that its tensors have taken on a GPU, if the framework counts them."""
        return None


LoadModule = Callable[[], DecoderModule]


class GeneratorModule(Protocol):
    """The plug-in that a runner's `RunnerSpec.generator` names."""

    def create(
        self, builder: ProgramBuilder, decoder: Decoder, load_module: LoadModule | None
    ) -> Generator:
        """Put the decoder on the builder's device. `load_module` is None for an ONNX file."""
