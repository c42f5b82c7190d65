"""Times `model.embed` beside transformers with length-sorted batches, on this machine's CPU.

    PEER_PYTHON=/path/to/python python benchmarks/embed_peers.py newstest2013.en newstest2014.en [--dtype bfloat16]

side_by_side.py says what is timed.
"""

import os

import side_by_side

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MAX_LENGTH = 256  # as the model's sentence_bert_config.json says
PEER_BATCH_SIZES = (16, 32, 128)


def ours(dtype):
    import transformer_jax as tj

    return tj.load(f"hf:{MODEL}", dtype=dtype).embed


def peer(dtype, batch_size):
    import torch
    import transformers

    torch.set_num_threads(len(os.sched_getaffinity(0)))
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModel.from_pretrained(MODEL, dtype=getattr(torch, dtype), add_pooling_layer=False)

    @torch.inference_mode()
    def embed(texts):
        ids = tokenizer(texts, truncation=True, max_length=MAX_LENGTH).input_ids
        vectors = torch.empty(len(ids), model.config.hidden_size)
        for chosen in side_by_side.longest_first(ids, batch_size):
            batch = tokenizer.pad({"input_ids": [ids[index] for index in chosen]}, return_tensors="pt")
            states = model(**batch).last_hidden_state.float()
            sums = (states * batch.attention_mask[..., None]).sum(dim=1)
            vectors[chosen] = torch.nn.functional.normalize(sums)  # which is the normalised mean
        return vectors.numpy()

    return embed


if __name__ == "__main__":
    side_by_side.main(__doc__, MODEL, ours, peer, PEER_BATCH_SIZES)
