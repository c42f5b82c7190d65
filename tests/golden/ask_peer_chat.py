"""A conversation with transformers. The slow tests run it in the peer's Python.

Usage: ask_peer_chat.py MODEL QUESTIONS.json MAX_TOKENS ANSWER.pickle. The answer has a dict for each turn.
"""

import json
import pickle
import sys
from pathlib import Path

import torch
import transformers


def main(name, questions_file, max_tokens, answer_file):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    messages = []
    turns = []
    for question in json.loads(Path(questions_file).read_text()):
        messages.append({"role": "user", "content": question})
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        output = model.generate(
            **inputs, do_sample=False, max_new_tokens=int(max_tokens), output_logits=True, return_dict_in_generate=True
        )
        prompt = inputs.input_ids[0].tolist()
        reply = tokenizer.decode(output.sequences[0, len(prompt) :], skip_special_tokens=True)
        turns.append({"prompt": prompt, "logits": output.logits[0][0].numpy(), "reply": reply})
        messages.append({"role": "assistant", "content": reply})
    Path(answer_file).write_bytes(pickle.dumps(turns))


if __name__ == "__main__":
    main(*sys.argv[1:])
