"""What the families of encoder-only models share."""

from transformer_jax.storage.huggingface.families.family import Family


class EncoderFamily(Family):
    kind = "encoder"
    unused_fields = ("start_token", "decoder_layers")
    is_causal = False
    generates = False
    marks_text_start = True
    marks_text_end = True
