"""PyTorch's side of gpu_peers.py, which runs it: it needs torch and transformers, and no JAX. It prints milliseconds.

Training is what a PyTorch user gets from torch.compile, fused attention and fused AdamW. Its blocks are Pre-LN with no
biases in attention. Packed rows attend through variable-length FlashAttention-2, so no padding is computed. A CPU,
which only tries the script, has no such kernel and attends over whole rows.
"""

import json
import statistics
import sys
import time
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F


class Attention(nn.Module):
    def __init__(self, shape, causal):
        super().__init__()
        self.heads = shape.heads
        self.causal = causal
        self.qkv = nn.Linear(shape.width, 3 * shape.width, bias=False)
        self.out = nn.Linear(shape.width, shape.width, bias=False)

    def forward(self, x, starts, memory=None):
        _, length, width = x.shape
        if memory is None:
            parts = self.qkv(x).chunk(3, -1)
        else:
            parts = F.linear(x, self.qkv.weight[:width]), *F.linear(memory, self.qkv.weight[width:]).chunk(2, -1)
        qkv = [part.unflatten(-1, (self.heads, -1)) for part in parts]
        if starts is None:
            y = F.scaled_dot_product_attention(*(p.transpose(1, 2) for p in qkv), is_causal=self.causal).transpose(1, 2)
        else:
            flat = (p.flatten(0, 1) for p in qkv)
            options = starts, starts, length, length, 0.0, self.causal, False
            y = torch.ops.aten._flash_attention_forward(*flat, *options)[0]
        return self.out(y.reshape(x.shape))


class Block(nn.Module):
    def __init__(self, shape, causal, cross):
        super().__init__()
        self.self_attention = Attention(shape, causal)
        self.cross_attention = Attention(shape, causal=False) if cross else None
        activation = nn.ReLU() if shape.activation == "relu" else nn.GELU("tanh")
        up, down = nn.Linear(shape.width, shape.ff_width), nn.Linear(shape.ff_width, shape.width)
        self.feed_forward = nn.Sequential(up, activation, down)
        self.drop = nn.Dropout(shape.dropout)
        self.norms = nn.ModuleList(nn.LayerNorm(shape.width) for _ in range(2 + cross))

    def forward(self, x, starts, memory=None):
        x = x + self.drop(self.self_attention(self.norms[0](x), starts))
        if self.cross_attention:
            x = x + self.drop(self.cross_attention(self.norms[2](x), starts, memory))
        return x + self.drop(self.feed_forward(self.norms[1](x)))


class Model(nn.Module):
    def __init__(self, shape, translates):
        super().__init__()
        self.smoothing = shape.smoothing
        self.embed = nn.Embedding(shape.vocab_size + -shape.vocab_size % 128, shape.width)  # a round size is faster
        self.position_table = nn.Embedding(shape.max_length, shape.width)
        nn.init.normal_(self.embed.weight, std=0.02)
        self.encoder = nn.ModuleList(Block(shape, False, False) for _ in range(shape.encoder_layers * translates))
        self.decoder = nn.ModuleList(Block(shape, True, translates) for _ in range(shape.decoder_layers))
        self.norm = nn.LayerNorm(shape.width)
        self.drop = nn.Dropout(shape.dropout)

    def forward(self, source, target, labels, positions, starts):
        memory = None
        if len(self.encoder):
            memory = self.drop(self.embed(source) + self.position_table(positions))
            for block in self.encoder:
                memory = block(memory, starts)
            memory = self.norm(memory)
        x = self.drop(self.embed(target) + self.position_table(positions))
        for block in self.decoder:
            x = block(x, starts, memory)
        logits = F.linear(self.norm(x), self.embed.weight)
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), label_smoothing=self.smoothing)


def median_ms(device, call, calls, repeats):
    def sample():
        start = time.perf_counter()
        for _ in range(calls):
            call()
        torch.get_device_module(device).synchronize()
        return (time.perf_counter() - start) / calls

    sample()  # compiles
    sample()  # records CUDA graphs
    return 1e3 * statistics.median(sample() for _ in range(repeats))


def train(device, shape, path):
    rows = np.load(path)
    translates = shape.kind == "encoder-decoder"
    positions = torch.tensor(rows["positions"], device=device)
    starts = torch.tensor(rows["starts"], dtype=torch.int32, device=device) if translates and device == "cuda" else None
    tokens = torch.randint(3, shape.vocab_size, (3, *positions.shape), device=device).unbind()
    model = Model(shape, translates).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    compiled = torch.compile(model, dynamic=False)

    def step():
        with torch.autocast(device, torch.bfloat16):
            loss = compiled(*tokens, positions, starts)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return median_ms(device, step, calls=10, repeats=5)


def decode(device, shape, batch, length, beams):
    """transformers' `generate` with random weights: `length` tokens in, and as many out."""
    import transformers

    if shape.kind == "decoder":
        config = transformers.GPT2Config(
            vocab_size=shape.vocab_size,
            n_embd=shape.width,
            n_inner=shape.ff_width,
            n_layer=shape.decoder_layers,
            n_head=shape.heads,
            bos_token_id=0,
            eos_token_id=0,
        )
        model = transformers.GPT2LMHeadModel(config)
        cache = "static"  # a static cache is compiled, with CUDA graphs
    else:
        config = transformers.MarianConfig(
            vocab_size=shape.vocab_size,
            decoder_vocab_size=shape.vocab_size,
            d_model=shape.width,
            encoder_layers=shape.encoder_layers,
            decoder_layers=shape.decoder_layers,
            encoder_attention_heads=shape.heads,
            decoder_attention_heads=shape.heads,
            encoder_ffn_dim=shape.ff_width,
            decoder_ffn_dim=shape.ff_width,
            activation_function=shape.activation,
            pad_token_id=1,
            decoder_start_token_id=1,
        )
        model = transformers.MarianMTModel(config)
        cache = None
    model = model.to(device).bfloat16().eval()
    ids = torch.randint(3, shape.vocab_size, (batch, length), device=device)
    options = {"min_new_tokens": length, "max_new_tokens": length, "pad_token_id": 1, "cache_implementation": cache}

    def call():
        out = model.generate(ids, attention_mask=torch.ones_like(ids), num_beams=beams, do_sample=False, **options)
        assert out.shape[1] == length + (length if shape.kind == "decoder" else 1), "the peer stopped early"

    return median_ms(device, call, calls=1, repeats=3)


if __name__ == "__main__":
    device, task, fields, *arguments = sys.argv[1:]
    shape = SimpleNamespace(**json.loads(fields))
    print(train(device, shape, *arguments) if task == "train" else decode(device, shape, *map(int, arguments)))
