"""Makes tokens from the ids that a server sends, as the built-in engine makes them from its own."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator

from sordino.replicas.backends.upstream.server import Event, UpstreamError, finish_reason_of
from sordino.replicas.engine.output_processor import OutputProcessor
from sordino.replicas.model.grammar import Grammars
from sordino.replicas.model.text import Vocabulary
from sordino.replicas.protocol.outputs import Choice
from sordino.replicas.protocol.request import EngineRequest
from sordino.replicas.protocol.tokens import FinishReason, Token

_ID_PREFIX = "token_id:"


class TokenReader:
    def __init__(
        self,
        vocabulary: Vocabulary,
        vocab_size: int,
        eos_ids: frozenset[int],
        grammars: Grammars | None,
    ) -> None:
        self._vocabulary, self._vocab_size = vocabulary, vocab_size
        self._eos_ids, self._grammars = eos_ids, grammars

    async def tokens(
        self, request: EngineRequest, events: AsyncIterator[Event], replays: bool
    ) -> AsyncGenerator[Token, None]:
        """Give the tokens in a server's events.

        If it `replays`, the server makes the request's `produced` tokens again first.
        """
        output = OutputProcessor(request, self._vocabulary, self._eos_ids)
        made, repeated = list(request.produced), iter(request.produced if replays else ())
        grammar, end_ids = request.sampling.grammar, self._eos_ids.union(request.sampling.end_ids)
        async for choice, ended in self._choices(events, request.sampling.logprobs):
            if (earlier := next(repeated, None)) is not None:
                if choice.token != earlier or ended:
                    raise UpstreamError("it did not repeat the answer so far")
                continue
            token = output.next_token(choice, ended)
            is_cut_on_request = token.id in request.sampling.stop_token_ids
            if token.finish_reason == "stop" and ended and grammar and not is_cut_on_request:
                # A server ends the answer when a grammar passes its limits. That is no `stop`.
                whole = made if token.id in end_ids else [*made, token.id]
                if not await asyncio.to_thread(self._is_whole, grammar, whole):
                    token = token._replace(finish_reason="length")
            made.append(token.id)
            yield token
            if token.finish_reason:
                return

    async def _choices(
        self, events: AsyncIterator[Event], alternatives: int | None
    ) -> AsyncGenerator[tuple[Choice, FinishReason | None], None]:
        async for event in events:
            choices, ended = choices_of(event, alternatives), finish_reason_of(event)
            if ended and not choices:
                choices = [Choice(min(self._eos_ids, default=0))]
            for n, choice in enumerate(choices, 1):
                if not 0 <= choice.token < self._vocab_size:
                    raise UpstreamError("it sent a token that the model does not have")
                yield choice, ended if n == len(choices) else None

    def _is_whole(self, grammar: str, tokens: list[int]) -> bool:
        if self._grammars is None:
            return True
        matcher = self._grammars.matcher(grammar)
        return matcher.consume_tokens(tokens) and matcher.is_accepting()


def choices_of(event: Event, alternatives: int | None) -> list[Choice]:
    try:
        sent = event["choices"][0] if event["choices"] else {}
        if sent.get("text") and not sent.get("token_ids"):
            raise ValueError("text came without its ids")
        tokens = [int(token) for token in sent.get("token_ids") or ()]
        if alternatives is None or not tokens:
            return [Choice(token) for token in tokens]
        listed = sent["logprobs"]["token_logprobs"], sent["logprobs"]["top_logprobs"]
        return [
            Choice(token, ((token, float(own)), *_most_likely(top)[:alternatives]))
            for token, own, top in zip(tokens, *listed, strict=True)
        ]
    except (AttributeError, KeyError, TypeError, ValueError):
        raise UpstreamError("it sent token ids or logprobs that cannot be read") from None


def _most_likely(top: dict[str, float]) -> list[tuple[int, float]]:
    if not all(name.startswith(_ID_PREFIX) for name in top):
        raise ValueError("a token is named by its text")  # which may be digits, and yet is no id
    pairs = ((int(name.removeprefix(_ID_PREFIX)), float(value)) for name, value in top.items())
    return sorted(pairs, key=lambda pair: (-pair[1], pair[0]))
