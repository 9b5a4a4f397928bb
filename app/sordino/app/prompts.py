"""Turns a request's text into token ids."""

import asyncio
import contextlib
import re
import secrets
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakValueDictionary

from jinja2 import TemplateError
from tokenizers import Tokenizer

from sordino.app.errors import ApiError, SetupError, invalid
from sordino.app.prefixes import common_length
from sordino.app.request import Message, Request

_THREADS = 64


class PromptEncoder:
    def __init__(self, model_dir: str, vocab_size: int) -> None:
        # Imported here because it loads torch, which the command line does not need.
        from transformers import AutoTokenizer

        try:
            self._templates = AutoTokenizer.from_pretrained(model_dir)
            serialised = self._templates.backend_tokenizer.to_str()
        except Exception as error:
            raise SetupError(f"The model's tokenizer cannot be loaded: {error}") from None
        self._vocab_size = vocab_size
        self._tokenizer = _private_tokenizer(serialised)
        self._longest_token = max(map(len, self._tokenizer.get_vocab()))
        self._threads = ThreadPoolExecutor(_THREADS, "tokenise")
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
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

    async def encode(self, request: Request, party: str, context_tokens: int) -> list[int]:
        """This work comes before any charge, so a party gets one thread and no hopeless text."""
        texts = [request.prompt or "", *(message.content for message in request.messages or ())]
        if sum(map(len, texts)) > context_tokens * self._longest_token:
            problem = f"is far longer than the context, which holds {context_tokens} tokens"
            raise invalid(request.text_field, problem, "context_length_exceeded")
        turn = self._turns.setdefault(party, asyncio.Lock())
        await turn.acquire()
        encoding = asyncio.get_running_loop().run_in_executor(self._threads, self._encode, request)
        # A thread cannot be cancelled, so the turn lasts until it ends, even if the client leaves.
        encoding.add_done_callback(lambda _: turn.release())
        return await asyncio.shield(encoding)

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

    def _encode(self, request: Request) -> list[int]:
        if request.messages is None:
            ids = _ids(self._tokenizer, request.prompt or "", with_bos=True)
        else:
            ids = self._encode_chat(request.messages)
        if not ids:
            raise invalid(request.text_field, "has no tokens")
        if max(ids) >= self._vocab_size:
            problem = "holds a special token that the model has no embedding for"
            raise invalid(request.text_field, problem)
        return ids

    def _encode_chat(self, messages: list[Message]) -> list[int]:
        """A control token typed in a message stays text: it cannot close a turn or open one."""
        breaker = secrets.token_hex(16)
        rendered = self._render(messages, breaker)
        if breaker not in rendered:
            return _ids(self._tokenizer, rendered)
        ids: list[int] = []
        for index, piece in enumerate(self._control.split(rendered)):
            if index % 2:
                ids.append(self._control_ids[piece])
            else:
                ids += _ids(self._literal_tokenizer, piece.replace(breaker, ""))
        return ids

    def _render(self, messages: list[Message], breaker: str) -> str:
        if not self._templates.chat_template:
            raise invalid("messages", "this model has no chat template; send a prompt")
        chat = [
            {
                "role": "system" if message.role == "developer" else message.role,
                "content": self._start_of_control.sub(rf"\g<1>{breaker}", message.content),
            }
            for message in messages
        ]
        try:
            return str(
                self._templates.apply_chat_template(
                    chat, add_generation_prompt=True, tokenize=False
                )
            )
        except TemplateError:
            # The template's own words may quote the messages.
            problem = "the model's chat template refuses these roles or their order"
            raise invalid("messages", problem) from None


def _private_tokenizer(serialised: str) -> Tokenizer:
    tokenizer = Tokenizer.from_str(serialised)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    # BPE and Unigram remember words, so one tenant's rare word would be quicker for the next.
    if hasattr(tokenizer.model, "_resize_cache"):
        tokenizer.model._resize_cache(0)
    return tokenizer


def _ids(tokenizer: Tokenizer, text: str, with_bos: bool = False) -> list[int]:
    # The batch call is the one that lets go of the GIL.
    return list(tokenizer.encode_batch_fast([text], add_special_tokens=with_bos)[0].ids)
