"""Tiny transformers models with random weights. Workers import this file, and tests do not."""

import transformers


def t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 2}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=60, **sizes))


def mistral():
    """Its window is shorter than the tests' prompts."""
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "sliding_window": 4}
    config = transformers.MistralConfig(vocab_size=60, initializer_range=0.2, **sizes, **heads)
    return transformers.MistralForCausalLM(config)


def mixtral():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    return transformers.MixtralForCausalLM(
        transformers.MixtralConfig(vocab_size=60, **sizes, **heads)
    )


def bloom():
    config = transformers.BloomConfig(vocab_size=60, hidden_size=32, n_layer=1, n_head=2)
    return transformers.BloomForCausalLM(config)
