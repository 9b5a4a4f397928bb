"""`sordino.v1.InferenceService`, as an adapter over the request path."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from pydantic_core import from_json

from sordino.app.choices import generate_choices
from sordino.app.errors import invalid
from sordino.app.frames import Collector, Frame, by_choice, joined_call
from sordino.app.grpc_errors import Context, answering, usage_message
from sordino.app.padding import Padding
from sordino.app.path import RequestPath
from sordino.app.request import Request, parse
from sordino.replicas.job import Logprob
from sordino.v1 import inference_pb2 as pb

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["InferenceService"].full_name

_WIRE_NAMES = {name: f"sampling.{name}" for name in pb.Sampling.DESCRIPTOR.fields_by_name}


class InferenceService:
    def __init__(self, path: RequestPath) -> None:
        self._path = path

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:
        async with answering(context) as headers, self._path.call(headers) as call:
            parsed = _request(request)
            writer = _StreamWriter(context, call.request_id, self._path.padding(call, parsed))
            await generate_choices(self._path, call, parsed, writer)

    async def Complete(self, request: pb.GenerateRequest, context: Context) -> pb.GenerateResponse:
        async with answering(context) as headers, self._path.call(headers) as call:
            await context.send_initial_metadata((("x-request-id", call.request_id),))
            await generate_choices(
                self._path, call, parsed := _request(request), collector := Collector()
            )
            return _response(collector.frames, self._path.padding(call, parsed))

    async def GetBudget(self, _: pb.GetBudgetRequest, context: Context) -> pb.Budget:
        async with answering(context) as headers:
            return pb.Budget(**await self._path.budget(headers))

    async def GetIsolation(self, _: pb.GetIsolationRequest, context: Context) -> pb.Isolation:
        async with answering(context) as headers:
            return pb.Isolation(**await self._path.isolation(headers))


class _StreamWriter:
    def __init__(self, context: Context, request_id: str, padding: Padding | None) -> None:
        self._context = context
        self._request_id = request_id
        self._padding = padding

    async def begin(self) -> None:
        await self._context.send_initial_metadata((("x-request-id", self._request_id),))

    async def write(self, frame: Frame) -> None:
        await self._context.write(_response([frame], self._padding))


def _request(request: pb.GenerateRequest) -> Request:
    if sum(map(bool, (request.prompt, request.prompt_token_ids, request.messages))) != 1:
        raise invalid("prompt", "send exactly one of prompt, prompt_token_ids and messages")
    fields: dict[str, Any] = {field.name: value for field, value in request.sampling.ListFields()}
    fields |= {
        "stop": list(request.sampling.stop),
        "model": request.model,
        "cache_salt": request.cache_salt,
        "prompt": request.prompt or None,
        "prompt_token_ids": list(request.prompt_token_ids) or None,
        "messages": [_message(message) for message in request.messages] or None,
        "tools": [_tool(tool) for tool in request.tools],
    }
    if choice := request.tool_choice:
        is_mode = choice in ("auto", "none", "required")
        fields["tool_choice"] = choice if is_mode else {"function": {"name": choice}}
    if (wanted := request.response_format).type or wanted.json_schema:
        fields["response_format"] = {"type": wanted.type or "json_schema"}
        if wanted.json_schema:
            schema = _json(wanted.json_schema, "response_format.json_schema")
            fields["response_format"]["json_schema"] = {"schema": schema}
    return parse(Request, fields, _WIRE_NAMES)


def _message(message: pb.Message) -> dict[str, Any]:
    calls = [
        {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}
        for call in message.tool_calls
    ]
    names = {"name": message.name or None, "tool_call_id": message.tool_call_id or None}
    return {"role": message.role, "content": message.content, "tool_calls": calls} | names


def _tool(tool: pb.Tool) -> dict[str, Any]:
    schema = {"parameters": _json(tool.parameters, "tools.parameters")} if tool.parameters else {}
    return {"function": {"name": tool.name, "description": tool.description} | schema}


def _json(text: str, field: str) -> Any:
    try:
        return from_json(text, allow_inf_nan=False)
    except ValueError as error:
        raise invalid(field, f"is not valid JSON: {error}") from None


def _response(frames: Sequence[Frame], padding: Padding | None) -> pb.GenerateResponse:
    response, *others = map(_choice, by_choice(frames))
    response.other_choices.extend(others)
    if usage := frames[-1].usage:
        response.usage.CopyFrom(usage_message(usage))
    if padding:
        padding.fill_proto(response, len(frames))
    return response


def _choice(frames: Sequence[Frame]) -> pb.GenerateResponse:
    call = joined_call(frames)
    return pb.GenerateResponse(
        index=frames[0].index,
        text="".join(frame.text for frame in frames),
        finish_reason=frames[-1].finish_reason or "",
        tool_calls=[pb.ToolCall(**asdict(call))] if call else [],
        logprobs=[
            pb.TokenLogprobs(
                chosen=_logprob(frame.logprob), alternatives=map(_logprob, frame.alternatives)
            )
            for frame in frames
            if frame.logprob
        ],
    )


def _logprob(logprob: Logprob) -> pb.Logprob:
    return pb.Logprob(token=logprob.utf8, logprob=logprob.logprob)
