"""Frames as the Responses API's body and events. A frame's events leave in one write."""

import secrets
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from sordino.app.api.http.errors import Json, error_body, usage_body
from sordino.app.api.openai.replies import Reply, as_json, obfuscated
from sordino.app.api.openai.requests import Body
from sordino.app.api.openai.responses.items import Event, OutputOptions
from sordino.app.api.openai.responses.output import Output
from sordino.app.api.openai.responses.tools import Target, Toolbox
from sordino.app.protocol.errors import ApiError, Kind
from sordino.app.protocol.frames import Frame, Usage
from sordino.app.protocol.request import Request, Tool
from sordino.app.release.padding import Layout, Padding

_DELTA_BYTES = 216  # of one event that adds text, without the text
_LANDMARK_BYTES = 2048  # of the events that end one item and begin the next
_MORE_LANDMARK_BYTES = 1024  # for a summary's events, and again for a carrier's
_ITEM_BYTES = 384  # of one item in a response, without its text
_ITEMS_ENDED_AT_ONCE = 4  # that a stream of one size has room for, in its last frame

# A failed response's code must be on OpenAI's list. Any other kind is a `server_error`.
_FAILURE_CODES = {
    Kind.INVALID: "invalid_prompt",
    Kind.TOO_LARGE: "invalid_prompt",
    Kind.EXHAUSTED: "rate_limit_exceeded",
}


class _Layouts(NamedTuple):
    """The room that each kind of write needs. It follows from the request alone."""

    delta: Layout
    ending: Layout  # of a frame in which an item ends, and so is repeated
    whole: Layout


def _layouts(options: OutputOptions, head_bytes: int) -> _Layouts:
    """Count the copies of an item's text that each kind of write can hold.

    Plain text is in one delta, in four events at its end, and once in a whole reply, and a summary
    is all that again. Sealed text is a third longer: encrypted content is in two events at the end,
    a carrier is in three, and each is once in a whole reply.
    """
    plain = 2 if options.has_summary else 1
    ending_copies, whole_copies = 4 * plain + 3, plain + 2
    landmark_bytes = _LANDMARK_BYTES + (plain - 1) * _MORE_LANDMARK_BYTES
    if options.has_carrier:
        ending_copies += 4
        whole_copies += 1
        landmark_bytes += _MORE_LANDMARK_BYTES
    delta = Layout(plain * _DELTA_BYTES, landmark_bytes, text_copies=plain)
    with_head = delta._replace(frame_bytes=delta.frame_bytes + head_bytes)
    return _Layouts(
        delta=delta,
        ending=with_head._replace(text_copies=ending_copies),
        whole=with_head._replace(text_copies=whole_copies),
    )


