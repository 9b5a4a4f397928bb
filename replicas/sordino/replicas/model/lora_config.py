"""Reads adapter_config.json as PEFT does. What would make it more than plain LoRA is refused."""

import math
from typing import Any

from sordino.replicas.model.layer_patterns import PatternError, first_matches
from sordino.replicas.protocol.adapters import AdapterLimits, LinearLayer

# PEFT computes more than B(Ax) for these.
_VARIANTS = (
    "use_dora use_qalora use_bdlora lora_bias modules_to_save layer_replication target_parameters "
    "trainable_token_indices alora_invocation_tokens arrow_config kasa_config monteclora_config"
)
# These are named as PEFT names its variants, and are served or matter only in training.
_NO_VARIANTS = (
    "use_rslora loftq_config eva_config corda_config astra_config lora_ga_config velora_config "
    "megatron_config runtime_config"
)
# With any other, PEFT changes the model's own weights as it loads the adapter.
_PLAIN_INITS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "lora_ga", "nora")
# How PEFT matches a key of rank_pattern, and a target_modules that is one string.
_AT_THE_END, _WHOLE = r"(.*\.)?({})$", r"(?:{})\Z"


class AdapterError(Exception):
    """The adapter cannot be served. The message says why."""


class LoraConfig:
    def __init__(self, fields: dict[str, Any], limits: AdapterLimits) -> None:
        self._fields, self._limits = fields, limits
        self._layers = [layer.name for layer in limits.layers]
        if (kind := fields.get("peft_type")) != "LORA":
            raise AdapterError(f"its peft_type is {shown(kind)}, and only LORA is served")
        for name in filter(fields.get, _VARIANTS.split()):
            raise AdapterError(f"it sets {name}, and only plain LoRA is served")
        if fields.get("bias") not in (None, "none"):
            raise AdapterError("it sets bias, and only plain LoRA is served")
        if str(init := fields.get("init_lora_weights")).lower() not in _PLAIN_INITS:
            raise AdapterError(
                f"init_lora_weights {shown(init)} changes the model's own weights. Save it with "
                "PEFT's path_initial_model_for_weight_conversion"
            )
        self._ranks = self._by_layer("rank_pattern", fields.get("r"))
        self._alphas = self._by_layer("alpha_pattern", fields.get("lora_alpha"))

    def rank_and_scale(self, layer: str) -> tuple[int, float]:
        rank, alpha = self._ranks[layer], self._alphas[layer]
        if type(rank) is not int or rank < 1:
            raise AdapterError("adapter_config.json needs a positive whole number for r")
        if rank > self._limits.max_rank:
            most = self._limits.max_rank
            raise AdapterError(f"its rank is {rank}, and the pool's adapters.max_rank is {most}")
        if type(alpha) not in (int, float) or not abs(alpha) < 1e9:
            raise AdapterError("adapter_config.json needs a number for lora_alpha")
        return rank, alpha / (math.sqrt(rank) if self._fields.get("use_rslora") else rank)

    def check_nothing_is_missing(self, changed: list[LinearLayer]) -> None:
        """Refuse an adapter for a shallower model of the same width, whose shapes are right."""
        is_narrowed = self._fields.get("layers_to_transform") is not None or self._fields.get(
            "exclude_modules"
        )
        if is_narrowed or not isinstance(self._fields.get("target_modules"), list):
            return
        missing = self._named_by("target_modules") - {layer.name for layer in changed}
        for name in filter(missing.__contains__, self._layers):
            raise AdapterError(f"it lacks {name}, which its target_modules name")

    def check_peft_would_agree(self, changed: list[LinearLayer]) -> None:
        """Refuse a variant that is newer than this code, and weights that PEFT would leave out."""
        for name in filter(self._fields.get, self._fields):
            is_variant = name.startswith("use_") or name.endswith("_config")
            if is_variant and name not in _NO_VARIANTS.split():
                raise AdapterError(f"it sets {shown(name)}, and only plain LoRA is served")
        targeted = self._targeted() - self._named_by("exclude_modules")
        for layer in changed:
            if layer.name not in targeted:
                raise AdapterError(
                    f"it holds weights for {layer.name}, which its target_modules, "
                    "exclude_modules or layers_to_transform leave out"
                )

    def _targeted(self) -> set[str]:
        targets = self._fields.get("target_modules")
        if targets in (None, "all-linear"):
            return set(self._layers)
        named, depths = self._named_by("target_modules"), self._fields.get("layers_to_transform")
        if isinstance(targets, str) or depths in (None, []):
            return named
        wanted = set(map(str, depths if isinstance(depths, list) else [depths]))
        return {name for name in named if name in targets or _depth(name) in wanted}

    def _named_by(self, setting: str) -> set[str]:
        """Return the layers that a list of names' ends, or one regular expression, picks."""
        given = self._fields.get(setting) or []
        if isinstance(given, str):
            return set(self._matches(setting, [given], _WHOLE))
        if not isinstance(given, list):
            raise AdapterError(f"{setting} must be a list of names, or a regular expression")
        ends = tuple(f".{each}" for each in given)
        return {name for name in self._layers if f".{name}".endswith(ends)}

    def _by_layer(self, setting: str, default: Any) -> dict[str, Any]:
        """Return each layer's value: that of the first pattern that it matches, or the default."""
        given = self._fields.get(setting) or {}
        if not isinstance(given, dict) or len(given) > 2 * len(self._layers):
            raise AdapterError(f"{setting} must map some of the model's layers to numbers")
        matches = self._matches(setting, list(given), _AT_THE_END)
        return {name: given[matches[name]] if name in matches else default for name in self._layers}

    def _matches(self, setting: str, patterns: list[str], form: str) -> dict[str, str]:
        try:
            found = first_matches(patterns, self._layers, form)
        except PatternError as error:
            raise AdapterError(f"{setting} {error}") from None
        pairs = zip(self._layers, found, strict=True)
        return {name: patterns[index] for name, index in pairs if index is not None}


def _depth(layer: str) -> str:
    return next(filter(str.isdigit, layer.split(".")), "")


def shown(text: object) -> str:
    """Quote what a tenant wrote, for an operator's terminal or log."""
    return ascii(text)[:200]
