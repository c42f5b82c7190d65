"""The golden relatives of Llama: its RoPE scalings, Mistral, Qwen and Gemma, each with its family's kind of tokenizer.

Each folder also gets greedy.json: transformers' greedy text, which runs past the window.
"""

import json

import tokenizers
import torch
import transformers as tf
from makers.common import ENGLISH, TEXTS, VOCAB, save_logits, save_random, save_tokens, trained
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
    "intermediate_size": 10,
    "max_position_embeddings": 64,
    "rms_norm_eps": 0.01,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
WINDOWED, FULL = "sliding_attention", "full_attention"
PROMPT = "The cat sat on the mat."
NEW_TOKENS = 16
# Digits, contractions, line breaks and runs of spaces are where these pipelines differ.
HARD_TEXTS = [*TEXTS, " The cafe\u0301 doesn't  run:\n\n1234 34", "the\n  dog  "]
LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def learn_merges(pipeline, size, special_tokens=()):
    """A vocabulary and its merges, for the words that this pipeline splits a text into."""
    trainer = trainers.BpeTrainer(vocab_size=size, special_tokens=list(special_tokens), show_progress=False)
    learner = tokenizers.Tokenizer(models.BPE())
    learner.normalizer = pipeline.normalizer
    learner.pre_tokenizer = pipeline.pre_tokenizer
    learner.train_from_iterator([*ENGLISH, *HARD_TEXTS], trainer)
    model = json.loads(learner.to_str())["model"]
    return {"vocab": model["vocab"], "merges": [tuple(merge) for merge in model["merges"]]}


def llama3_tokenizer(folder):
    words = pre_tokenizers.Split(tokenizers.Regex(LLAMA3_WORDS), "isolated")
    tokenizer = trained(
        models.BPE(ignore_merges=True),
        trainers.BpeTrainer(vocab_size=60, initial_alphabet=["Ċ", ":", "Ì", "ģ"], show_progress=False),
        pre_tokenizer=pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)]),
        decoder=decoders.ByteLevel(),
    )
    start, end = "<|begin_of_text|>", "<|eot_id|>"
    tokenizer.add_special_tokens([start, end])
    template = processors.TemplateProcessing(f"{start} $A", special_tokens=[(start, tokenizer.token_to_id(start))])
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(trim_offsets=False), template])
    tf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token=start, eos_token=end).save_pretrained(folder)


def mistral_tokenizer(folder):
    pieces = learn_merges(tf.LlamaTokenizer().backend_tokenizer, 60, ["<unk>", "<s>", "</s>"])
    tf.LlamaTokenizer(**pieces, add_bos_token=True).save_pretrained(folder)


def qwen_tokenizer(folder):
    pieces = learn_merges(tf.Qwen2Tokenizer().backend_tokenizer, 60)
    tokenizer = tf.Qwen2Tokenizer(**pieces, unk_token=None, eos_token="<|im_end|>")
    tokenizer.add_tokens(["<think>"])
    tokenizer.save_pretrained(folder)


def gemma_tokenizer(folder, size=60, extra_special_tokens=()):
    special = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"]
    pieces = learn_merges(tf.GemmaTokenizer().backend_tokenizer, size, special)
    tokenizer = tf.GemmaTokenizer(**pieces, add_bos_token=True)
    tokenizer.add_tokens(list(extra_special_tokens), special_tokens=True)
    tokenizer.save_pretrained(folder)


def gemma3_tokenizer(folder):
    """As in Gemma 3 1B, the token for images has no row in the model."""
    gemma_tokenizer(folder, VOCAB, ["<image_soft_token>"])


def version_4(config):
    """The keys as version 4 of transformers spells them. The defaults stand in for `layer_types`."""
    config.pop("layer_types", None)
    rope = config.pop("rope_parameters")
    if FULL in rope:
        config["rope_local_base_freq"] = rope[WINDOWED]["rope_theta"]
        config["sliding_window_pattern"] = config.pop("_sliding_window_pattern")
        rope = rope[FULL]
    config["rope_theta"] = rope.pop("rope_theta")
    return config | {"rope_scaling": None if rope["rope_type"] == "default" else rope}


