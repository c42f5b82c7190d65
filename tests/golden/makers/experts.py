"""The golden mixtures of experts. Each is saved twice: with a tensor for each expert's matrix, and fused."""

import shutil

import torch
import transformers as tf
from makers.common import GOLDEN
from makers.decoders import SIZES, make, mistral_tokenizer, qwen_tokenizer, version_4


def save_fused(name):
    """The same weights as fused.safetensors, under the names that transformers 5 has in memory."""
    folder = GOLDEN / name
    tf.AutoModelForCausalLM.from_pretrained(folder).save_pretrained(folder / "fused", save_original_format=False)
    (folder / "fused" / "model.safetensors").rename(folder / "fused.safetensors")
    shutil.rmtree(folder / "fused")


def main():
    sizes = SIZES | {"intermediate_size": 8}  # torch's grouped matmul needs rows of a multiple of 16 bytes
    mixtral = tf.MixtralConfig(num_local_experts=3, num_experts_per_tok=2, sliding_window=5, **sizes)
    make("mixtral", tf.MixtralForCausalLM(mixtral), mistral_tokenizer, edit=version_4)
    save_fused("mixtral")

    experts = {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 4, "norm_topk_prob": False}
    qwen = tf.Qwen3MoeConfig(use_sliding_window=True, sliding_window=7, **experts, **SIZES)
    make("qwen3-moe", tf.Qwen3MoeForCausalLM(qwen), qwen_tokenizer, torch.float16)
    save_fused("qwen3-moe")
