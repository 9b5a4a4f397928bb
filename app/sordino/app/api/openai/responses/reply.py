"""Frames as the Responses API's items and events. A frame's events leave in one write."""

import secrets
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from sordino.app.api.http.errors import Json, error_body, usage_body
from sordino.app.api.openai.replies import Reply, as_json, obfuscated
from sordino.app.api.openai.requests import Body
from sordino.app.protocol.errors import ApiError
from sordino.app.protocol.frames import Frame, ToolCall, Usage
from sordino.app.protocol.request import Request, Tool
from sordino.app.release.padding import Layout, Padding

_PARTS = {"message": "output_text", "reasoning": "reasoning_text"}
_ID_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc"}

# A frame usually has one delta. Where an item ends, four events may repeat its text.
_DELTA_LAYOUT = Layout(frame_bytes=216, landmark_bytes=2048)
_ENDING_LAYOUT = _DELTA_LAYOUT._replace(text_copies=4)
_ITEMS_ENDED_AT_ONCE = 4  # that a stream of one size has room for, in its last frame

Event = tuple[str, Json]


@dataclass
class _Item:
    kind: str
    index: int
    call: ToolCall | None = None
    pieces: list[str] = field(default_factory=list)
    status: str = "in_progress"

    def __post_init__(self) -> None:
        self.id = f"{_ID_PREFIXES[self.kind]}_{secrets.token_hex(12)}"

    def body(self) -> Json:
        own: Json = {"id": self.id, "type": self.kind, "status": self.status}
        if self.call:
            return own | {
                "call_id": self.call.id,
                "name": self.call.name,
                "arguments": "".join(self.pieces),
            }
        more: Json = {"role": "assistant"} if self.kind == "message" else {"summary": []}
        return own | more | {"content": [self._part()] * (self.status != "in_progress")}

    def begin(self) -> Iterator[Event]:
        yield "output_item.added", {"output_index": self.index, "item": self.body()}
        if not self.call:
            yield "content_part.added", self._place() | {"part": self._part()}

    def add(self, text: str) -> Event:
        self.pieces.append(text)
        return f"{self._stream}.delta", self._place() | {"delta": text}

    def end(self, status: str) -> Iterator[Event]:
        self.status, text = status, "".join(self.pieces)
        own = {"arguments": text, "name": self.call.name} if self.call else {"text": text}
        yield f"{self._stream}.done", self._place() | own
        if not self.call:
            yield "content_part.done", self._place() | {"part": self._part()}
        yield "output_item.done", {"output_index": self.index, "item": self.body()}

    @property
    def _stream(self) -> str:
        return _PARTS.get(self.kind, "function_call_arguments")

    def _part(self) -> Json:
        own: Json = {"annotations": [], "logprobs": []} if self.kind == "message" else {}
        return {"type": _PARTS[self.kind], "text": "".join(self.pieces)} | own

    def _place(self) -> Json:
        own: Json = {"item_id": self.id, "output_index": self.index}
        own |= {} if self.call else {"content_index": 0}
        return own | ({"logprobs": []} if self.kind == "message" else {})


