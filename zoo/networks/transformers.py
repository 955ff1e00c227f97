"""BERT-base (arXiv 1810.04805) and the smallest GPT-2."""

import torch
from torch import nn
from torch.nn import functional

from samegraph.errors import BadModel
from samegraph.graph.shapes import Shape

_WIDTH, _HEADS, _LAYERS, _DROPOUT = 768, 12, 12, 0.1


class Attention(nn.Module):
    """Attention without dropout on its weights, which would rule out fused kernels."""

    def __init__(self) -> None:
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(_WIDTH, _WIDTH) for _ in range(4))

    def forward(self, x: torch.Tensor, seen: torch.Tensor | None) -> torch.Tensor:
        """Without a mask, each token sees those before it."""
        heads = (
            layer(x).unflatten(2, (_HEADS, -1)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        mixed = functional.scaled_dot_product_attention(*heads, seen, is_causal=seen is None)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, gelu: str, epsilon: float) -> None:
        super().__init__()
        self.attention, self.dropout = Attention(), nn.Dropout(_DROPOUT)
        wide = 4 * _WIDTH
        self.mlp = nn.Sequential(nn.Linear(_WIDTH, wide), nn.GELU(gelu), nn.Linear(wide, _WIDTH))
        self.norm1, self.norm2 = (nn.LayerNorm(_WIDTH, epsilon) for _ in range(2))


class BertBlock(Block):
    def forward(self, x: torch.Tensor, seen: torch.Tensor) -> torch.Tensor:
        x = self.norm1(x + self.dropout(self.attention(x, seen)))
        return self.norm2(x + self.dropout(self.mlp(x)))


class GptBlock(Block):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.dropout(self.attention(self.norm1(x), None))
        return x + self.dropout(self.mlp(self.norm2(x)))


def _positions(count: int, shape: Shape) -> nn.Embedding:
    if shape[0] > count:
        raise BadModel(f"it takes {count} tokens at most, not {shape[0]}")
    return nn.Embedding(count, _WIDTH)


class Bert(nn.Module):
    """BERT with a classifier on its pooled first token."""

    def __init__(self, shape: Shape, classes: int) -> None:
        super().__init__()
        self.words, self.segments = nn.Embedding(30_522, _WIDTH), nn.Embedding(2, _WIDTH)
        self.positions = _positions(512, shape)
        self.norm, self.dropout = nn.LayerNorm(_WIDTH, 1e-12), nn.Dropout(_DROPOUT)
        self.blocks = nn.ModuleList(BertBlock("none", 1e-12) for _ in range(_LAYERS))
        self.pooler, self.fc = nn.Linear(_WIDTH, _WIDTH), nn.Linear(_WIDTH, classes)

    def forward(
        self, tokens: torch.Tensor, mask: torch.Tensor, segments: torch.Tensor
    ) -> torch.Tensor:
        x = self.words(tokens) + self.segments(segments) + self.positions.weight[: tokens.shape[1]]
        x, seen = self.dropout(self.norm(x)), mask.bool()[:, None, None]
        for block in self.blocks:
            x = block(x, seen)
        return self.fc(self.dropout(self.pooler(x[:, 0]).tanh()))


class Gpt2(nn.Module):
    """Its classes are its vocabulary, and its last layer is tied to the embedding table."""

    def __init__(self, shape: Shape, classes: int) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(classes, _WIDTH), _positions(1024, shape)
        self.dropout = nn.Dropout(_DROPOUT)
        self.blocks = nn.Sequential(*(GptBlock("tanh", 1e-5) for _ in range(_LAYERS)))
        self.norm = nn.LayerNorm(_WIDTH)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.dropout(self.words(tokens) + self.positions.weight[: tokens.shape[1]])
        return functional.linear(self.norm(self.blocks(x)), self.words.weight)
