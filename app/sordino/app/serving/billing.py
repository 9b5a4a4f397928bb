"""What a call is billed: the tokens of an answer that was sent, and every bit.

The budgets are another matter. They count all that passed the gate, sent or not, so that a tenant
which cancels its calls cannot take engine time without limit.
"""

from dataclasses import replace

from sordino.app.protocol.frames import Usage


class Bill:
    """One call's bill, which its choices share. Each choice is added once, as it ends."""

    def __init__(self, choices: int, is_unary: bool) -> None:
        self.is_unary = is_unary
        self.has_failed = False  # the caller gets an error
        self.total: Usage | None = None  # None until an admitted choice has ended
        self._unfinished_choices = choices
        self._unbilled: list[Usage] = []  # the tokens of a whole reply that has yet to be sent

    def add(self, usage: Usage, sent_tokens: int) -> Usage:
        """Return what to bill with this choice's settlement.

        `usage` is what passed its gate, and `sent_tokens` how much of that its writer took.
        """
        sent = usage
        if sent_tokens < usage.completion_tokens:
            sent = replace(usage, completion_tokens=sent_tokens)
        if self.is_unary:
            billed = self._part_of_whole_reply(sent, is_finished=sent_tokens > 0)
        elif self.has_failed and not sent_tokens:
            billed = _without_tokens(sent)
        else:
            billed = sent
        self.total = self.total + billed if self.total else billed
        return billed

    def _part_of_whole_reply(self, usage: Usage, is_finished: bool) -> Usage:
        """Bill the tokens of all choices with the one that decides whether the reply is sent.

        The earlier ones cannot wait for it, since a flex choice may need their slots.
        """
        self._unbilled.append(replace(usage, microbits=0, slips=0))
        if is_finished:
            self._unfinished_choices -= 1
        if self.has_failed or (is_finished and self._unfinished_choices):
            return _without_tokens(usage)
        billed = sum(self._unbilled, _without_tokens(usage))
        self._unbilled.clear()
        # A caller that leaves pays for its prompts, or it could fill its cache for nothing.
        return billed if is_finished else replace(billed, completion_tokens=0)


def _without_tokens(usage: Usage) -> Usage:
    return replace(usage, prompt_tokens=0, completion_tokens=0, cached_tokens=0)
