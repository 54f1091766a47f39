"""The sizes that findings use, from a config of transformers' or its like."""

from typing import Any

from tfmem.capture.records import ModelFacts


def facts_of_config(config: Any, takes_sequences: bool = True) -> ModelFacts:
    def size(name: str) -> int | None:
        value = getattr(config, name, None)
        return value if isinstance(value, int) and value > 0 else None  # XLNet's -1 is no limit

    hidden, heads = size("hidden_size"), size("num_attention_heads")
    return ModelFacts(
        vocab_size=size("vocab_size"),
        hidden_size=hidden,
        embedding_size=size("embedding_size"),
        positions=size("max_position_embeddings"),
        head_size=size("d_kv")
        or size("head_dim")
        or (hidden // heads if hidden and heads else None),
        takes_sequences=takes_sequences,
        has_decoder=bool(getattr(config, "is_encoder_decoder", False)),
    )
