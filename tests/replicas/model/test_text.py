import random
from pathlib import Path

import pytest
import torch

from sordino.replicas.engine.output_processor import OutputProcessor
from sordino.replicas.executor.draws import Draw
from sordino.replicas.executor.sampling import choose
from sordino.replicas.model.text import Vocabulary
from tests.replicas.models import (
    EOS,
    SMOLLM,
    VOCAB_SIZE,
    byte_level_tokenizer,
    download,
    make_request,
    sentencepiece_tokenizer,
)

TEXT = " we saw a café in 東京 🍕 and went away"


@pytest.fixture(scope="module", params=[byte_level_tokenizer, sentencepiece_tokenizer])
def vocabulary(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"
    request.param().save(str(path))
    return Vocabulary(path)


def continuation(vocabulary, text):
    prompt = vocabulary.tokenizer.encode("so").ids
    return vocabulary.tokenizer.encode("so" + text).ids[len(prompt) :]


def force(vocabulary, tokens, prompt=None, eos=EOS, **sampling):
    """The frames of a job whose model chooses `tokens`."""
    request = make_request(prompt or vocabulary.tokenizer.encode("so").ids, len(tokens), **sampling)
    output = OutputProcessor(request, vocabulary, frozenset([eos]))
    frames = []
    for token in tokens:
        logits = torch.zeros(1, max(VOCAB_SIZE, token + 1))
        logits[0, token] = 5
        (choice,) = choose(logits, [Draw(request.sampling, position=0)])
        frames.append(output.next_token(choice))
        if frames[-1].finish_reason:
            break
    return frames


def joined(frames):
    return "".join(frame.text for frame in frames)


def test_characters_come_whole_and_the_leading_space_stays(vocabulary):
    frames = force(vocabulary, continuation(vocabulary, TEXT))
    assert joined(frames) == TEXT
    assert "" in [frame.text for frame in frames]
    assert [frame.finish_reason for frame in frames] == [None] * (len(frames) - 1) + ["length"]


def test_a_text_that_starts_with_the_output_gains_no_space(vocabulary):
    assert joined(force(vocabulary, vocabulary.tokenizer.encode("we go").ids, [EOS])) == "we go"


@pytest.mark.slow
def test_every_substring_as_a_stop_string(vocabulary):
    tokens = continuation(vocabulary, TEXT)
    for start in range(len(TEXT)):
        for end in range(start + 1, len(TEXT) + 1):
            frames = force(vocabulary, tokens, stop=("never", TEXT[start:end]))
            assert joined(frames) == TEXT[: TEXT.index(TEXT[start:end])]
            assert frames[-1].finish_reason == "stop"


def test_a_stop_string_split_at_every_position_of_real_tokens():
    vocabulary = Vocabulary(Path(download(SMOLLM)) / "tokenizer.json")
    text = "Then 終わりSTOP here and more"
    for split in range(len(text)):
        tokens = [
            t
            for part in (text[:split], text[split:])
            for t in vocabulary.tokenizer.encode(part).ids
        ]
        frames = force(vocabulary, tokens, eos=2, stop=("and", "わりSTOP here"), logprobs=0)
        assert joined(frames) == "Then 終"
        assert b"".join(frame.logprob.utf8 for frame in frames) == "Then 終わりSTOP here".encode()


def test_a_false_start_of_a_stop_string_is_released(vocabulary):
    frames = force(vocabulary, continuation(vocabulary, " aab aa"), stop=("aac", ""))
    assert (joined(frames), frames[-1].text, frames[-1].finish_reason) == (
        " aab aa",
        "aa",
        "length",
    )


def test_eos_has_no_text_of_its_own_but_flushes_what_is_held(vocabulary):
    tokens = [*continuation(vocabulary, " we"), EOS, *continuation(vocabulary, " went")]
    frames = force(vocabulary, tokens, ignore_eos=False, stop=("ex",))
    assert (frames[-1].id, frames[-1].text, frames[-1].finish_reason) == (EOS, "e", "stop")
    assert joined(force(vocabulary, tokens, ignore_eos=True)) == " we went"
    assert joined(force(vocabulary, tokens, eos=-1)) == " we went"  # special, so skipped


def test_a_character_cut_off_by_the_limit_is_flushed(vocabulary):
    text = joined(force(vocabulary, continuation(vocabulary, " a東")[:-1]))
    assert text.startswith(" a\ufffd")


def test_logprobs_carry_each_tokens_own_bytes(vocabulary):
    frames = force(vocabulary, [*continuation(vocabulary, TEXT), VOCAB_SIZE - 1], logprobs=1)
    assert b"".join(frame.logprob.utf8 for frame in frames) == TEXT.encode()
    assert all(frame.alternatives == (frame.logprob,) for frame in frames)


def test_random_tokens_lose_no_valid_text(vocabulary):
    source = random.Random(0)
    for _ in range(300):
        noise = source.choices(range(VOCAB_SIZE), k=12)
        text = joined(force(vocabulary, noise + continuation(vocabulary, " we went")))
        assert text.endswith(" we went")
        if vocabulary.tokenizer.normalizer is None:  # byte-level decoding never takes text back
            assert text == vocabulary.tokenizer.decode(noise) + " we went"
