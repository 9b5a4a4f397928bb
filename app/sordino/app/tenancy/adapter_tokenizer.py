"""Reads the tokenizer that was saved beside an adapter. A tenant made it, so it is not trusted.

Its chat template and its end tokens are served. In all else it must be the model's own.
"""

import os
from pathlib import Path
from typing import Any

from sordino.app.tenancy.base_tokenizer import BaseTokenizer, templates_digest, used_templates
from sordino.app.tenancy.template_sandbox import ChatRenderer
from sordino.app.tenancy.template_steps import TooMuchWorkError
from sordino.metering.directory.entries import AdapterChat
from sordino.replicas.model.adapter import check_link
from sordino.replicas.model.checkpoint import UnsupportedModelError, read_json
from sordino.replicas.model.confined import ConfinedError, call_confined
from sordino.replicas.model.lora_config import AdapterError, shown
from sordino.replicas.model.tokenizer_digest import TokenizerDigest, digest_of_file

Json = dict[str, Any]

MOST_TEMPLATE_CHARACTERS = 2**16  # of one adapter's templates and their special tokens
_MOST_END_TOKENS = 16
_MOST_FILE_BYTES, _MOST_TOKENIZER_BYTES = 2**22, 2**27
_MOST_TOKENIZER_CPU_S = 30
_TEMPLATE_FILES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}
_TRIAL_WORDS = "SordinoTrial"


def read_chat(folder: str, base: BaseTokenizer) -> AdapterChat | None:
    """Return how the adapter's chats differ from its model's, or None if they do not."""
    try:
        return _read_chat(Path(folder), base)
    except UnsupportedModelError as error:
        raise AdapterError(str(error)) from None
    except OSError as error:
        raise AdapterError(f"cannot read {folder}: {error.strerror or error}") from None
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise AdapterError(f"its tokenizer's files cannot be read: {shown(error)}") from None


def _read_chat(folder: Path, base: BaseTokenizer) -> AdapterChat | None:
    config = _json(folder, "tokenizer_config.json")
    special_tokens = _special_tokens(folder, config, base)
    _check_same_tokens(folder, config, special_tokens.get("pad_token"), base)
    end_ids = _own_end_ids(folder, special_tokens.get("eos_token"), base)
    templates = _templates(folder, config)
    sources = "".join(templates.values())
    named = {name: text for name, text in special_tokens.items() if name in sources}
    is_the_models = templates_digest(templates) == base.templates_digest and named == {
        name: text for name, text in base.special_tokens.items() if name in sources
    }
    if is_the_models or not templates:
        return AdapterChat(end_ids=end_ids) if end_ids else None
    if len(sources) + sum(map(len, named.values())) > MOST_TEMPLATE_CHARACTERS:
        most = MOST_TEMPLATE_CHARACTERS
        raise AdapterError(f"its chat template has more than {most:,} characters")
    chat = AdapterChat(tuple(templates.items()), tuple(sorted(named.items())), end_ids)
    _check_renders(chat)
    return chat


def _special_tokens(folder: Path, config: Json, base: BaseTokenizer) -> dict[str, str]:
    """Return the model's named tokens, with the changes that the adapter's files make."""
    stated = _json(folder, "special_tokens_map.json") | config
    for name in ("extra_special_tokens", "model_specific_special_tokens"):
        if isinstance(config.get(name), dict):
            stated |= config[name]
    tokens = dict(base.special_tokens)
    for name, value in stated.items():
        text = value.get("content") if isinstance(value, dict) else value
        if text is None:
            tokens.pop(name, None)
        elif name.endswith("_token") and isinstance(text, str):
            tokens[name] = text
    return tokens