def make(name, model, write_tokenizer, dtype=torch.bfloat16, edit=dict):
    folder = save_random(name, model, write_tokenizer, dtype, edit)
    model = type(model).from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()
    save_logits(folder, model, length=40)
    save_tokens(folder, HARD_TEXTS)

    tokenizer = tf.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer(PROMPT, return_tensors="pt").input_ids
    no_text = [token for token in range(VOCAB) if token >= len(tokenizer) or token in tokenizer.all_special_ids]
    generation = {"do_sample": False, "max_new_tokens": NEW_TOKENS, "suppress_tokens": no_text}
    (folder / "generation_config.json").write_text(json.dumps(generation) + "\n")
    output = model.generate(prompt, **generation)[0]
    greedy = {"prompt": PROMPT, "prompt_ids": prompt[0].tolist(), "text": tokenizer.decode(output)}
    greedy["text"] = greedy["text"].removeprefix(tokenizer.decode(prompt[0]))
    (folder / "greedy.json").write_text(json.dumps(greedy) + "\n")
    for name in "tokenizer.json", "tokenizer_config.json":  # without indentation, they are half the size
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text())) + "\n")


def main():
    rope = {"rope_type": "llama3", "rope_theta": 50.0, "factor": 4.0, "original_max_position_embeddings": 32}
    rope |= {"low_freq_factor": 0.5, "high_freq_factor": 3.0}
    llama = tf.LlamaConfig(rope_parameters=rope, **SIZES)
    make("llama3", tf.LlamaForCausalLM(llama), llama3_tokenizer, edit=version_4)

    rope = {"rope_type": "linear", "rope_theta": 200.0, "factor": 2.5}
    mistral = tf.MistralConfig(sliding_window=5, rope_parameters=rope, **SIZES)
    make("mistral", tf.MistralForCausalLM(mistral), mistral_tokenizer, torch.float16)

    rope = {"rope_type": "yarn", "rope_theta": 30.0, "factor": 2.0, "original_max_position_embeddings": 32}
    rope |= {"beta_slow": 0.8, "beta_fast": 3.0, "mscale": 2.0, "mscale_all_dim": 0.5}
    ministral = tf.MinistralConfig(sliding_window=6, layer_types=[WINDOWED, FULL], rope_parameters=rope, **SIZES)
    make("ministral", tf.MinistralForCausalLM(ministral), mistral_tokenizer)

    rope = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 16}
    windows = {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}
    qwen2 = tf.Qwen2Config(rope_parameters=rope, **windows, **SIZES)
    make("qwen2", tf.Qwen2ForCausalLM(qwen2), qwen_tokenizer, edit=version_4)

    rope |= {"attention_factor": 1.3}
    qwen3 = tf.Qwen3Config(rope_parameters=rope, layer_types=[WINDOWED, FULL], **windows, **SIZES)
    make("qwen3", tf.Qwen3ForCausalLM(qwen3), qwen_tokenizer)

    gemma = SIZES | {"num_hidden_layers": 3, "sliding_window": 5, "query_pre_attn_scalar": 5}
    caps = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0}
    gemma2 = tf.Gemma2Config(rope_theta=300.0, tie_word_embeddings=False, **caps, **gemma)
    make("gemma2", tf.Gemma2ForCausalLM(gemma2), gemma_tokenizer, edit=version_4)

    gemma |= {"rope_theta": 400.0, "rope_local_base_freq": 20.0, "sliding_window_pattern": 3}
    gemma |= {"rope_scaling": {"rope_type": "linear", "factor": 3.0}}
    gemma3 = tf.Gemma3TextConfig(final_logit_softcapping=6.0, **gemma)
    make("gemma3", tf.Gemma3ForCausalLM(gemma3), gemma3_tokenizer)

    vision = {"hidden_size": 2, "intermediate_size": 2, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision |= {"image_size": 2, "patch_size": 1, "vision_use_head": False}
    both = tf.Gemma3Config(text_config=gemma, vision_config=vision, mm_tokens_per_image=1)
    model = tf.Gemma3ForConditionalGeneration(both)
    make("gemma3-images", model, gemma_tokenizer, edit=lambda c: c | {"text_config": version_4(c["text_config"])})
