"""A decoder in the style of Llama (arXiv 2307.09288), with grouped-query attention."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from samegraph.generation.contracts import Attend
from samegraph.graph.shapes import Shape

_WIDTH, _HIDDEN, _LAYERS = 256, 688, 4
_HEADS, _KEY_HEADS, _HEAD_SIZE = 8, 2, 32
_ROTARY_BASE, _EPSILON = 10_000.0, 1e-5


class RmsNorm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(_WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        return self.weight * (x / (x.pow(2).mean(-1, keepdim=True) + _EPSILON).sqrt())


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=3)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], 3)


def _uncached_attention(
    layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, *_: Any
) -> Tensor:
    key, value = (x.repeat_interleave(_HEADS // _KEY_HEADS, 1) for x in (key, value))
    return functional.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale)


class Block(nn.Module):
    def __init__(self, index: int) -> None:
        super().__init__()
        self.index, self.norm1, self.norm2 = index, RmsNorm(), RmsNorm()
        self.query, self.key, self.value = (
            nn.Linear(_WIDTH, heads * _HEAD_SIZE, bias=False)
            for heads in (_HEADS, _KEY_HEADS, _KEY_HEADS)
        )
        self.out = nn.Linear(_HEADS * _HEAD_SIZE, _WIDTH, bias=False)
        self.gate, self.up = (nn.Linear(_WIDTH, _HIDDEN, bias=False) for _ in range(2))
        self.down = nn.Linear(_HIDDEN, _WIDTH, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, attend: Attend) -> Tensor:
        normed = self.norm1(x)
        query, key, value = (
            layer(normed).unflatten(2, (-1, _HEAD_SIZE)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        query, key = _rotated(query, cos, sin), _rotated(key, cos, sin)
        mixed = attend(self.index, query, key, value, _HEAD_SIZE**-0.5, None, 0)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        normed = self.norm2(x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


class Llama(nn.Module):
    """Its classes are its vocabulary."""

    def __init__(self, shape: Shape, classes: int) -> None:
        super().__init__()
        self.words = nn.Embedding(classes, _WIDTH)
        self.blocks = nn.ModuleList(map(Block, range(_LAYERS)))
        self.norm, self.fc = RmsNorm(), nn.Linear(_WIDTH, classes, bias=False)

    def adjust_weights(self) -> None:
        """Centre the seeded scales of the norms on 1."""
        for layer in self.modules():
            if isinstance(layer, RmsNorm):
                layer.weight += 1

    def forward(self, tokens: Tensor) -> Tensor:
        positions = torch.arange(tokens.shape[1], device=tokens.device)[None]
        return self.fc(self.hidden_states(tokens, positions, _uncached_attention))

    def hidden_states(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """What the last layer turns into logits."""
        x = self.words(tokens)
        features = torch.arange(0, _HEAD_SIZE, 2, device=x.device).to(x.dtype)
        angles = positions[:, None, :, None].to(x.dtype) / _ROTARY_BASE ** (features / _HEAD_SIZE)
        cos, sin = angles.cos(), angles.sin()
        for block in self.blocks:
            x = block(x, cos, sin, attend)
        return self.norm(x)


class LlamaDecoder:
    """Implements `DecoderModule`."""

    def __init__(self, network: Llama) -> None:
        self.network = network

    def __call__(
        self,
        tokens: Tensor,
        positions: Tensor,
        key_count: int,
        attend: Attend,
        logits_to_keep: Tensor,
        source: Tensor | None = None,
        encoded: Sequence[Tensor] = (),
    ) -> tuple[Tensor, list[Tensor]]:
        states = self.network.hidden_states(tokens, positions, attend)
        return self.network.fc(states.index_select(1, logits_to_keep)), []
