"""Turns a request's text into token ids, and its schemas into a grammar."""

import contextlib
import copy
import re
import secrets
from collections.abc import Collection, Sequence
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, Self

from tokenizers import AddedToken, Tokenizer
from tokenizers.models import BPE, Unigram

from sordino.app.inputs.embedding_inputs import EncodedInputs, InputEncoder
from sordino.app.inputs.prefixes import common_length
from sordino.app.inputs.structured_output import StructuredOutput
from sordino.app.inputs.tenant_executor import TenantExecutor
from sordino.app.inputs.token_options import check_token_options
from sordino.app.protocol.errors import ApiError, SetupError, context_exceeded, invalid
from sordino.app.protocol.request import EmbedRequest, Message, Request
from sordino.replicas.model.embedder import Embedder
from sordino.replicas.model.grammar import Grammars
from sordino.replicas.model.text import Vocabulary

_PROMPT_END_TOKENS = 48  # more than a template adds after the last message
_USUAL_CHARACTERS_A_TOKEN = 6
_SLICE, _TINY = 8192, 256  # characters


class PromptEncoder:
    def __init__(
        self,
        model_dir: str,
        vocab_size: int,
        eos_ids: Collection[int] = (),
        embedder: Embedder | None = None,
    ) -> None:
        # Imported here because they load torch, which the command line does not need.
        from transformers import AutoTokenizer

        from sordino.app.tenancy.template_renderer import renderer_of_model

        try:
            loaded = AutoTokenizer.from_pretrained(model_dir, trust_remote_code=False)
            serialised = loaded.backend_tokenizer.to_str()
        except Exception as error:
            raise SetupError(f"The model's tokenizer cannot be loaded: {error}") from None
        self._vocab_size, tokenizer_file = vocab_size, Path(model_dir, "tokenizer.json")
        self.vocabulary = Vocabulary(tokenizer_file)
        self.longest_token_bytes = self.vocabulary.longest_token_bytes()
        self._tokenizer, self._bos_id = _private_tokenizer(serialised), loaded.bos_token_id
        self._inputs = InputEncoder(self._tokenizer, embedder, vocab_size) if embedder else None
        self._executor = TenantExecutor("tokenise")
        self._controls = _Controls(serialised)
        self._grammars = None if embedder else Grammars.of(tokenizer_file, vocab_size, eos_ids)
        self._eos_ids = tuple(eos_ids)
        self._learn(renderer_of_model(loaded))

    def with_template(self, renderer: Any, end_ids: Collection[int]) -> Self:
        """Return an encoder for the same tokens and another chat template, such as an adapter's.

        `renderer` is a `TemplateRenderer`. `end_ids` end an answer, as the model's own do.
        """
        encoder = copy.copy(self)
        encoder._eos_ids = (*self._eos_ids, *end_ids)
        encoder._learn(renderer)
        return encoder

    def _learn(self, renderer: Any) -> None:
        # Imported here because they load torch, which the command line does not need.
        from sordino.app.inputs.chat_format import ChatFormat
        from sordino.app.inputs.chat_template import ChatTemplate

        self._template = ChatTemplate(renderer)
        ends = {each: end for each in self._eos_ids if (end := self._tokenizer.id_to_token(each))}
        self._format = ChatFormat(
            self._template, self._controls.ids, ends, renderer.response_template
        )

    async def encode(self, request: Request, party: str, context_tokens: int) -> list[int]:
        def encode() -> list[int]:
            check_token_options(request, self._vocab_size, self.vocabulary.special_ids)
            self._refuse_if_hopeless(request, context_tokens)
            return self._encode(request)

        if request.prompt and len(request.prompt) <= _TINY:
            return encode()  # which takes less than handing it to a thread
        return await self._executor.run(party, encode)

    async def encode_inputs(
        self, request: EmbedRequest, party: str, most_tokens: int
    ) -> EncodedInputs:
        if self._inputs is None:
            raise invalid("model", "that one cannot embed text")
        return await self._executor.run(party, partial(self._inputs.encode, request, most_tokens))

    async def structure(
        self, request: Request, prompt: Sequence[int], party: str, takes_grammars: bool
    ) -> StructuredOutput:
        """Work out how the answer is constrained and read, on an engine with grammars or not."""
        work = partial(self._structure, request, prompt, takes_grammars)
        return await self._executor.run(party, work) if request.is_structured else work()

    def public_forms(self, text: str) -> list[list[int]]:
        """Return the first ids of a raw prompt with this text, and of a chat that it instructs."""
        forms = [self._encode(Request(prompt=text))]
        with contextlib.suppress(ApiError):  # the model has no chats, or no system messages
            system = Message(role="system", content=text)
            one, other = (
                self._encode(Request(messages=[system, Message(role="user", content=word)]))
                for word in "a1"
            )
            forms.append(one[: common_length(one, other)])
        return forms

    def _structure(
        self, request: Request, prompt: Sequence[int], takes_grammars: bool
    ) -> StructuredOutput:
        spelled_end = ""
        if request.messages is not None:
            last_ids = list(prompt[-_PROMPT_END_TOKENS:])
            spelled_end = self._tokenizer.decode(last_ids, skip_special_tokens=False)
        return self._format.structure(
            request,
            spelled_end,
            grammars=self._grammars,
            takes_grammars=takes_grammars,
            encode=partial(_ids, self._tokenizer),
        )

    def _refuse_if_hopeless(self, request: Request, context_tokens: int) -> None:
        """Refuse text far longer than the context, without tokenising all of it for no charge."""
        text = "".join(request.texts)
        if len(text) <= context_tokens * _USUAL_CHARACTERS_A_TOKEN:
            return
        slices = (text[at : at + _SLICE] for at in range(0, len(text), _SLICE))
        counts = accumulate(len(_ids(self._tokenizer, each)) for each in slices)
        # Twice, since cutting the text can add tokens.
        if any(count > 2 * context_tokens for count in counts):
            problem = "is far longer than the context"
            raise context_exceeded(request.text_field, problem, context_tokens)

    def _encode(self, request: Request) -> list[int]:
        if request.prompt_token_ids:
            ids = request.prompt_token_ids
        elif request.messages is None:
            with_bos = request.add_special_tokens is not False
            ids = _ids(self._tokenizer, request.prompt or "", with_bos)
            if request.add_special_tokens is None and ids[:2] == [self._bos_id] * 2:
                ids = ids[1:]  # the prompt has its own
        else:
            ids = self._encode_chat(request)
        if not ids:
            raise invalid(request.text_field, "has no tokens")
        if max(ids) >= self._vocab_size:
            problem = "holds a token that the model has no embedding for"
            raise invalid(request.text_field, problem)
        return ids

    def _encode_chat(self, request: Request) -> list[int]:
        has_calls = any(each.tool_calls or each.role == "tool" for each in request.messages or ())
        if (request.tools or has_calls) and self._template.source and not self._format.has_calls:
            field = "tools" if request.tools else "messages"
            raise invalid(
                field, "this model's chat template has no tool calls that Sordino can read"
            )
        rendered = self._template.render(request, self._controls.escaped)
        return self._controls.encode(rendered) or _ids(self._tokenizer, rendered)


