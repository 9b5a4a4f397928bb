"""Loads the tokenizer and the chat template of each model that an ingress serves."""

import asyncio
import logging
from collections.abc import Callable

from sordino.app.inputs.model_files import Model
from sordino.app.inputs.prompts import PromptEncoder
from sordino.app.protocol.errors import SetupError

_log = logging.getLogger(__name__)

_RETRY_S = 10


class EncoderLoader:
    def __init__(self) -> None:
        self.loaded: dict[Model, PromptEncoder] = {}

    async def load(self, model: Model, is_serving: Callable[[], bool]) -> None:
        """Load a model's encoder, unless it is loaded already.

        An ingress that is serving keeps trying and raises nothing, since a model that this node
        cannot get must not end the service of the others.
        """
        while model not in self.loaded:
            try:
                self.loaded[model] = await asyncio.to_thread(_read_encoder, model)
            except SetupError as error:
                if not is_serving():
                    raise
                _log.error("The last config stays in force, since %s", error)
                await asyncio.sleep(_RETRY_S)


def _read_encoder(model: Model) -> PromptEncoder:
    folder = model.folder_here(weights=False)
    return PromptEncoder(folder, model.vocab_size, model.eos_ids, model.embedder)
