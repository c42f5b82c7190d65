"""The peers' half of cpu_peers.py. It runs under their Python, which has no JAX."""

import os
import statistics
import sys
import time
from pathlib import Path

import numpy as np


def train(batch_file, mode, dtype):
    import torch
    from torch import nn
    from torch.nn import functional

    width, heads, hidden, vocab, dropout = 128, 4, 256, 4000, 0.05

    def rotate(x, angles):
        a, b = x.chunk(2, -1)
        return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1).to(x.dtype)

    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.RMSNorm(width)
            self.q, self.k, self.v, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))

        def forward(self, x, mask, angles=None, memory=None):
            y = self.norm(x)
            seen = y if memory is None else memory
            q, k, v = (z.unflatten(-1, (heads, -1)).transpose(1, 2) for z in (self.q(y), self.k(seen), self.v(seen)))
            if memory is None:
                q, k = rotate(q, angles), rotate(k, angles)
            y = functional.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)
            return x + functional.dropout(self.out(y), dropout)

    class FeedForward(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.RMSNorm(width)
            self.up, self.down = nn.Linear(width, 2 * hidden, bias=False), nn.Linear(hidden, width, bias=False)

        def forward(self, x):
            gate, up = self.up(self.norm(x)).chunk(2, -1)
            return x + functional.dropout(self.down(functional.silu(gate) * up), dropout)

    class Tiny(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.norms = nn.Embedding(vocab, width), nn.ModuleList(nn.RMSNorm(width) for _ in range(2))
            nn.init.normal_(self.embed.weight, std=width**-0.5)
            self.encoder = nn.ModuleList(nn.ModuleList([Attention(), FeedForward()]) for _ in range(3))
            self.decoder = nn.ModuleList(nn.ModuleList([Attention(), Attention(), FeedForward()]) for _ in range(2))

        def forward(self, source, target, labels, same, angles):
            memory, x = (functional.dropout(self.embed(ids) * width**0.5, dropout) for ids in (source, target))
            for own, feed in self.encoder:
                memory = feed(own(memory, same, angles))
            memory, causal = self.norms[0](memory), same.tril()
            for own, cross, feed in self.decoder:
                x = feed(cross(own(x, causal, angles), same, memory=memory))
            logits = functional.linear(self.norms[1](x), self.embed.weight)
            return functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), label_smoothing=0.1)

    batch = {name: torch.from_numpy(array).long() for name, array in np.load(batch_file).items()}
    same = batch["source_segment_ids"][:, None, :, None] == batch["source_segment_ids"][:, None, None, :]
    angles = (same.tril().sum(-1, keepdim=True) - 1) * 10_000 ** -torch.arange(0, 1, 2 * heads / width)
    model = Tiny()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    forward, seconds = torch.compile(model) if mode == "compiled" else model, []
    for _ in range(45):
        began = time.perf_counter()
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == "bfloat16"):
            loss = forward(batch["source"], batch["target"], batch["labels"], same, angles)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - began)
    print(batch["labels"].numel() / statistics.median(seconds[5:]))


def convert(name, folder):
    import ctranslate2

    ctranslate2.converters.TransformersConverter(name).convert(folder)


def translate(name, folder, input_file, prefix):
    sys.modules["torch"] = sys.modules["transformers"] = None  # it would import them if it could, which takes seconds
    import ctranslate2
    import huggingface_hub
    import sentencepiece

    pieces = sentencepiece.SentencePieceProcessor(huggingface_hub.hf_hub_download(name, "spiece.model"))
    lines = Path(input_file).read_text(encoding="utf-8").split("\n")[:-1]
    sources = [[*pieces.encode(prefix + line, out_type=str), "</s>"] for line in lines]
    translator = ctranslate2.Translator(folder, compute_type="float32", intra_threads=os.cpu_count())
    for result in translator.translate_batch(sources, max_batch_size=32, beam_size=4):
        print(pieces.decode(result.hypotheses[0]))


if __name__ == "__main__":
    {"train": train, "convert": convert, "translate": translate}[sys.argv[1]](*sys.argv[2:])
