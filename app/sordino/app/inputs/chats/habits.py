"""What a chat template does with each role and position, found by having it render small chats."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from sordino.app.inputs.answers import formats
from sordino.app.inputs.chats.check import find_loss
from sordino.app.inputs.chats.history import Call, Role, Turn
from sordino.app.inputs.chats.writer import Writer

_PLACEHOLDER = "(empty)"
_NAME = "SordinoName"
_DESCRIPTION = "SordinoDescription"
_TOOLS = [
    tool | {"function": tool["function"] | {"description": _DESCRIPTION}} for tool in formats.TOOLS
]

_SYSTEM, _USER, _ANSWER = Turn("system", "Be so."), Turn("user", "Ask."), Turn("assistant", "Say.")
_CALLS = tuple(
    Call(number, id=formats.IDS[number], name=formats.NAMES[number], arguments=formats.ARGUMENTS)
    for number in range(2)
)
_CALL = Turn("assistant", calls=_CALLS[:1])
_RESULT, _SECOND_RESULT = (Turn("tool", "Got.", answers=call.number) for call in _CALLS)


@dataclass(frozen=True)
class Habits:
    """Each `takes_` says that the template shows such a chat whole, in order and in its roles."""

    takes_system: bool
    takes_second_system: bool
    takes_late_system: bool
    takes_no_user: bool
    takes_two_users: bool
    takes_two_assistants: bool
    takes_assistant_first: bool
    takes_assistant_last: bool  # and then begins a new answer
    takes_several_calls: bool
    takes_text_beside_calls: bool
    takes_text_beside_past_calls: bool  # once an answer has followed them
    takes_text_and_thought_beside_calls: bool
    takes_calls_after_text: bool  # as two turns of the assistant's
    takes_user_after_result: bool
    roles_with_names: frozenset[Role]
    blanks: Mapping[Role, str]  # what stands for an empty text

    def cautious(self) -> Self:
        """Return habits that give the plainest chat, for one that the learnt habits fail on."""
        return replace(
            self,
            takes_second_system=False,
            takes_late_system=False,
            takes_no_user=False,
            takes_two_users=False,
            takes_two_assistants=False,
            takes_assistant_first=False,
            takes_assistant_last=False,
            takes_several_calls=False,
            takes_text_beside_calls=False,
            takes_text_beside_past_calls=False,
            takes_user_after_result=False,
        )


def learn_habits(writer: Writer, with_tools: bool) -> Habits:
    """Learn the habits for chats with tools, or for those without, which may differ."""
    probe = _Probe(writer, with_tools)
    shows, shows_in_role = probe.shows, probe.shows_in_role
    several_calls = Turn("assistant", calls=_CALLS)
    with_text = replace(_CALL, text="So.")
    with_thought = replace(with_text, reasoning="Hm.")
    return Habits(
        takes_system=probe.shows_system(),
        takes_second_system=shows_in_role([_SYSTEM, _SYSTEM, _USER], at=1),
        takes_late_system=shows_in_role([_USER, _ANSWER, _SYSTEM, _USER], at=2)
        and shows(_SYSTEM, _USER, _SYSTEM),
        takes_no_user=shows(_SYSTEM),
        takes_two_users=shows_in_role([_USER, _USER], at=1),
        takes_two_assistants=shows_in_role([_USER, _ANSWER, _ANSWER, _USER], at=2)
        and probe.keeps_answers_apart(),
        takes_assistant_first=shows_in_role([_ANSWER, _USER], at=0),
        takes_assistant_last=probe.opens_answer_after_answer(),
        takes_several_calls=shows(_USER, several_calls, _RESULT, _SECOND_RESULT),
        takes_text_beside_calls=shows(_USER, with_text, _RESULT),
        takes_text_beside_past_calls=shows(_USER, with_text, _RESULT, _ANSWER, _USER),
        takes_text_and_thought_beside_calls=shows(_USER, with_thought, _RESULT),
        takes_calls_after_text=shows(_USER, _ANSWER, _CALL, _RESULT, _ANSWER, _USER),
        takes_user_after_result=shows(_USER, _CALL, _RESULT, _USER),
        roles_with_names=probe.roles_with_names(),
        blanks=probe.blanks(),
    )


class _Probe:
    def __init__(self, writer: Writer, with_tools: bool) -> None:
        self._writer = writer
        self._write = partial(writer.write, tools=_TOOLS if with_tools else ())
        self._with_tools = with_tools
        self._tool_mentions = (self._write([_SYSTEM, _USER]) or self._write([_USER]) or "").count(
            _DESCRIPTION
        )
        as_user = self._write([_USER, replace(_ANSWER, role="user"), _USER])
        self._writes_roles = self._write([_USER, _ANSWER, _USER]) != as_user

    def shows(self, *turns: Turn) -> bool:
        """Say whether the chat is shown whole and in order, and its tools are not repeated."""

        def render(traced_turns: Sequence[Turn], _: object) -> str | None:
            prompt = self._write(traced_turns)
            return prompt if prompt and prompt.count(_DESCRIPTION) <= self._tool_mentions else None

        ids_hold_names = self._writer.id_style == "named"
        return find_loss(render, turns, tools=(), ids_hold_names=ids_hold_names) is None

    def shows_system(self) -> bool:
        """Say whether instructions are always shown. Some need the user's turn to come last."""
        chats = [[_USER, _ANSWER, _USER]]
        if self._with_tools:
            chats.append([_USER, _CALL, _RESULT])
        if any(self.shows(*chat) and not self.shows(_SYSTEM, *chat) for chat in chats):
            return False
        return self.shows_in_role([_SYSTEM, _USER], at=0, not_as=["assistant"])

    def shows_in_role(
        self, turns: list[Turn], at: int, not_as: Sequence[Role] = ("user", "assistant")
    ) -> bool:
        """Say whether the chat is shown, and the turn at that position is not given another role.

        A template that takes whichever turn comes first for the user's would do that.
        """
        if not self.shows(*turns):
            return False
        if not self._writes_roles:
            return True
        prompt = self._write(turns)
        return all(
            prompt != self._write([*turns[:at], replace(turns[at], role=role), *turns[at + 1 :]])
            for role in not_as
            if role != turns[at].role
        )

    def keeps_answers_apart(self) -> bool:
        """Say whether two answers in a row have anything between them."""
        return _ANSWER.text * 2 not in (self._write([_USER, _ANSWER, _ANSWER, _USER]) or "")

    def opens_answer_after_answer(self) -> bool:
        """Say whether a prompt that ends in an answer goes on to begin another."""
        chat = [_USER, _ANSWER]
        if not self.shows(*chat):
            return False
        ending = (self._write(chat) or "").rpartition(_ANSWER.text)[2]
        before_user = (self._write([*chat, _USER]) or "").rpartition(_ANSWER.text)[2]
        return not before_user.startswith(ending)

    def roles_with_names(self) -> frozenset[Role]:
        chat = [replace(each, name=_NAME + each.role) for each in (_SYSTEM, _USER, _ANSWER)]
        prompt = self._write([*chat, _USER]) or ""
        return frozenset(each.role for each in chat if each.name in prompt)

    def blanks(self) -> dict[Role, str]:
        """Return a placeholder for each role whose empty turns the template refuses or skips."""
        chats = [
            ([], Turn("user"), [_ANSWER, _USER]),
            ([_USER], Turn("assistant"), [_USER]),
            ([_USER, _CALL], Turn("tool", answers=0), []),
        ]
        blanks: dict[Role, str] = {"system": ""}
        for before, empty, after in chats:
            prompt = self._write([*before, empty, *after])
            is_shown = prompt is not None and prompt != self._write([*before, *after])
            blanks[empty.role] = "" if is_shown else _PLACEHOLDER
        return blanks
