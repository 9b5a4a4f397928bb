"""The patterns of a model's format.

They hold nothing of a request, since compiled patterns are cached, and all tenants share them.
"""

import re
from collections.abc import Sequence

import regex

from sordino.app.inputs.answers.formats import USUAL_THINKING, AnswerFormat, CallFormat, Thinking
from sordino.app.inputs.answers.marks import (
    ANY_MARK,
    SPACE,
    Marks,
    atoms,
    tags_in,
    visible,
)
from sordino.app.inputs.answers.source import Pattern
from sordino.app.inputs.answers.tagged import TaggedArguments
from sordino.replicas.protocol.thoughts import Thoughts

_NAME = r"(?P<name>[\w.-]{1,64})"
_NOTHING = "(?!)"
_OWN_ENDS = {"json": "", "python": ")", "braces": "}"}


class Syntax:
    def __init__(self, form: AnswerFormat, marks: Marks, shipped: Sequence[Thinking] = ()) -> None:
        """Compile the patterns of a format.

        `shipped` are the thoughts' marks that the model's `response_template` names.
        """
        self.form, self.marks = form, marks
        usual = [each.marked(marks) for each in USUAL_THINKING]
        self.thinkings = list(dict.fromkeys(filter(None, [form.thinking, *shipped, *usual])))
        self.opens = {each: _spaced(marks.pattern(each.open)) for each in self.thinkings}
        # Plain words that the template puts before any text, such as functionary's "all".
        self._lead = "" if tags_in(form.around_text[0]) else form.around_text[0]
        self.lead = _spaced(rf"{marks.pattern(self._lead)}(?=\W)") if self._lead else None
        self._is_harmony = "<|channel|>" in marks.spelled(form.around_text[0])
        other_tags = tags_in(*form.filler, *(form.thinking or ()))
        self.calls = form.calls and CallSyntax(form.calls, marks, other_tags, self._harmony_head())
        shown_tags = [each.open for each in self.thinkings]
        if not form.reopen:  # or else a thought's close also ends every other message
            shown_tags += [each.close for each in self.thinkings]
        if self.calls:
            shown_tags += self.calls.own_tags
        self._spellings = {
            ord(mark): marks.spelled(mark) for mark in re.findall(ANY_MARK, "".join(shown_tags))
        }
        filler = "|".join(self._filler()) or _NOTHING
        call = f"(?P<call>{self.calls.start if self.calls else _NOTHING})"
        self.in_text = _spaced(filler) if form.filler else None
        self.in_text_or_call = _spaced(f"{filler}|{call}")
        closes = {each: marks.pattern(each.close) for each in self.thinkings}
        prose = self.calls.before_prose if self.calls else _NOTHING
        self.in_thought = {each: _spaced(close) for each, close in closes.items()}
        self.in_thought_or_call = {each: _spaced(f"{closes[each]}|{call}") for each in closes}
        self.in_quote = {each: _spaced(f"{closes[each]}|(?P<prose>{prose})") for each in closes}

    def shown(self, text: str) -> str:
        """Return text as a client gets it, with no control tokens but calls' and thoughts'."""
        return visible(text.translate(self._spellings))

    def open_at_end(self, prompt_end: str) -> Thinking | None:
        return next((t for t in self.thinkings if prompt_end.rstrip().endswith(t.open)), None)

    def thoughts(self, begun: Thinking | None) -> Thoughts:
        """Describe the thoughts to a replica. `begun` is the one that the prompt ends inside."""
        spelled = self.marks.spelled
        filler = [spelled(each) for each in self.form.filler]
        if self._is_harmony:
            filler.append("<|channel|>commentary<|message|>")
        if self._lead:
            filler.append(f"{self._lead}\n")
        return Thoughts(
            marks=tuple((spelled(t.open), spelled(t.close)) for t in self.thinkings),
            filler=tuple(filler),
            awaited_close=spelled(begun.close) if begun else "",
        )

    def _control(self, name: str) -> str:
        return self.marks.pattern(self.marks.marked(f"<|{name}|>"))

    def _filler(self) -> list[str]:
        filler = [self.marks.pattern(each) for each in self.form.filler]
        if self._is_harmony:  # gpt-oss also writes these, unlike its template
            channel, message = self._control("channel"), self._control("message")
            filler.append(rf"{channel}(?:commentary|final)(?! to=)[^\n]{{0,30}}?{message}")
        return filler

    def _harmony_head(self) -> str:
        """Match a call of gpt-oss, which may put its channel before its name."""
        if not self._is_harmony:
            return _NOTHING
        channel, message = self._control("channel"), self._control("message")
        to = rf"to=functions\.{_NAME}(?![\w.-])"
        either_order = rf"(?:{channel}\w{{1,12}}{SPACE}{to}|{to}{SPACE}{channel})"
        return rf"{either_order}[^{{]{{0,60}}?{message}{SPACE}(?P<next>\{{)"


