"""The families of Hugging Face models that we import and export, one file each.

A family is a subclass of its architecture's base (`DecoderFamily`, `EncoderFamily` or `EncoderDecoderFamily`), or of a
family that it resembles. `family.py` explains every table and hook.
"""

from transformer_jax.storage.huggingface.families import bert, gpt2, llama, marian, t5
from transformer_jax.storage.huggingface.families.family import Family

# Export takes the first that can express the model, so a family stands before the relatives that extend it.
FAMILIES: tuple[Family, ...] = (
    gpt2.GPT2(),
    llama.Llama(),
    bert.Bert(),
    marian.Marian(),
    t5.T5(),
)


def families_of_kind(kind: str) -> list[Family]:
    return [family for family in FAMILIES if family.kind == kind]