class ResponsesReply(Reply):
    id_prefix = "resp_"

    def __init__(self, asked: Body, request_id: str, model: str, padding: Padding | None) -> None:
        super().__init__(asked, request_id, model, padding)
        self._head = {
            "id": request_id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
        } | _settings(asked.request)
        self._items: list[_Item] = []
        self._sequence = self._tokens = self._reasoning_tokens = 0
        self._has_one_size = bool(padding and padding.is_worst_case)

    def opening(self) -> str:
        body = {"response": self._response("in_progress")}
        return self._written([("created", body), ("in_progress", body)])

    def events(self, frame: Frame, prompt_tokens: int) -> str:
        events = list(self._take(frame))
        if frame.finish_reason:
            last = self._last_response(frame)
            events.append((last["status"], {"response": last}))
        text = self._written(events)
        if self.padding is None:
            return text or ":\n\n"  # a comment stands for a frame that has no event
        if any(kind == "output_item.done" for kind, _ in events):
            landmarks = _ITEMS_ENDED_AT_ONCE if self._has_one_size else 1
            repeated = [replace(frame, held_tokens=self._tokens)]
            layout = self._with_head(_ENDING_LAYOUT)
            filling = self.padding.json_filling(len(text), layout, landmarks, repeated)
        else:
            filling = self.padding.json_filling(len(text), _DELTA_LAYOUT, int(len(events) > 1))
        return f"{text}:{filling}\n\n"

    def failure(self, error: ApiError) -> str:
        found = error_body(error)["error"]
        response: Json = self._response("failed", error.usage) | {"output": [], "error": found}
        return self._written([("failed", {"response": response})])

    def whole(self, frames: Sequence[Frame]) -> str:
        list(self._take(frames[0]))
        text = as_json(self._last_response(frames[0]), is_large=True)
        if self.padding is None:
            return text
        layout = self._with_head(_DELTA_LAYOUT)
        return obfuscated(text, self.padding.json_filling(len(text), layout, 1, frames))

    def work_bytes(self, frames: Sequence[Frame]) -> int:
        """The last events repeat the whole answer."""
        is_last = bool(frames[0].finish_reason) and self._asked.stream
        return super().work_bytes(
            [replace(frames[0], held_tokens=4 * self._tokens)] if is_last else frames
        )

    def _take(self, frame: Frame) -> Iterator[Event]:
        self._tokens += len(frame.tokens)
        self._reasoning_tokens += frame.reasoning_tokens
        for kind, text in (("reasoning", frame.reasoning), ("message", frame.text)):
            if text:
                if not self._items or self._items[-1].kind != kind:
                    yield from self._begin(kind)
                yield self._items[-1].add(text)
        for call in frame.tool_calls:
            if call.name:
                yield from self._begin("function_call", call)
            if call.arguments:
                yield next(each for each in reversed(self._items) if each.call).add(call.arguments)
        if frame.finish_reason:
            yield from () if self._items else self._begin("message")
            yield from self._end_items(is_cut=frame.finish_reason == "length")

    def _begin(self, kind: str, call: ToolCall | None = None) -> Iterator[Event]:
        # An item's end repeats its text, so in a stream of one size it waits for the last frame.
        if not (self._has_one_size or self._is_in_call(call)):
            yield from self._end_items()
        self._items.append(item := _Item(kind, len(self._items), call))
        yield from item.begin()

    def _is_in_call(self, call: ToolCall | None) -> bool:
        """Text may follow a call in the very frame that has the call's last piece."""
        return call is None and bool(self._items and self._items[-1].call)

    def _end_items(self, is_cut: bool = False) -> Iterator[Event]:
        for item in (each for each in self._items if each.status == "in_progress"):
            yield from item.end("incomplete" if is_cut and item is self._items[-1] else "completed")

    def _last_response(self, frame: Frame) -> Json:
        if frame.finish_reason != "length":
            return self._response("completed", frame.usage)
        return self._response("incomplete", frame.usage) | {
            "incomplete_details": {"reason": "max_output_tokens"}
        }

    def _response(self, status: str, usage: Usage | None = None) -> Json:
        counts = usage and {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": usage.total_tokens,
            "leakage": usage_body(usage)["leakage"],
        }
        own = {"status": status, "output": [each.body() for each in self._items], "usage": counts}
        return self._head | own | {"error": None, "incomplete_details": None}

    def _written(self, events: Sequence[Event]) -> str:
        texts = []
        for kind, fields in events:
            event = {"type": f"response.{kind}", "sequence_number": self._sequence} | fields
            texts.append(f"event: response.{kind}\ndata: {as_json(event, is_large=False)}\n\n")
            self._sequence += 1
        return "".join(texts)

    def _with_head(self, layout: Layout) -> Layout:
        head_bytes = len(as_json(self._head, is_large=False))
        return layout._replace(frame_bytes=layout.frame_bytes + head_bytes)


def _settings(request: Request) -> Json:
    """Those that clients expect back. Tools go without their schemas, which can be large."""
    choice = request.tool_choice or "auto"
    return {
        "parallel_tool_calls": request.parallel_tool_calls,
        "tool_choice": {"type": "function", "name": choice.function.name}
        if isinstance(choice, Tool)
        else choice,
        "tools": [
            {
                "type": "function",
                "name": each.function.name,
                "strict": bool(each.function.strict),
                "parameters": None,
            }
            for each in request.tools
        ],
        "max_output_tokens": request.max_tokens,
        "service_tier": request.tier,
        "store": False,
    }
