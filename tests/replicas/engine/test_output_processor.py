import pytest

from sordino.replicas.engine.output_processor import OutputProcessor
from sordino.replicas.model.text import Vocabulary
from sordino.replicas.protocol.outputs import Choice
from tests.replicas.models import EOS, byte_level_tokenizer, make_request


@pytest.mark.parametrize(("piece", "text"), [("Ģ", "\ufffd"), ("<control>", "")])
def test_a_forced_run_of_tokens_without_text_does_not_slow_each_step(tmp_path, piece, text):
    """Whatever is undecoded is decoded again at each token, on the engine's thread."""
    (tokenizer := byte_level_tokenizer()).add_special_tokens(["<control>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    vocabulary, token = Vocabulary(tmp_path / "tokenizer.json"), tokenizer.token_to_id(piece)
    output, texts = OutputProcessor(make_request([1], 1000), vocabulary, frozenset([EOS])), []
    for _ in range(1000):
        texts.append(output.next_token(Choice(token)).text)
        assert len(output._text._undecoded) <= 256
    assert "".join(texts) == text * 1000
