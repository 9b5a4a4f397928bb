"""Token ids that are sent to an embedding model in place of text."""

from pathlib import Path

import pytest

from sordino.app.inputs.model_files import find_model
from sordino.app.inputs.prompts import PromptEncoder
from sordino.app.protocol.errors import ApiError
from sordino.app.protocol.request import EmbedRequest
from tests.replicas.models import MINILM, download


@pytest.fixture(scope="module")
def encode():
    model = find_model(download(MINILM), Path(), backend="embedder")
    encoder = PromptEncoder(model.folder, model.vocab_size, embedder=model.embedder)

    async def ids_of(**fields):
        return (await encoder.encode_inputs(EmbedRequest(**fields), "a", 4096)).ids

    return ids_of


async def test_another_tokenizers_ids_are_refused_though_the_model_has_them_all(encode):
    with pytest.raises(ApiError, match=r"input\.0: .* check_embedding_ctx_length=False"):
        await encode(input_ids=[[15339, 1917]])


@pytest.mark.parametrize("cut_to", [None, 4])
async def test_the_models_own_ids_are_treated_as_their_text_is(encode, cut_to):
    text = "The ferry leaves at nine."
    from_ids = await encode(
        input_ids=await encode(input_texts=[text]), truncate_prompt_tokens=cut_to
    )
    assert from_ids == await encode(input_texts=[text], truncate_prompt_tokens=cut_to)
