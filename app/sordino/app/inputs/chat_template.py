"""Renders a chat with its model's template, so that all of it reaches the model, or refuses it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from sordino.app.inputs.chats.arrange import arrange, with_instruction
from sordino.app.inputs.chats.check import find_loss, find_missing_text
from sordino.app.inputs.chats.habits import learn_habits
from sordino.app.inputs.chats.history import Json, Turn, read_history
from sordino.app.inputs.chats.settings import Settings
from sordino.app.inputs.chats.tags import (
    TagShield,
    closer_of,
    ends_in_thought,
    thought_opener,
)
from sordino.app.inputs.chats.tools import ToolStyle
from sordino.app.inputs.chats.tracers import Tracers
from sordino.app.inputs.chats.writer import USER_WORDS, learn_writer
from sordino.app.protocol.errors import ApiError, invalid
from sordino.app.protocol.request import Request
from sordino.app.tenancy.template_renderer import TemplateRenderer
from sordino.app.tenancy.template_steps import MOST_STEPS, TooMuchWorkError, allowing

Escape = Callable[[Any], Any]

_NO_CALLS = "Do not call any tool in your next answer."
_TOOLS_FOLLOW = "You may use tools."


class ChatTemplate:
    """Makes prompts with one template. It learns the template at start, and never from requests."""

    def __init__(self, renderer: TemplateRenderer) -> None:
        self.source = "\n".join(renderer.sources.values())
        self._writer = learn_writer(renderer)
        self._tool_style = ToolStyle(self._writer)
        self._settings = Settings(self._writer)
        self._shield = TagShield(self.source)
        self._habits = learn_habits(self._writer, with_tools=False)
        self._habits_with_tools = self._habits
        if self._tool_style.shows_tools:
            self._habits_with_tools = learn_habits(self._writer, with_tools=True)

    def sample(self, answer: Json | None) -> str:
        """Return what follows a user's words: the prompt for an answer, or that answer."""
        return self._writer.sample(answer)

    def render(self, request: Request, escaped: Escape) -> str:
        """Return the request's prompt. `escaped` is applied to all that the caller wrote."""
        if not self.source:
            raise invalid("messages", "this model has no chat template; send a prompt")
        try:
            with allowing(MOST_STEPS):
                return self._prompt(request, escaped)
        except TooMuchWorkError:
            problem = "the chat template passes its limits on this chat; send fewer messages"
            raise invalid("messages", problem) from None

    def _prompt(self, request: Request, escaped: Escape) -> str:
        variables = escaped(self._settings.variables(request))
        history = read_history(request.messages or (), self._writer.id_of)
        turns = [_escaped_turn(turn, escaped) for turn in history]
        tools = escaped(
            [each.model_dump(exclude={"function": {"strict"}}) for each in request.tools]
        )
        if tools:
            turns, tools = self._with_tools_announced(turns, tools, request)
        if request.continue_final_message:
            return self._continued(turns, tools, variables)
        return self._checked_prompt(turns, tools, variables, request.add_generation_prompt)

    def _with_tools_announced(
        self, turns: list[Turn], tools: list[Json], request: Request
    ) -> tuple[list[Turn], list[Json]]:
        """Say in the instructions whatever the template would not say about the tools."""
        if not self._tool_style.shows_tools:
            turns, tools = with_instruction(turns, self._tool_style.as_instruction(tools)), []
        elif self._tool_style.needs_system and not (turns[0].role == "system" and turns[0].text):
            turns = with_instruction(turns, _TOOLS_FOLLOW)
        if request.tool_choice == "none":
            turns = with_instruction(turns, _NO_CALLS)
        return turns, tools

    def _continued(self, turns: list[Turn], tools: list[Json], variables: Json) -> str:
        """Return a prompt that stops right after the last turn's text, or else its reasoning."""
        *earlier, last = turns
        if last.calls or last.role != "assistant":
            raise invalid("continue_final_message", "cannot continue a message that has tool calls")

        def start_of_answer() -> str:
            return self._checked_prompt(earlier or [Turn("user")], tools, variables, True)

        opener = thought_opener(last.text)
        if opener and not last.reasoning:
            # A template would drop this thought as a past one, or write an empty one before it.
            return _without_thought_at_end(start_of_answer(), opener) + last.text
        end = Tracers().new()
        if last.reasoning and not last.text:
            ended = replace(last, reasoning=last.reasoning + end)
        else:
            ended = replace(last, text=last.text + end)
        whole = self._checked_prompt([*earlier, ended], tools, variables, opens_answer=False)
        prompt, found, _ = whole.partition(end)
        if found and last.reasoning.strip() in prompt:
            return prompt
        if not last.text and ends_in_thought(prompt := start_of_answer()):
            return prompt + last.reasoning
        problem = "the model's chat template does not show it, so the message cannot be continued"
        raise invalid(f"{last.field_name}.reasoning", problem)

    def _checked_prompt(
        self, turns: list[Turn], tools: list[Json], variables: Json, opens_answer: bool
    ) -> str:
        """Return the first prompt in which every piece stands once and in its place."""
        write = partial(self._writer.write, variables=variables, opens_answer=opens_answer)
        ids_hold_names = self._writer.id_style == "named"
        lost_field = None
        for chat, shown_tools in self._attempts(turns, tools, opens_answer):
            loss = find_loss(write, chat, shown_tools, ids_hold_names)
            if loss is None and (prompt := write(chat, shown_tools)) is not None:
                loss = find_missing_text(chat, prompt)
                if loss is None:
                    return self._shield.restored(prompt)
            if lost_field is None and loss != "messages":
                lost_field = loss
        if lost_field is None:
            raise self._refusal(variables)
        raise invalid(
            lost_field, "the model's chat template would leave out or misplace some of it"
        )

    def _attempts(
        self, turns: list[Turn], tools: list[Json], opens_answer: bool
    ) -> Iterator[tuple[list[Turn], list[Json]]]:
        """Yield at most four forms of the chat, each further from what the caller sent."""
        habits = self._habits_with_tools if tools else self._habits
        shown_tools = self._tool_style.completed(tools)
        # Templates cut an assistant's text at tags. A tag in another's may be meant for them.
        some_hidden = [self._hidden(each) if each.role == "assistant" else each for each in turns]
        yield arrange(some_hidden, habits, opens_answer), shown_tools
        all_hidden = list(map(self._hidden, turns))
        if all_hidden != some_hidden:
            yield arrange(all_hidden, habits, opens_answer), shown_tools
        shown_tools = self._tool_style.completed(tools, cautious=True)
        yield arrange(all_hidden, habits.cautious(), opens_answer), shown_tools
        if habits.takes_system and turns[0].role == "system":
            without_system = replace(habits.cautious(), takes_system=False)
            yield arrange(all_hidden, without_system, opens_answer), shown_tools

    def _hidden(self, turn: Turn) -> Turn:
        thought, text = turn.thought_and_words
        return replace(
            turn,
            text=thought + self._shield.hidden(text),
            reasoning=self._shield.hidden(turn.reasoning),
        )

    def _refusal(self, variables: Json) -> ApiError:
        """Name what made the template raise. Its own words may quote the messages."""
        question = [Turn("user", USER_WORDS)]
        if self._writer.write(question) and not self._writer.write(question, variables=variables):
            return invalid("chat_template_kwargs", "the model's chat template refuses these values")
        return invalid("messages", "the model's chat template refuses these roles or their order")


def _escaped_turn(turn: Turn, escaped: Escape) -> Turn:
    calls = tuple(
        replace(
            call, id=escaped(call.id), name=escaped(call.name), arguments=escaped(call.arguments)
        )
        for call in turn.calls
    )
    return replace(
        turn,
        text=escaped(turn.text),
        name=escaped(turn.name),
        reasoning=escaped(turn.reasoning),
        calls=calls,
    )


def _without_thought_at_end(prompt: str, opener: str) -> str:
    """Remove the open or empty thought with which the template begins an answer."""
    before, found, after = prompt.rpartition(opener)
    if found and after.strip() in ("", closer_of(opener)):
        return before
    return prompt.removesuffix(closer_of(opener))
