"""What an adapter's tokenizer files are compared with. It needs no folder once it is made."""

import hashlib
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from sordino.app.protocol.errors import SetupError
from sordino.replicas.model.tokenizer_digest import digest_of, digest_of_file

_USED_TEMPLATES = "default", "tool_use"  # transformers picks no other unless it is asked to


@dataclass(frozen=True)
class BaseTokenizer:
    # These two as its file has it, and as transformers loads it and would save it again.
    vocabularies: tuple[str, ...]
    splittings: tuple[str, ...]
    added: dict[str, int] = field(repr=False)
    special_tokens: dict[str, str]  # by the names that templates use, such as eos_token
    templates_digest: str
    eos_ids: tuple[int, ...]
    vocab_size: int

    @classmethod
    def of(cls, folder: str, eos_ids: Collection[int], vocab_size: int) -> Self:
        from transformers import AutoTokenizer  # loads torch

        try:
            loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:
            raise SetupError(f"The model's tokenizer cannot be loaded: {error}") from None
        added = loaded.get_added_vocab()
        digests = (
            digest_of_file(str(Path(folder, "tokenizer.json")), added),
            digest_of(loaded.backend_tokenizer, added),
        )
        return cls(
            vocabularies=tuple(each["vocabulary"] for each in digests),
            splittings=tuple(each["splitting"] for each in digests),
            added=dict(sorted(added.items())),
            special_tokens={name: str(each) for name, each in loaded.special_tokens_map.items()},
            templates_digest=templates_digest(used_templates(loaded.chat_template)),
            eos_ids=tuple(eos_ids),
            vocab_size=vocab_size,
        )


def used_templates(given: str | Mapping[str, str] | None) -> dict[str, str]:
    """Return those of a tokenizer's chat templates that a request can reach, by name."""
    named = {"default": given} if isinstance(given, str) else given or {}
    return {name: named[name] for name in _USED_TEMPLATES if named.get(name)}


def templates_digest(templates: Mapping[str, str]) -> str:
    return hashlib.sha256(json.dumps(templates, sort_keys=True).encode()).hexdigest()
