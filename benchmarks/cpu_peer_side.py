"""The peers' half of cpu_peers.py. It runs under their Python, which has no JAX."""

import ctypes
import logging
import math
import os
import statistics
import sys
import time
from pathlib import Path

import numpy as np

# The `tiny` recipe's shape.
WIDTH = 128
HEADS = 4
FF_WIDTH = 192
VOCAB_SIZE = 6000
DROPOUT = 0.07

WARMUP_STEPS = 5
TIMED_STEPS = 40
CORES = len(os.sched_getaffinity(0))
FASTEST_BATCH_SIZE = {"float32": 64, "int8": 32}  # CTranslate2's, of 8, 16, 32 and 64 sentences


def train(batch_file, mode, dtype):
    """Prints the target tokens per second of a PyTorch model of the `tiny` shape."""
    import torch
    from torch import nn
    from torch.nn import functional

    def rotate(x, angles):
        a, b = x.chunk(2, -1)
        return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1).to(x.dtype)

    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.RMSNorm(WIDTH)
            self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

        def forward(self, x, mask, angles=None, memory=None):
            y = self.norm(x)
            attended = y if memory is None else memory
            projections = self.q(y), self.k(attended), self.v(attended)
            q, k, v = (z.unflatten(-1, (HEADS, -1)).transpose(1, 2) for z in projections)
            if memory is None:
                q, k = rotate(q, angles), rotate(k, angles)
            y = functional.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)
            return x + functional.dropout(self.out(y), DROPOUT)

    class FeedForward(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.RMSNorm(WIDTH)
            self.up = nn.Linear(WIDTH, 2 * FF_WIDTH, bias=False)
            self.down = nn.Linear(FF_WIDTH, WIDTH, bias=False)

        def forward(self, x):
            gate, up = self.up(self.norm(x)).chunk(2, -1)
            return x + functional.dropout(self.down(functional.silu(gate) * up), DROPOUT)

    class Tiny(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(VOCAB_SIZE, WIDTH)
            self.norms = nn.ModuleList(nn.RMSNorm(WIDTH) for _ in range(2))
            nn.init.normal_(self.embed.weight, std=WIDTH**-0.5)
            self.encoder = nn.ModuleList(nn.ModuleList([Attention(), FeedForward()]) for _ in range(3))
            self.decoder = nn.ModuleList(nn.ModuleList([Attention(), Attention(), FeedForward()]) for _ in range(3))

        def forward(self, source, target, labels, same_segment, angles):
            memory, x = (functional.dropout(self.embed(ids) * WIDTH**0.5, DROPOUT) for ids in (source, target))
            for self_attention, feed_forward in self.encoder:
                memory = feed_forward(self_attention(memory, same_segment, angles))
            memory = self.norms[0](memory)
            causal = same_segment.tril()
            for self_attention, cross_attention, feed_forward in self.decoder:
                x = self_attention(x, causal, angles)
                x = cross_attention(x, same_segment, memory=memory)
                x = feed_forward(x)
            logits = functional.linear(self.norms[1](x), self.embed.weight)
            return functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), label_smoothing=0.1)

    batch = {name: torch.from_numpy(array).long() for name, array in np.load(batch_file).items()}
    same_segment = batch["source_segment_ids"][:, None, :, None] == batch["source_segment_ids"][:, None, None, :]
    positions = same_segment.tril().sum(-1, keepdim=True) - 1
    angles = positions * 10_000 ** -torch.arange(0, 1, 2 * HEADS / WIDTH)
    model = Tiny()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    forward = torch.compile(model) if mode == "compiled" else model
    seconds = []
    for _ in range(WARMUP_STEPS + TIMED_STEPS):
        began = time.perf_counter()
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == "bfloat16"):
            loss = forward(batch["source"], batch["target"], batch["labels"], same_segment, angles)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - began)
    print(batch["labels"].numel() / statistics.median(seconds[WARMUP_STEPS:]))


def convert(name, folder, dtype):
    import ctranslate2

    ctranslate2.converters.TransformersConverter(name).convert(folder, quantization=dtype)


def translate(name, folder, dtype, input_file, prefix):
    sys.modules["torch"] = sys.modules["transformers"] = None  # it would import them if it could, which takes seconds
    import ctranslate2
    import huggingface_hub
    import sentencepiece

    tokenizer = sentencepiece.SentencePieceProcessor(huggingface_hub.hf_hub_download(name, "spiece.model"))
    lines = Path(input_file).read_text(encoding="utf-8").split("\n")[:-1]
    sources = [[*tokenizer.encode(prefix + line, out_type=str), "</s>"] for line in lines]
    # A batch on each core is about 1.5 times as fast as all cores on one batch. A short file gives each core two.
    translator = ctranslate2.Translator(folder, compute_type=dtype, inter_threads=CORES, intra_threads=1)
    batch_size = min(FASTEST_BATCH_SIZE[dtype], math.ceil(len(sources) / (2 * CORES)))
    for result in translator.translate_batch(sources, max_batch_size=batch_size, beam_size=4):
        print(tokenizer.decode(result.hypotheses[0]))


def quiet_llama_cpp():
    import llama_cpp

    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
    return llama_cpp


def convert_to_gguf(name, path):
    """Writes a Llama in llama.cpp's Q8_0, to be timed only: it has no tokenizer, and its own order of rotary pairs."""
    llama_cpp = quiet_llama_cpp()

    in_float16 = Path(path).with_name("float16.gguf")
    write_gguf(name, in_float16)
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0
    if llama_cpp.llama_model_quantize(bytes(in_float16), os.fsencode(path), ctypes.byref(options)):
        sys.exit(f"llama.cpp could not quantize {name}")


def write_gguf(name, path):
    import gguf
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, tensor in model.named_parameters():
        array = tensor.detach().float().numpy().astype(np.float16 if tensor.ndim > 1 else np.float32)
        writer.add_tensor(names.get_name(key, try_suffixes=(".weight",)), array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def generate(path, *work):
    """Prints llama.cpp's tokens per second. It computes each step's logits, and is spared the choice among them."""
    llama_cpp = quiet_llama_cpp()

    sequences, new_tokens, rounds = map(int, work)
    llama_cpp.llama_backend_init()
    model = llama_cpp.llama_model_load_from_file(os.fsencode(path), llama_cpp.llama_model_default_params())
    options = llama_cpp.llama_context_default_params()
    options.n_ctx = 256 * sequences
    options.n_seq_max = sequences
    options.n_threads = options.n_threads_batch = CORES
    batch = llama_cpp.llama_batch_init(sequences, 0, 1)
    batch.n_tokens = sequences
    for sequence in range(sequences):
        batch.n_seq_id[sequence] = 1
        batch.seq_id[sequence][0] = sequence
        batch.logits[sequence] = True

    seconds = []
    for _ in range(1 + rounds):  # the first reads the file
        context = llama_cpp.llama_init_from_model(model, options)
        began = time.perf_counter()
        for position in range(new_tokens):
            for sequence in range(sequences):
                batch.token[sequence] = 1000 + sequence + position
                batch.pos[sequence] = position
            if llama_cpp.llama_decode(context, batch):
                sys.exit("llama.cpp failed to decode")
        seconds.append(time.perf_counter() - began)
        llama_cpp.llama_free(context)
    print(sequences * new_tokens / min(seconds[1:]))


if __name__ == "__main__":
    sides = {side.__name__: side for side in (train, convert, translate, convert_to_gguf, generate)}
    sides[sys.argv[1]](*sys.argv[2:])
