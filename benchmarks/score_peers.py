"""Times `model.score` beside transformers with length-sorted batches, on this machine's CPU.

    PEER_PYTHON=/path/to/python python benchmarks/score_peers.py newstest2013.en newstest2014.en [--lines N]

Each sentence is scored whole, after an empty context. side_by_side.py says what is timed.
"""

import os

import side_by_side

MODEL = "distilbert/distilgpt2"
PEER_BATCH_SIZES = (8, 32)


def ours(dtype):
    import transformer_jax as tj

    model = tj.load(f"hf:{MODEL}", dtype=dtype)
    return lambda texts: [score.log_prob for score in model.score([""] * len(texts), texts)]


def peer(dtype, batch_size):
    import torch
    import transformers

    torch.set_num_threads(len(os.sched_getaffinity(0)))
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=getattr(torch, dtype))

    @torch.inference_mode()
    def score(texts):
        ids = [torch.tensor([tokenizer.bos_token_id, *tokens]) for tokens in tokenizer(texts).input_ids]
        log_probs = torch.empty(len(ids))
        for chosen in side_by_side.longest_first(ids, batch_size):
            # The model is causal, so padding at the end needs no mask.
            tokens = torch.nn.utils.rnn.pad_sequence([ids[index] for index in chosen], True, padding_value=-100)
            logits = model(tokens[:, :-1].clamp(min=0), use_cache=False).logits.float()
            losses = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), reduction="none")
            log_probs[chosen] = -losses.view(len(chosen), -1).sum(dim=1)
        return log_probs.numpy()

    return score


if __name__ == "__main__":
    side_by_side.main(__doc__, MODEL, ours, peer, PEER_BATCH_SIZES)
