"""Frames in OpenAI's shapes."""

import json
import math
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence

from sordino.app.api.http.errors import Json, error_body, usage_body
from sordino.app.api.openai.requests import Body
from sordino.app.protocol.errors import ApiError
from sordino.app.protocol.frames import Frame, by_choice
from sordino.app.release.padding import Layout, Padding, writing_bytes
from sordino.replicas.protocol.tokens import Logprob

# In ASCII, with every kind of line break escaped, so that a model's text cannot end an event.
_COMPACT = json.JSONEncoder(separators=(",", ":"))
_LEAST_LOGPROB = -9999.0  # JSON has no infinity
_COUNTS_BYTES = 88  # that `continuous_usage_stats` adds to a chunk


class Reply(ABC):
    """One route's way of writing an answer."""

    closing = ""  # of a stream

    def __init__(self, asked: Body, request_id: str, model: str, padding: Padding | None) -> None:
        self._asked, self._request_id, self._model, self.padding = asked, request_id, model, padding

    def opening(self) -> str:
        """Return the start of a stream, which leaves with the headers."""
        return ""

    @abstractmethod
    def events(self, frame: Frame, prompt_tokens: int) -> str:
        """Return all that one frame of a stream gives, which is written at once."""

    @abstractmethod
    def failure(self, error: ApiError) -> str: ...

    @abstractmethod
    def whole(self, frames: Sequence[Frame]) -> str: ...

    def work_bytes(self, frames: Sequence[Frame]) -> int:
        return writing_bytes(frames, self.padding)


class ChoicesReply(Reply):
    whole_kind: str
    chunk_kind: str
    layout: Layout  # of a chunk, without the fields that all routes share
    closing = "data: [DONE]\n\n"

    def __init__(self, asked: Body, request_id: str, model: str, padding: Padding | None) -> None:
        super().__init__(asked, request_id, model, padding)
        self._head = {
            "id": request_id,
            "object": self.chunk_kind if asked.stream else self.whole_kind,
            "created": int(time.time()),
            "model": model,
            "service_tier": asked.request.tier,
        }
        self._tokens_sent: Counter[int] = Counter()  # these two by choice
        self._characters_sent: Counter[int] = Counter()
        shared_bytes = len(_COMPACT.encode(self._head))
        if asked.counts_in_each_chunk:
            shared_bytes += _COUNTS_BYTES
        self._layout = self.layout._replace(frame_bytes=self.layout.frame_bytes + shared_bytes)

    def whole(self, frames: Sequence[Frame]) -> str:
        return self._padded(as_json(self.body(frames), is_large=True), len(frames), frames)

    def events(self, frame: Frame, prompt_tokens: int) -> str:
        is_landmark = frame.is_landmark or not self._tokens_sent[frame.index]
        chunk, *usage_chunks = self.chunks(frame, prompt_tokens)
        text = as_json(chunk, is_large=bool(frame.prompt))
        carried = [frame] if frame.carries_more else []
        own = f"data: {self._padded(text, int(is_landmark), carried)}\n\n"
        return own + "".join(map(self._last_event, usage_chunks))

    def failure(self, error: ApiError) -> str:
        return self._last_event(error_body(error))

    def _last_event(self, event: Json) -> str:
        return f"data: {self._padded(as_json(event, is_large=False), landmarks=1)}\n\n"

    def _padded(self, text: str, landmarks: int, whole: Sequence[Frame] = ()) -> str:
        if self.padding is None:
            return text
        return obfuscated(
            text, self.padding.json_filling(len(text), self._layout, landmarks, whole)
        )

    def body(self, frames: Sequence[Frame]) -> Json:
        """Return a whole answer, or the next chunk of a stream."""
        body: Json = self._head | {"choices": [self._choice(each) for each in by_choice(frames)]}
        if usage := frames[-1].usage:
            body["usage"] = usage_body(usage)
        return body

    def chunks(self, frame: Frame, prompt_tokens: int) -> list[Json]:
        """Return a frame's chunk, and then that of the usage if it has its own.

        Unless asked, usage is sent once, since clients add up every chunk's.
        """
        chunk = self.body([frame])
        last = (
            [self._head | {"choices": [], "usage": chunk.pop("usage")}]
            if frame.usage and self._asked.usage_in_own_chunk
            else []
        )
        if self._asked.counts_in_each_chunk:
            sent, read = self._tokens_sent.total(), prompt_tokens * self._asked.request.n
            counts = {"prompt_tokens": read, "completion_tokens": sent, "total_tokens": read + sent}
            chunk.setdefault("usage", counts)
        return [chunk, *last]

    def _choice(self, frame: Frame) -> Json:
        content = self.content(frame)
        self._tokens_sent[frame.index] += len(frame.tokens)
        return {"index": frame.index, "finish_reason": frame.finish_reason} | content

    @abstractmethod
    def content(self, frame: Frame) -> Json:
        """Return the fields of one choice that are the route's own."""


def as_json(body: Json, is_large: bool) -> str:
    """Write a body as JSON.

    A large one is written in steps, since the quicker `encode` keeps the GIL to its end.
    """
    return "".join(_COMPACT.iterencode(body)) if is_large else _COMPACT.encode(body)


def obfuscated(json_object: str, filling: str) -> str:
    """Add OpenAI's field for padding to an object that is already written."""
    return f'{json_object[:-1]},"obfuscation":"{filling}"}}'


def logprob_text(logprob: Logprob) -> str:
    return logprob.utf8.decode(errors="backslashreplace")


def logprob_value(logprob: Logprob) -> float | None:
    return None if math.isnan(logprob.logprob) else max(logprob.logprob, _LEAST_LOGPROB)
