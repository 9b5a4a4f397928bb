"""Text that waits for a later frame keeps its place among calls, and shows in no frame's size."""

from itertools import groupby

from hypothesis import given
from hypothesis import strategies as st

from sordino.app.protocol.frames import Collector, Frame, ToolCall
from sordino.app.release.carry_over import CarryOver
from tests.app.inputs.templates import Model, real_template
from tests.app.release.test_default_padding import CALL_START, over_grpc, saying
from tests.virtual_clock import run


def in_order(parts):
    """Join neighbouring parts of one text or one call."""
    runs = groupby(parts, lambda part: part.index if isinstance(part, ToolCall) else None)
    return [(of, "".join(getattr(part, "arguments", part) for part in own)) for of, own in runs]


@given(st.lists(st.tuples(st.booleans(), st.text(min_size=1, max_size=70))), st.integers(0, 30))
def test_text_never_moves_before_an_earlier_call(written, empty_frames):
    async def write():
        writer = CarryOver(sent, 32)
        for frame in frames:
            await writer.write(frame)

    parts = [
        ToolCall("id", "name", text, index) if is_call else text
        for index, (is_call, text) in enumerate(written)
    ]
    frames = [Frame(p, ()) if isinstance(p, str) else Frame("", (), tool_calls=(p,)) for p in parts]
    frames += [*[Frame("", ())] * empty_frames, Frame("", (), "stop")]
    sent = Collector()
    run(write())

    assert in_order(p for frame in sent.frames for p in frame.text_and_calls()) == in_order(parts)
    # A chat's client reads a frame's text before its calls.
    as_read = [
        part for frame in sent.frames[:-1] for part in (frame.text, *frame.tool_calls) if part
    ]
    assert as_read == [part for frame in sent.frames[:-1] for part in frame.text_and_calls()]


async def test_a_sensitive_tenants_frames_keep_one_size_when_a_thought_holds_a_call(tmp_path):
    def call(word, count=200):
        return [CALL_START, *[word] * count, '"}}', "\n</tool_call>"]

    async def sizes_and_text(*says):
        front.says = ["<think>", *says]
        return await over_grpc(front, True, None, True)

    model = Model(tmp_path, real_template("qwen3"))
    async with saying(model, tenant={"sensitive": True}) as front:
        sizes, text = await sizes_and_text(*call("x" * 9), " no", *["."] * 20, "</think>", "So.")
        assert len(set(sizes[:-1])) == 1
        assert text == "".join(call("x" * 9)) + " no" + "." * 20 + "So."

        # A call that ends the thought comes in the last frame, which is padded for every token.
        # With 40 tokens, only the long words outgrow a frame's usual room.
        for count in (40, 200):
            short, long = [(await sizes_and_text(*call(w, count)))[0] for w in ("x", "x" * 11)]
            assert short == long
            assert len(set(long[:-1])) == 1
