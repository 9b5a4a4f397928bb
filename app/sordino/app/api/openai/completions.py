"""POST /v1/completions"""

from functools import partial
from typing import Any

from sordino.app.api.http.errors import Json
from sordino.app.api.openai.generation import Dialect
from sordino.app.api.openai.replies import ChoicesReply, Reply, logprob_text, logprob_value
from sordino.app.api.openai.requests import Body, read_body
from sordino.app.protocol import limits
from sordino.app.protocol.errors import invalid
from sordino.app.protocol.frames import Frame
from sordino.app.release.padding import Layout, Padding


def _read_completion(fields: dict[str, Any]) -> dict[str, str]:
    """Rewrite `prompt` in place as a `Request`'s fields, and return their wire names."""
    match prompt := fields.pop("prompt"):
        case [str() | list(), *_]:
            _check_prompts(prompt)
            prompt, fields["more_prompts"] = prompt[0], prompt[1:]
    match prompt:
        case str():
            fields["prompt"] = prompt
        case [int(), *_]:
            fields["prompt_token_ids"] = prompt
        case _:
            raise invalid("prompt", "must be a string, a list of token ids, or a list of either")
    return {"prompt_token_ids": "prompt", "more_prompts": "prompt"}


def _check_prompts(prompts: list[Any]) -> None:
    """Check a list of prompts while it is whole, so that counts and indexes are the caller's."""
    if len(prompts) > limits.PROMPTS:
        raise invalid("prompt", f"may list at most {limits.PROMPTS} prompts, not {len(prompts)}")
    for index, prompt in enumerate(prompts):
        is_ids = isinstance(prompt, list) and all(type(n) is int and n >= 0 for n in prompt)
        if not (prompt and (is_ids or isinstance(prompt, str))):
            problem = "must be a string or a list of token ids, and may not be empty"
            raise invalid(f"prompt.{index}", problem)


class CompletionReply(ChoicesReply):
    whole_kind, chunk_kind = "text_completion", "text_completion"
    layout = Layout(frame_bytes=76, landmark_bytes=384)

    def content(self, frame: Frame) -> Json:
        if self._asked.request.logprobs is None:
            return {"text": frame.text, "logprobs": None}
        logprobs: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token in (*frame.prompt, *frame.tokens):
            if token.logprob:
                logprobs["tokens"].append(logprob_text(token.logprob))
                logprobs["token_logprobs"].append(logprob_value(token.logprob))
                top = {logprob_text(each): logprob_value(each) for each in token.alternatives}
                logprobs["top_logprobs"].append(
                    top if logprob_value(token.logprob) is not None else None
                )
                logprobs["text_offset"].append(self._characters_sent[frame.index])
            self._characters_sent[frame.index] += len(token.text)
        return {"text": frame.text, "logprobs": logprobs}


class CompletionRoute(Dialect):
    id_prefix = "cmpl-"

    def read(self, body: bytes, most_values: int) -> Body:
        return read_completion(body, most_values)

    def reply(self, asked: Body, request_id: str, model: str, padding: Padding | None) -> Reply:
        return CompletionReply(asked, request_id, model, padding)


read_completion = partial(read_body, "prompt", _read_completion)
