"""Merges, splits and moves turns, until the chat is one that the template shows whole."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import takewhile

from sordino.app.inputs.chats.habits import Habits
from sordino.app.inputs.chats.history import Turn, joined, paragraphs


def arrange(turns: Sequence[Turn], habits: Habits, opens_answer: bool) -> list[Turn]:
    """Return the chat as the template takes it. One that it takes already is left as it is."""
    chat = _with_sole_assistant_named(turns, habits)
    chat = [_with_name_shown(turn, habits) for turn in chat]
    chat = _with_instructions_placed(chat, habits)
    chat = _with_repeats_joined(chat, habits)
    if not habits.takes_several_calls:
        chat = list(_one_call_a_turn(chat))
    chat = list(_with_text_beside_calls_placed(chat, habits))
    chat = list(_with_gaps_filled(chat, habits))
    if chat[-1].role == "system" and not habits.takes_no_user and not _has_user(chat):
        chat.append(Turn("user"))
    if chat[-1].role == "assistant" and opens_answer and not habits.takes_assistant_last:
        chat.append(Turn("user"))
    return [_with_blank_shown(turn, habits) for turn in chat]


def with_instruction(turns: Sequence[Turn], text: str) -> list[Turn]:
    """Add Sordino's own text to the end of the instructions that the chat begins with."""
    count = _count_first_instructions(turns)
    if not count:
        return [Turn("system", text), *turns]
    last = replace(turns[count - 1], text=paragraphs([turns[count - 1].text, text]))
    return [*turns[: count - 1], last, *turns[count:]]


def _count_first_instructions(turns: Sequence[Turn]) -> int:
    return len(list(takewhile(lambda turn: turn.role == "system", turns)))


def _has_user(turns: Sequence[Turn]) -> bool:
    return any(turn.role == "user" for turn in turns)


def _with_sole_assistant_named(turns: Sequence[Turn], habits: Habits) -> list[Turn]:
    """Move the name that all the assistant's turns have into the instructions.

    A model that saw it before each of its answers would write it before the next one too.
    """
    names = {turn.name for turn in turns if turn.role == "assistant"}
    if len(names) != 1 or names & {"", "assistant"} or "assistant" in habits.roles_with_names:
        return list(turns)
    unnamed = [replace(turn, name="") if turn.role == "assistant" else turn for turn in turns]
    return with_instruction(unnamed, f"The assistant's name is {names.pop()}.")


def _with_name_shown(turn: Turn, habits: Habits) -> Turn:
    return turn if turn.role in habits.roles_with_names else _with_name_in_text(turn)


def _with_name_in_text(turn: Turn) -> Turn:
    thought, text = turn.thought_and_words
    if turn.name in ("", turn.role) or not text.strip():
        return turn
    return replace(turn, text=f"{thought}{turn.name}: {text}", name="")


def _joined(turns: Sequence[Turn]) -> Turn:
    return turns[0] if len(turns) == 1 else joined([_with_name_in_text(each) for each in turns])


def _with_blank_shown(turn: Turn, habits: Habits) -> Turn:
    if turn.calls or turn.text.strip() or not habits.blanks[turn.role]:
        return turn
    return replace(turn, text=habits.blanks[turn.role])


def _with_instructions_placed(turns: list[Turn], habits: Habits) -> list[Turn]:
    """Join the first instructions if need be. Give the user any that the template cannot show.

    A late one stays where it is, since it may be about that point in the chat. That also keeps
    the earlier prompt a prefix of this one.
    """

    def as_user(turn: Turn) -> Turn:
        return replace(_with_name_in_text(turn), role="user") if turn.role == "system" else turn

    count = _count_first_instructions(turns)
    first, rest = turns[:count], turns[count:]
    if first and not (habits.takes_system and habits.takes_second_system):
        first = [_joined(first)]
    if not habits.takes_system:
        first = list(map(as_user, first))
    if not (habits.takes_system and habits.takes_late_system):
        rest = list(map(as_user, rest))
    return first + rest


def _with_repeats_joined(turns: list[Turn], habits: Habits) -> list[Turn]:
    def joins(earlier: Turn, later: Turn) -> bool:
        if earlier.role != later.role or earlier.calls:
            return False
        if earlier.role == "assistant":  # a thought alone is the start of the next message
            return not (habits.takes_two_assistants and earlier.text)
        return earlier.role == "user" and not habits.takes_two_users

    runs: list[list[Turn]] = []
    for turn in turns:
        if runs and joins(runs[-1][-1], turn):
            runs[-1].append(turn)
        else:
            runs.append([turn])
    return list(map(_joined, runs))


def _one_call_a_turn(turns: list[Turn]) -> Iterator[Turn]:
    """Give each later call of a turn its own turn, which its result follows."""
    results = {turn.answers: turn for turn in turns if turn.role == "tool"}
    for turn in turns:
        if turn.role != "tool":
            yield replace(turn, calls=turn.calls[:1])
        for position, call in enumerate(turn.calls):
            if position:
                yield Turn("assistant", index=turn.index, calls=(call,))
            if call.number in results:
                yield results[call.number]


def _with_text_beside_calls_placed(turns: list[Turn], habits: Habits) -> Iterator[Turn]:
    """Give the text beside calls a turn of its own, where the template would lose it.

    That is the last resort, since a model may learn from it to end its answer before it calls.
    """
    answers = (at for at, turn in enumerate(turns) if turn.role == "assistant" and not turn.calls)
    last_answer_at = max(answers, default=-1)
    for at, turn in enumerate(turns):
        is_shown = habits.takes_text_beside_calls
        if at < last_answer_at:
            is_shown = habits.takes_text_beside_past_calls
        if not (turn.calls and turn.text):
            yield turn
        elif not is_shown:
            if turn.text.strip():
                yield replace(turn, calls=(), reasoning="")
            yield replace(turn, text="")
        elif turn.reasoning and not habits.takes_text_and_thought_beside_calls:
            yield replace(turn, text=paragraphs([turn.reasoning, turn.text]), reasoning="")
        else:
            yield turn


def _with_gaps_filled(turns: list[Turn], habits: Habits) -> Iterator[Turn]:
    """Put an empty turn between two that the template does not take side by side."""
    previous: Turn | None = None
    for turn in turns:
        if _needs_turn_between(previous, turn, habits):
            yield Turn("user" if turn.role == "assistant" else "assistant")
        yield turn
        if turn.role != "system":
            previous = turn


def _needs_turn_between(previous: Turn | None, turn: Turn, habits: Habits) -> bool:
    if previous is None:
        return turn.role == "assistant" and not habits.takes_assistant_first
    if previous.role == "tool" and turn.role == "user":
        return not habits.takes_user_after_result
    if previous.role == "assistant" and not previous.calls and turn.calls:
        return not habits.takes_calls_after_text
    return False