class _Controls:
    """Keeps a control token typed in a message as text, so that it cannot close or open a turn."""

    def __init__(self, serialised: str) -> None:
        self._tokenizer, self._secret = _private_tokenizer(serialised), secrets.token_hex(16)
        special = {n: t for n, t in self._tokenizer.get_added_tokens_decoder().items() if t.special}
        self.ids = {token.content: token_id for token_id, token in special.items()}
        controls = "|".join(map(re.escape, sorted(self.ids, key=len, reverse=True))) or "(?!)"
        self._control = re.compile(controls)
        self._start = re.compile(f"(?={controls})(.)", re.DOTALL)
        # This tokenizer knows the template's own by secret names, which treat spaces as they do.
        self._tokenizer.encode_special_tokens = True
        aliases = {
            token_id: AddedToken(
                self._alias(t.content), lstrip=t.lstrip, rstrip=t.rstrip, normalized=t.normalized
            )
            for token_id, t in special.items()
        }
        self._tokenizer.add_tokens(list(aliases.values()))
        self._real_ids = {self._tokenizer.token_to_id(t.content): n for n, t in aliases.items()}

    def escaped(self, value: Any) -> Any:
        """Return the value with each control token in its strings broken up."""
        if isinstance(value, dict):
            return {self.escaped(name): self.escaped(each) for name, each in value.items()}
        if isinstance(value, list):
            return [self.escaped(each) for each in value]
        return self._start.sub(rf"\g<1>{self._secret}x", value) if isinstance(value, str) else value

    def encode(self, rendered: str) -> list[int] | None:
        """Return the ids of a prompt that holds escaped text, or None if it holds none."""
        if self._secret not in rendered:
            return None
        text = self._control.sub(lambda found: self._alias(found[0]), rendered)
        ids = _ids(self._tokenizer, text.replace(f"{self._secret}x", ""))
        return [self._real_ids.get(each, each) for each in ids]

    def _alias(self, control: str) -> str:
        return f"{self._secret}y{self.ids[control]}y"


def _private_tokenizer(serialised: str) -> Tokenizer:
    tokenizer = Tokenizer.from_str(serialised)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    # BPE and Unigram remember words, so one tenant's rare word would be quicker for the next.
    if isinstance(tokenizer.model, BPE | Unigram):
        tokenizer.model._resize_cache(0)
    return tokenizer


def _ids(tokenizer: Tokenizer, text: str, with_bos: bool = False) -> list[int]:
    # The batch call is the one that lets go of the GIL.
    return list(tokenizer.encode_batch_fast([text], add_special_tokens=with_bos)[0].ids)
