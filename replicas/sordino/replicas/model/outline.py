"""The little that must be known of a model that another program runs."""

from pathlib import Path
from typing import Any, NamedTuple

from sordino.replicas.model.checkpoint import UnsupportedModelError, optional_json, read_eos_ids
from sordino.replicas.model.text import Vocabulary

_NO_LIMIT = 2**31  # then the pool's settings alone limit a request


class Outline(NamedTuple):
    context_tokens: int
    vocab_size: int
    eos_ids: frozenset[int]


def outline(folder: Path) -> Outline:
    """Read a model's context, vocabulary size and end tokens.

    Each size comes from config.json, or else the defaults for its type, or else the tokenizer's
    files.
    """
    if not (folder / "tokenizer.json").is_file():
        raise UnsupportedModelError(f"{folder} has no tokenizer.json")
    tokenizer = Vocabulary(folder / "tokenizer.json").tokenizer
    whole, settings = (
        optional_json(folder / f"{name}.json") for name in ("config", "tokenizer_config")
    )
    config = whole | (whole.get("text_config") or {})
    context_tokens = (
        _size(config, "max_position_embeddings", "n_positions")
        or _size(_defaults(config), "max_position_embeddings", "n_positions")
        or _size(settings, "model_max_length")
    )
    # Models pad their vocabulary, and a padding token can be sampled.
    vocab_size = _size(config, "vocab_size") or _size(_defaults(config), "vocab_size")
    vocab_size = vocab_size or max(tokenizer.get_vocab().values()) + 1
    eos_ids = read_eos_ids(folder, whole, config)
    return Outline(context_tokens or _NO_LIMIT, vocab_size, eos_ids)


def _defaults(config: dict[str, Any]) -> dict[str, Any]:
    from transformers import CONFIG_MAPPING  # late, since it takes seconds

    if (kind := str(config.get("model_type"))) not in CONFIG_MAPPING:
        return {}
    return dict(CONFIG_MAPPING[kind]().get_text_config().to_dict())


def _size(settings: dict[str, Any], *names: str) -> int:
    """Return the first of these settings that is a real size, or 0.

    A tokenizer with no limit states an enormous one.
    """
    sizes = (settings.get(name) for name in names)
    return next((size for size in sizes if type(size) is int and 0 < size < _NO_LIMIT), 0)
