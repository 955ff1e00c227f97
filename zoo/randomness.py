"""Runs a module that trains without its randomness, so that two runs can be compared."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_DROPOUTS = (
    *(functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d),
    *(functional.alpha_dropout, functional.feature_alpha_dropout, torch.dropout),
)
# The position and the keyword of their dropout's ratio.
_WITH_DROPOUT = {
    functional.scaled_dot_product_attention: (4, "dropout_p"),
    functional.multi_head_attention_forward: (10, "dropout_p"),
    **dict.fromkeys((torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu), (5, "dropout")),
}
_NOISE = {
    **dict.fromkeys((torch.rand, torch.rand_like), torch.rand),
    **dict.fromkeys((torch.randn, torch.randn_like), torch.randn),
}


def argument(args: Any, kwargs: dict[str, Any], position: int, keyword: str, default: Any) -> Any:
    """A call's argument, whether it was given by position or by keyword."""
    return args[position] if position < len(args) else kwargs.get(keyword, default)


class WithoutDropout(TorchFunctionMode):
    """Turns off every kind of dropout, and makes other noise the same in any type and layout."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _DROPOUTS:
            return argument(args, kwargs, 0, "input", None)
        if func is torch.Tensor.bernoulli_:  # as in stochastic depth, which then divides by p
            return args[0].fill_(argument(args, kwargs, 1, "p", 0.5))
        if func in _WITH_DROPOUT:
            position, keyword = _WITH_DROPOUT[func]
            if position < len(args):
                args = (*args[:position], 0.0, *args[position + 1 :])
            else:
                kwargs = kwargs | {keyword: 0.0}
        made = func(*args, **kwargs)
        if func in _NOISE:
            generator = torch.Generator().manual_seed(made.numel())
            made.copy_(_NOISE[func](made.shape, generator=generator, dtype=torch.float32))
        return made


@contextmanager
def same_draws() -> Iterator[None]:
    """Run the block without dropout, and with every generator started from one seed."""
    for set_seed in (torch.manual_seed, np.random.seed, random.seed):
        set_seed(0)
    with WithoutDropout():
        yield
