"""Real chat templates, from trl's package, on a tokenizer of bytes and their control tokens."""

import json
import re
import tempfile
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

from sordino.app.inputs.prompts import PromptEncoder
from sordino.app.protocol.frames import Frame
from sordino.app.protocol.request import Request
from sordino.replicas.model.text import Detokenizer
from sordino.replicas.protocol.tokens import Token
from tests.replicas.models import byte_level_tokenizer

_CONTROL = r'<\|[\w:"]+\|?>|<\w+\|>|<｜[\w▁]+｜>|｜DSML｜|\[/?[A-Z_]{4,}\]'
_ENDS = (
    "</s> <|im_end|> <|eot_id|> <|eot|> <|call|> <|return|> <turn|> <|tool_response> </assistant> "
    "<｜end▁of▁sentence｜> <|content_model_end_sampling|> <|END_OF_TURN_TOKEN|> <|end_of_text|>"
)


def real_template(name):
    return distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text()


def real_template_names():
    """All that are a model's own. trl's variants for training are not."""
    files = distribution("trl").locate_file("trl/chat_templates").glob("*.jinja")
    return sorted(each.stem for each in files if not each.stem.endswith("_training"))


@cache
def shared_model(template):
    """Learn a template once, for the tests that plant no flaw and need none of its files."""
    with tempfile.TemporaryDirectory() as folder:
        return Model(Path(folder), template)


class Model:
    """`tags` are added tokens that are not control tokens, as Qwen's `<think>` is."""

    def __init__(self, folder, template, tags=(), **config):
        self.tokenizer = tokenizer = byte_level_tokenizer()
        ends = [each for each in _ENDS.split() if each in template or each == "</s>"]
        tokenizer.add_special_tokens(sorted({*re.findall(_CONTROL, template), *ends, "<s>"}))
        tokenizer.add_tokens(list(tags))
        folder.mkdir(exist_ok=True)
        tokenizer.save(str(folder / "tokenizer.json"))
        config |= {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
        config |= {"bos_token": "<s>", "eos_token": "</s>"}
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
        self.ends = list(map(tokenizer.token_to_id, ends))
        self.encoder = PromptEncoder(str(folder), tokenizer.get_vocab_size(), self.ends)

    def ids(self, text):
        return self.tokenizer.encode(text).ids

    def prompt(self, messages, **fields):
        """The text that the model is given for a chat."""
        return self.tokenizer.decode(self.prompt_ids(messages, **fields), skip_special_tokens=False)

    def prompt_ids(self, messages, **fields):
        return self.encoder._encode(Request(messages=messages, **fields))

    def structure(self, request, takes_grammars=True):
        return self.encoder._structure(request, self.encoder._encode(request), takes_grammars)

    def read(self, request, text, frame_tokens=1, reason="stop", takes_grammars=True):
        """The message that a client puts together, if the model writes that text."""
        parser = self.structure(request, takes_grammars).parser(False)
        stream = Detokenizer(self.encoder.vocabulary, (), ())
        tokens = [
            *(Token(each, stream.push(each)) for each in self.ids(text)),
            Token(self.ends[0], ""),
        ]
        frames = [
            parser.parsed(
                Frame(
                    "",
                    tokens[at : at + frame_tokens],
                    reason if at + frame_tokens >= len(tokens) else None,
                )
            )
            for at in range(0, len(tokens), frame_tokens)
        ]
        calls = []
        for piece in (piece for frame in frames for piece in frame.tool_calls):
            calls += [[piece.name, ""]] * bool(piece.name)
            calls[piece.index][1] += piece.arguments
        texts = ("".join(getattr(f, name) for f in frames) for name in ("reasoning", "text"))
        return (*texts, [tuple(each) for each in calls], frames[-1].finish_reason)

    def allows(self, request, text):
        matcher = self.encoder._grammars.matcher(self.structure(request).grammar)
        return matcher.consume_tokens(self.ids(text)) and matcher.is_accepting()
