"""Shares among all tests what takes long to build and never changes afterwards."""

import hashlib
from functools import cache
from importlib import import_module

import typer.testing

from sordino.replicas.backends.upstream.retokenise import Retokeniser
from sordino.replicas.model.grammar import Grammars
from sordino.replicas.model.text import Vocabulary


def share_authorities(patch):
    """Have HTTP clients read the machine's certificate authorities once, and not once each."""
    for library in ("httpx", "httpx2"):  # the second is the OpenAI SDK's
        transport = import_module(f"{library}._transports.default")
        patch.setattr(transport, "create_ssl_context", cache(transport.create_ssl_context))


def share_commands(patch):
    """Have typer's test runner build a program's commands once, and not for each call."""
    patch.setattr(typer.testing, "_get_command", cache(typer.testing._get_command))


def share_tokenizers(patch):
    """Build each table of a tokenizer once, for all the files that have the same content."""

    def digest(tokenizer_file):
        try:
            return hashlib.sha256(tokenizer_file.read_bytes()).digest()
        except OSError:  # which the constructor reports in its own way
            return None

    def grammars_key(tokenizer_file, vocab_size, eos_ids):
        content = digest(tokenizer_file)
        return content and (content, vocab_size, frozenset(eos_ids))

    def retokeniser_key(vocabulary, end_id):
        is_shared = any(vocabulary.tokenizer is each["tokenizer"] for each in vocabularies.values())
        return (vocabulary.tokenizer, end_id) if is_shared else None

    tables = ["token_bytes", "ordinary_ids", "longest_token_bytes"]
    vocabularies = _build_once(patch, Vocabulary, digest, remembered=tables)
    _build_once(patch, Grammars, grammars_key)
    _build_once(patch, Retokeniser, retokeniser_key)


def _build_once(patch, kind, key_of, remembered=()):
    """Give objects with the same key the first one's attributes, and return those by key.

    `key_of` takes the constructor's arguments, and returns None for an object that shares nothing.
    The results of the `remembered` methods are shared too.
    """
    build, built = kind.__init__, {}

    def build_or_copy(self, *args, **named):
        key = key_of(*args, **named)
        if key in built:
            vars(self).update(built[key])
            return
        build(self, *args, **named)
        if key is not None:
            vars(self).update({name: cache(getattr(self, name)) for name in remembered})
            built[key] = dict(vars(self))

    patch.setattr(kind, "__init__", build_or_copy)
    return built
