"""The options of `generate`."""

from samegraph.config.flag_values import whole_number
from samegraph.config.option_groups import OptionGroup, option

DEFAULT_PROMPT_TOKENS, DEFAULT_NEW_TOKENS = 128, 64
_valid_count = whole_number(1, 2**20)


class GenerationOptions(OptionGroup):
    """The lengths of the prompt and of what follows it. Lists make a sweep."""

    title = "model"
    prompt_tokens: tuple[int, ...] = option(
        "the prompt's length, and so the depth of the cache at the first step; a list runs each"
        f" (default: {DEFAULT_PROMPT_TOKENS}; speech: 4)",
        "N",
        (),
        _valid_count,
    )
    new_tokens: tuple[int, ...] = option(
        f"decode steps after the prompt; a list runs each (default: {DEFAULT_NEW_TOKENS})",
        "N",
        (),
        _valid_count,
    )
