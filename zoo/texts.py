"""Turns texts into a model's inputs, with a tokenizer in Hugging Face's format."""

from pathlib import Path

import numpy as np

from samegraph.graph.model import Arrays

_LONGEST = 512  # for a tokenizer that sets no limit


def tokenised(file: Path, texts: list[str], length: int) -> Arrays:
    """Tokenise the texts, and pad them to `length`, or to the longest if that is 0."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(file))
    padding = tokenizer.padding or {}
    pad_id = padding.get("pad_id", tokenizer.token_to_id("<pad>") or 0)
    tokenizer.enable_truncation(length or (tokenizer.truncation or {}).get("max_length", _LONGEST))
    side = padding.get("direction", "right")
    tokenizer.enable_padding(direction=side, pad_id=pad_id, length=length or None)
    encodings = tokenizer.encode_batch(texts)
    return {
        "input_ids": np.array([each.ids for each in encodings], np.int64),
        "attention_mask": np.array([each.attention_mask for each in encodings], np.int64),
        "token_type_ids": np.array([each.type_ids for each in encodings], np.int64),
    }