class ResponsesReply(Reply):
    def __init__(
        self,
        asked: Body,
        request_id: str,
        model: str,
        padding: Padding | None,
        options: OutputOptions | None = None,
    ) -> None:
        super().__init__(asked, request_id, model, padding)
        options = options or OutputOptions()
        self._head = {
            "id": request_id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
        } | _settings(asked.request, options.toolbox)
        self._layouts = _layouts(options, len(as_json(self._head, is_large=False)))
        self._has_one_size = bool(padding and padding.is_worst_case)
        self._output = Output(options, secrets.token_hex(10), ends_items_last=self._has_one_size)
        self._sequence = 0
        self._tokens = 0

    def opening(self) -> str:
        body = {"response": self._response("in_progress")}
        return self._written([("created", body), ("in_progress", body)])

    def events(self, frame: Frame, prompt_tokens: int) -> str:
        self._tokens += len(frame.tokens)
        events = self._output.take(frame)
        if frame.finish_reason:
            last = self._last_response(frame)
            events.append((last["status"], {"response": last}))
        text = self._written(events)
        if self.padding is None:
            return text or ":\n\n"  # a comment stands for a frame that has no event
        return f"{text}:{self._filling(self.padding, len(text), frame, events)}\n\n"

    def failure(self, error: ApiError) -> str:
        found = error_body(error)["error"]
        found |= {"code": _FAILURE_CODES.get(error.kind, "server_error"), "reason": error.reason}
        response = self._response("failed", error.usage) | {"error": found}
        text = self._written([("failed", {"response": response})])
        if self.padding is None:
            return text
        return f"{text}:{self.padding.json_filling(len(text), self._layouts.whole, 1)}\n\n"

    def whole(self, frames: Sequence[Frame]) -> str:
        self._output.take(frames[0])
        text = as_json(self._last_response(frames[0]), is_large=True)
        if self.padding is None:
            return text
        filling = self.padding.json_filling(len(text), self._layouts.whole, 1, frames)
        return obfuscated(text, filling)

    def work_bytes(self, frames: Sequence[Frame]) -> int:
        """Estimate the work to write frames. One that may end an item repeats the answer so far."""
        frame = frames[0]
        if not self._asked.stream:
            return self._layouts.whole.text_copies * super().work_bytes(frames)
        if not self._output.may_end_item(frame):
            return super().work_bytes(frames)
        repeated_tokens = self._layouts.ending.text_copies * self._tokens
        return super().work_bytes([replace(frame, held_tokens=repeated_tokens)])

    def _filling(self, padding: Padding, used_bytes: int, frame: Frame, events: list[Event]) -> str:
        ended = sum(kind == "output_item.done" for kind, _ in events)
        if not ended:
            begins = any(kind == "output_item.added" for kind, _ in events)
            carried = [frame] if frame.carries_more else []
            return padding.json_filling(used_bytes, self._layouts.delta, int(begins), carried)
        layout, landmarks = self._layouts.ending, _ITEMS_ENDED_AT_ONCE
        if not self._has_one_size:  # so sizes show where items end, and thus how many there are
            listed = len(self._output.items) if frame.finish_reason else 0
            layout = layout._replace(frame_bytes=layout.frame_bytes + listed * _ITEM_BYTES)
            landmarks = ended
        repeated = [replace(frame, held_tokens=self._tokens)]
        return padding.json_filling(used_bytes, layout, landmarks, repeated)

    def _last_response(self, frame: Frame) -> Json:
        output = {"output": [each.body() for each in self._output.items]}
        if frame.finish_reason != "length":
            return self._response("completed", frame.usage) | output
        cut = {"incomplete_details": {"reason": "max_output_tokens"}}
        return self._response("incomplete", frame.usage) | output | cut

    def _response(self, status: str, usage: Usage | None = None) -> Json:
        return self._head | {
            "status": status,
            "output": [],
            "usage": _usage(usage) if usage else None,
            "error": None,
            "incomplete_details": None,
        }

    def _written(self, events: Sequence[Event]) -> str:
        texts = []
        for kind, fields in events:
            event = {"type": f"response.{kind}", "sequence_number": self._sequence} | fields
            texts.append(f"event: response.{kind}\ndata: {as_json(event, is_large=False)}\n\n")
            self._sequence += 1
        return "".join(texts)


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.total_tokens,
        "leakage": usage_body(usage)["leakage"],
    }


def _settings(request: Request, toolbox: Toolbox) -> Json:
    """Return the settings that clients expect back."""
    choice: object = request.tool_choice or "auto"
    if isinstance(choice, Tool):
        target = toolbox.target_of(choice.function.name)
        choice = {"type": "custom" if target.kind == "custom" else "function", "name": target.name}
    return {
        "parallel_tool_calls": request.parallel_tool_calls,
        "tool_choice": choice,
        "tools": _tools(request.tools, toolbox),
        "max_output_tokens": request.max_tokens,
        "service_tier": request.tier,
        "store": False,
    }


def _tools(offered: Sequence[Tool], toolbox: Toolbox) -> list[Json]:
    """List the tools that the model was offered, without their schemas, which can be large."""
    tools: list[Json] = []
    members: dict[str, list[Json]] = {}  # of each namespace
    for each in offered:
        target = toolbox.target_of(each.function.name)
        tool = _tool(target, is_strict=bool(each.function.strict))
        if target.namespace is None:
            tools.append(tool)
        else:
            members.setdefault(target.namespace, []).append(tool)
    for name, listed in members.items():
        tools.append({"type": "namespace", "name": name, "description": "", "tools": listed})
    return tools


def _tool(target: Target, is_strict: bool) -> Json:
    if target.kind == "tool_search":
        return {"type": "tool_search", "execution": "client"}
    if target.kind == "custom":
        return {"type": "custom", "name": target.name}
    return {"type": "function", "name": target.name, "strict": is_strict, "parameters": None}