class CallSyntax:
    """A head is all of a call before its arguments. A closer is a mark that follows them."""

    def __init__(
        self, form: CallFormat, marks: Marks, other_tags: list[str], other_head: str
    ) -> None:
        """Compile the patterns of a format's calls.

        `other_tags` also stand round text or thoughts, and so do not show a call. `other_head`
        matches a head that the model writes and its template does not.
        """
        self.form, self._marks = form, marks
        pairs = form.pairs
        in_pairs = [pairs.first, pairs.join, *pairs.string, *pairs.other] if pairs else []
        all_tags = tags_in(form.first, form.middle, *in_pairs, form.between or "", form.last)
        self.own_tags = [each for each in all_tags if each not in other_tags]
        self.raw_quote = marks.spelled(pairs.string[1]) if pairs and form.style == "braces" else ""
        is_tagged = pairs and form.style == "tags"
        self.tagged = TaggedArguments(pairs, form.last, marks) if pairs and is_tagged else None
        # The keys of a format that writes a whole call as one JSON object.
        keys = re.search(r'\{"(\w+)": ?"\0", ?"(\w+)": ?$', f"{form.first}\0{form.middle}")
        self.envelope_keys = (keys[1], keys[2]) if keys else None
        self._set_closers()
        self._set_heads(other_head)

    def is_spelled_out(self, head: str) -> bool:
        """Say whether a head has ordinary text in place of all its control tokens."""
        markup = self.form.first + self.form.middle
        return visible(markup) != markup and visible(head) == head

    def _set_closers(self) -> None:
        form, marks = self.form, self._marks
        own_end = _OWN_ENDS.get(form.style, "".join(tags_in(form.last)[:1]))
        last = form.last.removeprefix(own_end).rstrip()
        between = (form.between or f"{form.last} {form.first}").removeprefix(own_end)
        separator = marks.pattern(between).replace(SPACE, r"[\s;]{0,8}")
        self.next_head = _spaced(self._head(separator))
        tags = tags_in(form.last)
        # After a call's last brace, the markup up to its first tag shows that the call is whole.
        to_first_tag = "".join(last.partition(tags[0])[:2]) if tags else ""
        self.sure_end = _spaced(marks.pattern(to_first_tag) if to_first_tag else _NOTHING)
        self.closing_tag = _spaced(marks.any_of(tags))
        signs = "".join(each for each in atoms(last) if each in ("]", "`"))
        whole_last = marks.pattern(last) if last and not tags else _NOTHING
        self.closing_sign = _spaced(f"{whole_last}|[{re.escape(signs + '},;')}]")
        self.outer_brace = _spaced(r'(?:,\s*"id":\s*"\w*"\s*)?\}' if "}" in last else "")
        self._final = [each for each in tags[-1:] if each in self.own_tags]
        # A last tag that follows no other markup is only mentioned, perhaps in an argument.
        calls_end = rf"[>}})\]\ud800-\udfff]{SPACE}{marks.any_of(self._final)}"
        self.before_prose = rf"{calls_end}(?={SPACE}[^\s<\[\ud800-\udfff])"
        # Marks that show the text after a call to be more of its arguments.
        if self.tagged:
            sure, likely = self.tagged.any_tag.pattern, _NOTHING
        else:
            sure = re.escape(self.raw_quote) or _NOTHING
            likely = "[\"')=]" if form.style == "python" else r'\G\s*"|":|\}'
        self.left_after_tag = regex.compile(sure)
        self.left_before_tag = regex.compile(f"{sure}|{likely}")

    def _set_heads(self, other_head: str) -> None:
        form, marks = self.form, self._marks
        head = f"{self._head(marks.pattern(form.first))}|{other_head}"
        self.head = _spaced(head)
        openers = [each for each in tags_in(form.first, form.middle) if each in self.own_tags]
        opens_with_words = not (openers or form.is_bare)
        if opens_with_words:
            openers = [form.first.strip()]
        opener, final = marks.any_of(openers), marks.any_of(self._final)
        controls = "|".join(each for each in (*openers, *self._final) if not visible(each))
        stray = rf"{controls or _NOTHING}|(?<=[\n}}>)\]]){final}"
        # Prose that mentions a tag goes on with a space, with punctuation or with its closing tag.
        self.opening = _spaced(rf"{stray}|{opener}(?:\w| {{0,8}}(?:[\n{{\[]|<[^/]))")
        self.mention = _spaced(rf"{opener}{final}")
        self.lone_opener = _spaced(rf"{opener}\s*\Z")
        self.openers = regex.compile(rf"(?:\s*+{opener}){{0,8}}")
        tails = [form.first[form.first.index(tag) :] for tag in tags_in(form.first)]
        inner = rf"(?:{opener}\s*+){{0,8}}?{marks.any_of(tails)}"
        self.loose_head = regex.compile(rf"\s*+{self._head(inner)}")
        quoted = self._head(f"(?:{inner}|{marks.pattern(form.first)})", following='"')
        self.head_of_string = regex.compile(rf"\s*+{quoted}")
        unmarked = self._unmarked()
        self.unmarked = _spaced(unmarked)
        self.at_edge = _spaced(f"{head}|{opener}|{unmarked}")
        trigger = marks.any_of(openers[:1])
        in_text = rf"{head}|{stray}|{trigger}|(?<=\n)(?:{opener}|{unmarked})"
        if opens_with_words:  # which text may mention anywhere
            in_text = f"{head}|{stray}"
        self.start = _NOTHING if form.is_bare else in_text
        # Where a value can hold markup as it is, only a sound head shows that another call starts.
        if self.tagged or self.raw_quote:
            self.next_start = _spaced(self._head(marks.any_of(tails)))
        else:
            self.next_start = _spaced(head if form.is_bare else in_text)

    def _unmarked(self) -> str:
        """Match the start of a JSON object that looks like a call, with no tag before it."""
        if not self.envelope_keys:
            return _NOTHING
        name_key, arguments_key = (self._marks.pattern(f'"{key}"') for key in self.envelope_keys)
        return rf'\{{{SPACE}(?:{name_key}:{SPACE}"{_NAME}",{SPACE})?{arguments_key}:'

    def _head(self, before: str, following: str = "") -> str:
        """Match from `before` to the first character of the arguments, which is group `next`."""
        middle = self._marks.pattern(self.form.middle)
        if self.form.style == "tags":
            return rf"{before}{_NAME}{middle}(?P<next>[^\w.-])"
        following = following or (r"\(" if self.form.style == "python" else r"\{")
        return f"{before}{_NAME}{middle}{SPACE}(?P<next>{following})"


def _spaced(pattern: str) -> Pattern:
    """Compile a pattern that takes the white space before it too."""
    return regex.compile(f"{SPACE}(?:{pattern})")
