"""Turns a request's text into token ids, and its schemas into a grammar."""

import contextlib
import json
import re
import secrets
from collections.abc import Collection, Sequence
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from tokenizers import Tokenizer
from tokenizers.models import BPE, Unigram

from sordino.app.inputs.embedding_inputs import InputEncoder
from sordino.app.inputs.prefixes import common_length
from sordino.app.inputs.structured_output import StructuredOutput, structured_output
from sordino.app.inputs.tenant_executor import TenantExecutor
from sordino.app.inputs.tool_calls import CallFormat, find_call_format
from sordino.app.protocol.errors import ApiError, SetupError, invalid
from sordino.app.protocol.request import EmbedRequest, Message, Request, Tool
from sordino.replicas.model.embedder import Embedder
from sordino.replicas.model.grammar import Grammars
from sordino.replicas.model.text import Vocabulary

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
        # Imported here because it loads torch, which the command line does not need.
        from transformers import AutoTokenizer

        try:
            self._templates = AutoTokenizer.from_pretrained(model_dir, trust_remote_code=False)
            serialised = self._templates.backend_tokenizer.to_str()
        except Exception as error:
            raise SetupError(f"The model's tokenizer cannot be loaded: {error}") from None
        self._vocab_size, tokenizer_file = vocab_size, Path(model_dir, "tokenizer.json")
        self.longest_token_bytes = Vocabulary(tokenizer_file).longest_token_bytes()
        self._tokenizer = _private_tokenizer(serialised)
        self._inputs = InputEncoder(self._tokenizer, embedder, vocab_size) if embedder else None
        self._executor = TenantExecutor("tokenise")
        self._literal_tokenizer = _private_tokenizer(serialised)
        self._literal_tokenizer.encode_special_tokens = True
        self._control_ids = {
            token.content: token_id
            for token_id, token in self._tokenizer.get_added_tokens_decoder().items()
            if token.special
        }
        longest_first = sorted(self._control_ids, key=len, reverse=True)
        controls = "|".join(map(re.escape, longest_first)) or "(?!)"
        self._control = re.compile(f"({controls})")
        self._start_of_control = re.compile(f"(?={controls})(.)", re.DOTALL)
        self._grammars = None if embedder else Grammars.of(tokenizer_file, vocab_size, eos_ids)
        self._call_format: CallFormat | None = None
        with contextlib.suppress(ApiError):  # the template knows no tools, or there is none
            ends = [end for each in eos_ids if (end := self._tokenizer.id_to_token(each))]
            self._call_format = find_call_format(self._apply_template, ends, self._visible)

    async def encode(self, request: Request, party: str, context_tokens: int) -> list[int]:
        def encode() -> list[int]:
            self._refuse_if_hopeless(request, context_tokens)
            return self._encode(request)

        if request.prompt and len(request.prompt) <= _TINY:
            return encode()  # which takes less than handing it to a thread
        return await self._executor.run(party, encode)

    async def encode_inputs(
        self, request: EmbedRequest, party: str, most_tokens: int
    ) -> list[list[int]]:
        if self._inputs is None:
            raise invalid("model", "that one cannot embed text")
        return await self._executor.run(party, partial(self._inputs.encode, request, most_tokens))

    async def structure(self, request: Request, party: str) -> StructuredOutput:
        work = partial(structured_output, request, self._grammars, self._call_format)
        return await self._executor.run(party, work)

    def public_forms(self, text: str) -> list[list[int]]:
        """How a raw prompt with this text starts, and how a chat with this system message does."""
        forms = [self._encode(Request(prompt=text))]
        with contextlib.suppress(ApiError):  # the model has no chats, or no system messages
            system = Message(role="system", content=text)
            one, other = (
                self._encode_chat([system, Message(role="user", content=word)]) for word in "a1"
            )
            forms.append(one[: common_length(one, other)])
        return forms

    def _refuse_if_hopeless(self, request: Request, context_tokens: int) -> None:
        """Tokenising comes before any charge, so it stops soon after the context is full."""
        text = "".join(request.texts)
        if len(text) <= context_tokens * _USUAL_CHARACTERS_A_TOKEN:
            return
        slices = (text[at : at + _SLICE] for at in range(0, len(text), _SLICE))
        counts = accumulate(len(_ids(self._tokenizer, each)) for each in slices)
        # Twice, since cutting the text can add tokens.
        if any(count > 2 * context_tokens for count in counts):
            problem = f"is far longer than the context, which holds {context_tokens} tokens"
            raise invalid(request.text_field, problem, "context_length_exceeded")

    def _encode(self, request: Request) -> list[int]:
        if request.prompt_token_ids:
            ids = request.prompt_token_ids
        elif request.messages is None:
            ids = _ids(self._tokenizer, request.prompt or "", with_bos=True)
        else:
            ids = self._encode_chat(request.messages, request.tools)
        if not ids:
            raise invalid(request.text_field, "has no tokens")
        if max(ids) >= self._vocab_size:
            problem = "holds a token that the model has no embedding for"
            raise invalid(request.text_field, problem)
        return ids

    def _encode_chat(self, messages: list[Message], tools: Sequence[Tool] = ()) -> list[int]:
        """A control token typed in a message stays text: it cannot close a turn or open one."""
        breaker = secrets.token_hex(16)
        rendered = self._render(messages, tools, breaker)
        if breaker not in rendered:
            return _ids(self._tokenizer, rendered)
        ids: list[int] = []
        for index, piece in enumerate(self._control.split(rendered)):
            if index % 2:
                ids.append(self._control_ids[piece])
            else:
                ids += _ids(self._literal_tokenizer, piece.replace(breaker, ""))
        return ids

    def _render(self, messages: list[Message], tools: Sequence[Tool], breaker: str) -> str:
        def broken(value: Any) -> Any:
            if isinstance(value, dict):
                return {broken(name): broken(each) for name, each in value.items()}
            if isinstance(value, list):
                return [broken(each) for each in value]
            is_text = isinstance(value, str)
            return self._start_of_control.sub(rf"\g<1>{breaker}", value) if is_text else value

        has_calls = any(each.tool_calls or each.role == "tool" for each in messages)
        if (tools or has_calls) and self._call_format is None:
            field = "tools" if tools else "messages"
            raise invalid(field, "this model's chat template has no tool calls with JSON arguments")
        described = [tool.model_dump(exclude={"function": {"strict"}}) for tool in tools]
        chat = broken([_template_message(message) for message in messages])
        return self._apply_template(chat, broken(described), add_generation_prompt=True)

    def _apply_template(
        self, chat: list[Any], tools: list[Any], add_generation_prompt: bool
    ) -> str:
        if not self._templates.chat_template:
            raise invalid("messages", "this model has no chat template; send a prompt")
        # A call must open the answer, so a model that can think first is told not to.
        options: dict[str, Any] = {"tools": tools, "enable_thinking": False} if tools else {}
        try:
            return str(
                self._templates.apply_chat_template(
                    chat, add_generation_prompt=add_generation_prompt, tokenize=False, **options
                )
            )
        except (TemplateError, TypeError, ValueError):
            # The template's own words may quote the messages.
            problem = "the model's chat template refuses these roles or their order"
            raise invalid("messages", problem) from None

    def _visible(self, text: str) -> str:
        return self._control.sub("", text)


def _template_message(message: Message) -> dict[str, Any]:
    fields = message.model_dump(exclude_none=True, exclude={"tool_calls"})
    if message.role == "developer":
        fields["role"] = "system"
    for call in message.tool_calls:
        function = {"name": call.function.name, "arguments": json.loads(call.function.arguments)}
        described = {"id": call.id, "type": "function", "function": function}
        fields.setdefault("tool_calls", []).append(described)
    return fields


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