def _check_same_tokens(folder: Path, config: Json, pad: str | None, base: BaseTokenizer) -> None:
    """Refuse a tokenizer that gives other ids. A new token for padding is in no prompt."""
    listed = config.get("added_tokens_decoder") or {}
    added = {each["content"]: int(token_id) for token_id, each in listed.items()}
    added |= _json(folder, "added_tokens.json")
    digest = _tokenizer_digest(folder, base)
    if digest:
        if digest["vocabulary"] not in base.vocabularies:
            raise AdapterError("its tokenizer has another vocabulary than the model's")
        added |= digest["added"]
    for text, token_id in added.items():
        is_new_pad = text == pad and text not in base.added
        if base.added.get(text) != token_id and not is_new_pad:
            raise AdapterError(
                f"its tokenizer adds the token {shown(text)} as id {shown(token_id)}, and the "
                "model's does not"
            )
    if digest and digest["splitting"] not in base.splittings:
        raise AdapterError("its tokenizer splits text into other tokens than the model's does")


def _tokenizer_digest(folder: Path, base: BaseTokenizer) -> TokenizerDigest | None:
    if not (path := _file(folder, "tokenizer.json", _MOST_TOKENIZER_BYTES)):
        return None
    try:
        digest: TokenizerDigest = call_confined(
            digest_of_file, str(path), list(base.added), most_cpu_s=_MOST_TOKENIZER_CPU_S
        )
    except ConfinedError:
        raise AdapterError("its tokenizer.json is damaged, or takes too long to load") from None
    return digest


def _own_end_ids(folder: Path, eos: str | None, base: BaseTokenizer) -> tuple[int, ...]:
    stated = _json(folder, "generation_config.json").get("eos_token_id")
    ids = [] if stated is None else stated if isinstance(stated, list) else [stated]
    if eos and eos != base.special_tokens.get("eos_token"):
        if eos not in base.added:
            raise AdapterError(f"its eos_token, {shown(eos)}, is not among the model's tokens")
        ids.append(base.added[eos])
    if not all(type(each) is int and 0 <= each < base.vocab_size for each in ids):
        raise AdapterError("its eos_token_id names a token that the model lacks")
    if len(own := set(ids) - set(base.eos_ids)) > _MOST_END_TOKENS:
        raise AdapterError(f"it has more than {_MOST_END_TOKENS} end tokens")
    return tuple(sorted(own))


def _templates(folder: Path, config: Json) -> dict[str, str]:
    """Look where transformers does: in files of their own, and then in the older JSON files."""
    given: Any = {
        name: path.read_text(encoding="utf-8")
        for name, file_name in _TEMPLATE_FILES.items()
        if (path := _file(folder, file_name))
    }
    given = given or config.get("chat_template")
    given = given or _json(folder, "chat_template.json").get("chat_template")
    if isinstance(given, list):
        given = {each["name"]: each["template"] for each in given}
    templates = used_templates(given)
    if given and "default" not in templates:
        raise AdapterError("none of its chat templates is the default one")
    return templates


def _check_renders(chat: AdapterChat) -> None:
    renderer = ChatRenderer(chat)
    user, system = {"role": "user", "content": _TRIAL_WORDS}, {"role": "system", "content": "Hi"}
    in_parts = user | {"content": [{"type": "text", "text": _TRIAL_WORDS}]}
    chats: list[list[Json]] = [[in_parts], [system, user], [user]]
    for messages in chats:
        try:
            if _TRIAL_WORDS in renderer.apply_chat_template(messages, add_generation_prompt=True):
                return
            problem = "leaves out a user's message"
        except TooMuchWorkError:
            problem = "passes its limits on work in a chat of one message"
        except Exception as error:
            problem = f"fails on a chat of one message: {shown(error)}"
    raise AdapterError(f"its chat template {problem}")


def _json(folder: Path, name: str) -> Json:
    return read_json(path) if (path := _file(folder, name)) else {}


def _file(folder: Path, name: str, most_bytes: int = _MOST_FILE_BYTES) -> Path | None:
    """Return the path of a file that is safe to read, or None if the folder has no such name."""
    if not os.path.lexists(path := folder / name):
        return None
    if not path.is_file():
        raise AdapterError(f"its {name} is no file")
    check_link(folder, name)
    if path.stat().st_size > most_bytes:
        raise AdapterError(f"{name} has more than {most_bytes:,} bytes")
    return path
