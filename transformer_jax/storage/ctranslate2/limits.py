"""What CTranslate2 cannot compute."""

from transformer_jax.errors import InputError
from transformer_jax.models import ModelConfig

# The values that it has for each setting of which it does not have all.
SUPPORTED_VALUES = {
    "kind": ("encoder-decoder",),
    "experts": (None,),
    "window": (None,),
    "qk_norm": (False,),  # in cross-attention it would normalise all heads together
    "token_types": (0,),
    "head": ("linear", "scaled"),
    "rope_scaling": ("none", "linear", "llama3"),
}


def check_supported(config: ModelConfig) -> None:
    """Refuses a model that CTranslate2 would not compute as we do, with the settings that are in the way."""
    unsupported = [name for name, values in SUPPORTED_VALUES.items() if getattr(config, name) not in values]
    if "kind" in unsupported:
        raise InputError(
            f"--format ctranslate2 is for translators, and this model has model.kind={config.kind}: "
            "export it with --format huggingface, which CTranslate2's own converter reads"
        )
    if unsupported:
        settings = ", ".join(f"model.{name}={getattr(config, name)}" for name in unsupported)
        raise InputError(f"CTranslate2 cannot compute a translator with {settings}")
