"""POST /v1/completions"""

from functools import partial
from typing import Any

from sordino.app.api.http.errors import Json
from sordino.app.api.openai.generation import generate
from sordino.app.api.openai.replies import ChoicesReply, logprob_text, logprob_value
from sordino.app.api.openai.requests import read_body
from sordino.app.protocol.errors import invalid
from sordino.app.protocol.frames import Frame
from sordino.app.release.padding import Layout


def _read_completion(fields: dict[str, Any]) -> dict[str, str]:
    match prompt := fields.pop("prompt"):
        case [str() | list() as first, *more]:
            prompt, fields["more_prompts"] = first, more
    match prompt:
        case str():
            fields["prompt"] = prompt
        case [int(), *_]:
            fields["prompt_token_ids"] = prompt
        case _:
            raise invalid("prompt", "must be a string, a list of token ids, or a list of either")
    return {"prompt_token_ids": "prompt", "more_prompts": "prompt"}


class CompletionReply(ChoicesReply):
    id_prefix, whole_kind, chunk_kind = "cmpl-", "text_completion", "text_completion"
    layout = Layout(frame_bytes=76, landmark_bytes=320)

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


read_completion = partial(read_body, "prompt", _read_completion)
route = partial(generate, read_completion, CompletionReply)
