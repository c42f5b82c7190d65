"""The families of Hugging Face models that we import and export, one file each.

A family is a subclass of its architecture's base (`DecoderFamily`, `EncoderFamily` or `EncoderDecoderFamily`), or of a
family that it resembles. `family.py` explains every table and hook.
"""

from collections.abc import Sequence

from transformer_jax.storage.huggingface.families import (
    bart,
    bert,
    distilbert,
    gemma,
    gpt2,
    llama,
    m2m100,
    marian,
    mbart,
    mistral,
    mixtral,
    mt5,
    qwen,
    qwen_moe,
    roberta,
    t5,
)
from transformer_jax.storage.huggingface.families.family import Family

# Export takes the first that can express the model, so a family stands before the relatives that extend it.
FAMILIES: tuple[Family, ...] = (
    gpt2.GPT2(),
    qwen.Qwen2(),  # before Llama, which needs more biases for the same model
    llama.Llama(),
    mistral.Mistral(),
    mistral.Ministral(),
    qwen.Qwen3(),
    gemma.Gemma2(),
    gemma.Gemma3(),
    gemma.Gemma3WithImages(),
    mixtral.Mixtral(),
    qwen_moe.Qwen3Moe(),
    *bert.FAMILIES,
    *roberta.FAMILIES,
    *distilbert.FAMILIES,
    marian.Marian(),
    t5.T5(),
    mt5.MT5(),
    bart.Bart(),
    mbart.MBart(),
    m2m100.M2M100(),
)


def find_family(model_type: str | None, architectures: Sequence[str]) -> Family:
    """The family for those two keys of a config.json. Families that differ in their head may share a `model_type`."""
    candidates = [family for family in FAMILIES if family.model_type == model_type]
    if not candidates:
        known = ", ".join(dict.fromkeys(family.model_type for family in FAMILIES))
        raise ValueError(f"model_type {model_type!r} is not supported, only {known}")
    for architecture in architectures:
        known = ", ".join(family.architectures[0] for family in candidates)
        candidates = [family for family in candidates if architecture in family.architectures]
        if not candidates:
            raise ValueError(f"the architecture {architecture} is not supported, only {known}")
    return candidates[0]


def families_of_kind(kind: str) -> list[Family]:
    """The families that a model of this kind may be exported as."""
    return [family for family in FAMILIES if family.kind == kind and family.exports]
